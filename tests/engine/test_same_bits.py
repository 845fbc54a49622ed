"""A row's tokens and logprobs equal those of the row run alone with every cache off, to the bit."""

import random
from functools import partial

import prefold_native
import pytest

from pipeline.backends.cpu.backend import CpuBackend
from pipeline.engine.constraints import Constraints
from tests.support.checkpoints import REAL_MODEL, VOCABULARY, save_tiny
from tests.support.engines import (
    COLD,
    Script,
    bits,
    branching_prompts,
    generate,
    held_pages,
    merged,
    open_engine,
    random_tokens,
    results,
)
from tests.support.gguf_files import WIDTHS, save_gguf
from tests.support.parity import save_named

TOKEN_BYTES = 3 * 2 * 32 * 2 * 2  # layers, heads, padded head size, keys and values, float16
PROMPTS = branching_prompts(100, seed=1)
SAMPLED = {"temperature": 0.9, "top_p": 0.95, "repetition_penalty": 1.1}


def cold(path, prompts, max_tokens=8, groups=None, **sampling):
    return bits(generate(open_engine(path, **merged(COLD, groups or {})), prompts, max_tokens, **sampling))


@pytest.fixture(scope="module")
def expected(tiny):
    return cold(tiny, PROMPTS, 20, **SAMPLED)


def test_cold_rows_share_a_prefix_in_one_step_and_one_ends_early(tiny):
    prefix = random_tokens(101, 0)
    prompts = [[*prefix, 1, 2], [*prefix, 3], *(random_tokens(60, seed) for seed in range(1, 9))]
    lengths = [1, 40, *[3] * 8]
    engine = open_engine(tiny, scheduler={"max_running": 2}, cache={"device_size": 256 * TOKEN_BYTES})
    rows = generate(engine, prompts, lengths)
    assert rows[1][0].cached_tokens == 101
    assert bits(rows) == cold(tiny, prompts, lengths)


@pytest.mark.parametrize("prefix_length", [32, 37])
def test_uncached_tails_around_the_chunk_size(tiny, prefix_length):
    prefix = random_tokens(prefix_length, 0)
    prompts = [prefix, *(prefix + random_tokens(tail, tail) for tail in (0, 1, 15, 16, 17, 17))]
    engine = open_engine(tiny, scheduler={"chunk_tokens": 16, "merge_duplicates": False})
    assert bits(generate(engine, prompts)) == cold(tiny, prompts)
    assert engine.prefill_tokens == prefix_length + 1 + 1 + 15 + 16 + 17 + 1


def test_a_row_larger_than_the_pool_fails_alone(tiny):
    prompts = [random_tokens(190, seed) for seed in range(32)]
    prompts.insert(9, random_tokens(290, 99))
    engine = open_engine(tiny, cache={"device_size": 256 * TOKEN_BYTES})
    assert engine.cache.pool.capacity_tokens == 256
    rows = bits(generate(engine, prompts, 10))
    assert "cache.device_size" in rows.pop(9)[0]
    assert rows == cold(tiny, prompts[:9] + prompts[10:], 10)
    assert held_pages(engine) == 0


@pytest.mark.parametrize(
    "groups",
    [
        *({"scheduler": {"max_running": running}} for running in (1, 7, 64)),
        *({"scheduler": {"chunk_tokens": tokens}} for tokens in (5, 16, 4096)),
        *({"cache": {"page_size": size}} for size in (1, 7, 64)),
        *({"hardware": {"threads": threads}} for threads in (1, 3)),
        {"cache": {"enabled": False}},
        {"scheduler": {"share_attention": False}},
    ],
    ids=str,
)
def test_speed_settings(tiny, expected, groups):
    assert bits(generate(open_engine(tiny, **groups), PROMPTS, 20, **SAMPLED)) == expected


@pytest.mark.parametrize("arrange", ["shuffled", "sorted"])
def test_row_order(tiny, expected, arrange):
    order = sorted(range(100), key=PROMPTS.__getitem__)
    if arrange == "shuffled":
        random.Random(0).shuffle(order)
    rows = generate(open_engine(tiny), [PROMPTS[index] for index in order], 20, order, **SAMPLED)
    assert bits(rows) == [expected[index] for index in order]


@pytest.mark.parametrize("enabled", [True, False])
def test_preemption(tiny, expected, enabled):
    engine = open_engine(tiny, cache={"device_size": 300 * TOKEN_BYTES, "page_size": 4, "enabled": enabled})
    assert bits(generate(engine, PROMPTS, 20, **SAMPLED)) == expected
    assert engine.scheduler.preemptions > 5
    assert held_pages(engine) == 0


