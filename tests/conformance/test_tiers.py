"""The host and storage tiers on each backend."""

import threading
from contextlib import closing

import pytest

from tests.support.engines import COLD, bits, generate, open_engine, random_tokens
from tests.support.hardware import DEVICES, only
from tests.support.jobs import steady
from tests.support.media import picture, wav
from tests.support.media_rows import noise, row_of
from tests.support.parity import logprob_errors, save_named

POLICIES = ["write_through_selective", "write_through", "write_back"]
# Each document comes back only after the others have pushed it off the device.
PROMPTS = [
    random_tokens(70 + document, document) + random_tokens(5, 9 + turn) for turn in range(2) for document in range(3)
]
TOKEN_BYTES = 3 * 2 * 2 * 32 * 4  # at most


def tiers(policy, page_size, **lower):
    cache = {"device_size": 128 * TOKEN_BYTES, "write_policy": policy, "page_size": page_size, "host_size": 0}
    return {"cache": cache | lower, "scheduler": {"max_running": 1, "chunk_tokens": 50}}


def each_tier(open_with, policy, page_size, folder):
    """An engine on the host's tier, one that fills a store, and one that finds the store."""
    for tier, lower in [("host", {"host_size": "4MiB"}), *[("storage", {"storage": str(folder)})] * 2]:
        with closing(open_with(**tiers(policy, page_size, **lower))) as engine:
            yield engine
            engine.cache.flush(is_last=True)
            assert engine.cache.hits[tier] >= 70
    assert engine.prefill_tokens <= 3 + 3 * 5


@pytest.fixture(scope="module")
def cold(tiny):
    return bits(generate(open_engine(tiny, **COLD), PROMPTS))


@pytest.mark.parametrize("page_size", [1, 5, 16, 32])
@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_and_page_size_gives_the_cold_bits(tiny, cold, tmp_path, policy, page_size):
    def open_with(cache, **groups):
        return open_engine(tiny, cache=cache | {"device_size": 64 * TOKEN_BYTES}, **groups)  # of float16

    for engine in each_tier(open_with, policy, page_size, tmp_path):
        assert bits(generate(engine, PROMPTS)) == cold


@only(*DEVICES)
@pytest.mark.parametrize(("policy", "page_size"), [(policy, size) for policy in POLICIES for size in (1, 16)])
def test_every_policy_and_page_size_matches_transformers(hardware, tiny, tmp_path, policy, page_size):
    for engine in each_tier(lambda **groups: hardware.engine(tiny, **groups), policy, page_size, tmp_path):
        assert logprob_errors(engine, tiny, PROMPTS, tokens=2).max() < 5e-4


@pytest.mark.parametrize("name", ["deepseek_v3", "gpt2"])
def test_latent_rows_and_the_general_route(hardware, tmp_path, name):
    path, width = save_named(name, tmp_path / "model"), {"deepseek_v3": 28 + 12, "gpt2": 2 * 6 * 16}[name]

    def open_with(cache, **groups):
        return hardware.engine(path, cache=cache | {"device_size": 128 * 3 * width * 4}, **groups)

    for engine in each_tier(open_with, "write_through", 16, tmp_path / "store"):
        assert engine.model.row_bytes == [4 * width] * 3
        assert logprob_errors(engine, path, PROMPTS, tokens=2).max() < 5e-4


@only(*DEVICES)
def test_sixteen_bits_come_back_as_they_left(hardware, tiny):
    with closing(hardware.engine(tiny, "bfloat16", cache={"host_size": "1MiB"})) as engine:
        generate(engine, PROMPTS[:1])
        from_device = bits(generate(engine, PROMPTS[:1]))
        engine.cache.evict_all()
        assert bits(generate(engine, PROMPTS[:1])) == from_device
        assert engine.cache.hits["host"] == len(PROMPTS[0]) - 1


def test_layer_0_computes_while_a_later_layer_is_still_loading(hardware, tiny):
    with closing(hardware.engine(tiny, cache={"host_size": "1MiB"})) as engine:
        (expected,) = generate(engine, PROMPTS[:1], 1)
        engine.cache.evict_all()
        backend, events, attended = engine.model.backend, [], threading.Event()
        stage, attend = backend.caches.stage, backend.attention.attend

        def held_back(*arguments):
            if "loaded" in events:
                assert attended.wait(30), "the model waited for a layer that it had not reached"
            events.append("loaded")
            return stage(*arguments)

        def noted(*arguments):
            result = attend(*arguments)
            events.append("attended")
            attended.set()
            return result

        backend.caches.stage, backend.attention.attend = held_back, noted
        (found,) = generate(engine, PROMPTS[:1], 1)
    assert events[:3] == ["loaded", "attended", "loaded"]
    assert found[0].outputs[0].logprob == pytest.approx(expected[0].outputs[0].logprob, abs=1e-4)


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl", "whisper"])
def test_a_stored_item_is_not_encoded_again(run, hardware, multimodal, tmp_path, family):
    if family == "whisper":
        first = second = [{"audio": wav(noise(1, seed))} for seed in range(2)]
    else:
        first, second = ([row_of([picture(seed), question]) for seed in range(2)] for question in ("What?", "Where?"))
    settings = f"model={multimodal(family)}", "sampling.logprobs=0", *hardware.overrides()
    assert run(first, *settings, f"cache.storage={tmp_path}/store").metrics["media_encoded"] == 2
    warm, cold = run(second, *settings, f"cache.storage={tmp_path}/store"), run(second, *settings)
    assert (warm.metrics["media_encoded"], warm.metrics["rows_failed"]) == (0, 0)
    if hardware.name == "cpu":
        assert steady(warm.table) == steady(cold.table)
    logprobs = [[value for row in result.table["logprobs"].to_pylist() for value in row] for result in (warm, cold)]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
