"""`cache.dtype=k16v8`: who gets it, and that it keeps the features of a float cache."""

import prefold_native
import pytest

from pipeline.errors import Refusal
from tests.support.engines import COLD, bits, branching_prompts, generate, open_engine
from tests.support.jobs import steady
from tests.support.parity import save_named

INTEGERS = "cache.dtype=k16v8"
PROMPTS = sorted(branching_prompts(10, seed=2))


@pytest.mark.parametrize("instruction_set", prefold_native.instruction_sets())
def test_it_is_the_default_where_activations_are_bytes_and_it_is_faster(tiny, instruction_set):
    def chosen(precision, **cache):
        groups = {"model": {"precision": precision}, "hardware": {"instruction_set": instruction_set}}
        return open_engine(tiny, **groups, cache=cache).model.backend.cache_dtype

    assert chosen("int8") == chosen("int4") == ("k16v8" if instruction_set[:3] in ("avx", "amx") else "float16")
    assert chosen("full") == chosen("int16") == chosen("int8", dtype="float16") == "float16"


def test_latent_attention_stays_in_floats(tmp_path):
    path = save_named("deepseek_v3", tmp_path)
    assert open_engine(path, model={"precision": "int8"}).model.backend.cache_dtype == "float16"
    with pytest.raises(Refusal, match="k16v8 cannot hold this model's latent attention"):
        open_engine(path, cache={"dtype": "k16v8"})


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])  # windows, with a soft cap or with sinks
def test_answers_are_near_those_of_floats_and_ignore_the_batch(name, tmp_path):
    path, cache = save_named(name, tmp_path), {"dtype": "k16v8"}
    alone = generate(open_engine(path, **COLD | {"cache": COLD["cache"] | cache}), PROMPTS, 3)
    together = open_engine(path, cache=cache | {"page_size": 5}, scheduler={"chunk_tokens": 37})
    assert bits(generate(together, PROMPTS, 3)) == bits(alone)
    exact = generate(open_engine(path), PROMPTS, 1)
    errors = [
        abs(ours[0].outputs[0].logprob - theirs[0].outputs[0].logprob)
        for ours, theirs in zip(alone, exact, strict=True)
    ]
    assert 0 < sum(errors) / len(errors) < 0.1  # these large random weights magnify every rounding


def test_stored_integers_serve_only_integers_and_give_the_same_bits(run, tmp_path):
    rows = [{"text": f"{index} and so on. " * 24} for index in range(2)]
    job = f"cache.storage={tmp_path / 'store'}", "cache.write_policy=write_through", "sampling.logprobs=0"
    cold, warm = run(rows, *job, INTEGERS), run(rows, *job, INTEGERS, "cache.page_size=5")
    assert warm.metrics["cached_tokens_storage"] > 500
    assert steady(warm.table) == steady(cold.table)
    assert run(rows, *job).metrics["cached_tokens_storage"] == 0