@pytest.mark.parametrize("instruction_set", prefold_native.instruction_sets())
@pytest.mark.parametrize("precision", ["full", "int16", "int8", "int4"])
def test_every_precision_and_instruction_set(tiny, precision, instruction_set):
    groups = {"model": {"precision": precision}, "hardware": {"instruction_set": instruction_set}}
    engine = open_engine(tiny, **groups, cache={"device_size": 300 * TOKEN_BYTES, "page_size": 4})
    alone = cold(tiny, PROMPTS[:30], 20, groups | {"hardware": groups["hardware"] | {"threads": 1}})
    assert bits(generate(engine, PROMPTS[:30], 20)) == alone
    assert engine.scheduler.preemptions


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Its fused matrices have parts of different types, and its head is its quantised embedding."""
    folder = save_tiny(tmp_path_factory.mktemp("model"), "qwen3", tie_word_embeddings=True, **WIDTHS)
    kinds = {"token_embd": "Q8_0", "attn_k": "F16", "attn_v": "Q5_1", "ffn_up": "MXFP4", "ffn_down": "Q5_0"}
    path = tmp_path_factory.mktemp("gguf") / "model.gguf"
    return save_gguf(folder, path, lambda name: kinds.get(name.split(".")[-2], "Q4_0"))


@pytest.mark.parametrize("instruction_set", prefold_native.instruction_sets())
@pytest.mark.parametrize("precision", ["full", "int8"])
def test_a_quantised_checkpoint(quantised, precision, instruction_set):
    groups = {"model": {"precision": precision}, "hardware": {"instruction_set": instruction_set}}
    engine = open_engine(quantised, **groups, scheduler={"chunk_tokens": 50})
    alone = cold(quantised, PROMPTS[:12], 6, groups | {"hardware": groups["hardware"] | {"threads": 1}})
    assert bits(generate(engine, PROMPTS[:12], 6)) == alone


@pytest.mark.parametrize("precision", ["full", "int16", "int8", "int4"])
def test_greedy_without_logprobs_builds_no_logits_and_picks_the_same_tokens(tiny, precision):
    engine = open_engine(tiny, model={"precision": precision})
    quick = [row[0].generated for row in generate(engine, PROMPTS, logprobs=None)]
    assert isinstance(engine.model.backend, CpuBackend)
    assert "sample" not in engine.model.backend.kernel_seconds()
    assert quick == [row[0].generated for row in generate(engine, PROMPTS)]


def other_answers(engine, order):
    prompts, choices = [PROMPTS[index] for index in order], tuple(map(tuple, branching_prompts(6, seed=3)))
    choices = tuple((*choice[:3], *choice[-4:], 258) for choice in choices)
    constraints = Constraints(
        partial(Script, [[1, 2], set(range(99)), [3] * 9], VOCABULARY), lambda: lambda _, x: x / 2
    )
    columns = [
        *(results(engine, "embed", prompts, pooling) for pooling in ("last", "mean")),
        *(results(engine, question, prompts, choices) for question in ("choose", "walk")),
        results(engine, "score", prompts),
        *(
            bits(generate(engine, prompts, 30, order, constraints, n=2, logprobs_mode=mode, **SAMPLED))
            for mode in ("raw", "processed")
        ),
    ]
    return dict(zip(order, zip(*columns, strict=True), strict=True))


@pytest.mark.parametrize("precision", ["full", "int8"])
def test_choices_scores_embeddings_and_constrained_samples(tiny, precision):
    order, model = sorted(range(8), key=PROMPTS.__getitem__), {"precision": precision}
    alone = other_answers(open_engine(tiny, model=model, **COLD), range(8))
    roomy = open_engine(tiny, model=model, hardware={"threads": 1})
    assert other_answers(roomy, order) == other_answers(roomy, order[::-1]) == alone
    tight = {"scheduler": {"chunk_tokens": 13}, "cache": {"device_size": 150 * TOKEN_BYTES, "page_size": 3}}
    engine = open_engine(tiny, model=model, **tight)
    assert other_answers(engine, order) == alone
    assert engine.scheduler.preemptions


def test_a_sliding_window(tmp_path):
    path = save_tiny(tmp_path, "mistral", sliding_window=21)
    assert bits(generate(open_engine(path), sorted(PROMPTS[:30]))) == cold(path, sorted(PROMPTS[:30]))


@pytest.mark.parametrize("precision", ["full", pytest.param("int8", marks=pytest.mark.slow)])
def test_a_real_model(precision):
    prompts = sorted(random_tokens(300, 0) + prompt[60:] for prompt in PROMPTS[:6])
    groups = {"model": {"precision": precision}}
    assert bits(generate(open_engine(REAL_MODEL, **groups), prompts, 4)) == cold(REAL_MODEL, prompts, 4, groups)


def test_identical_greedy_rows_are_answered_once(tiny):
    engine = open_engine(tiny)
    prompts = [PROMPTS[0], PROMPTS[1]] * 5
    assert bits(generate(engine, prompts)) == cold(tiny, prompts)
    assert engine.sampled_tokens == 2 * 8


@pytest.mark.parametrize("name", ["qwen3_moe", "gemma3_text"])
def test_experts_and_an_unfused_gate(name, tmp_path):
    path = save_named(name, tmp_path)
    engine = open_engine(path, scheduler={"chunk_tokens": 77}, hardware={"threads": 2})
    assert bits(generate(engine, PROMPTS[:12], **SAMPLED)) == cold(path, PROMPTS[:12], **SAMPLED)
