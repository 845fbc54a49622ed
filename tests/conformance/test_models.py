"""Tokens and logprobs on each backend are those of transformers in float32."""

from functools import cache
from unittest.mock import patch

import pytest
from transformers import AutoTokenizer

from pipeline.engine.params import StopConditions
from tests.support.checkpoints import REAL_MODEL, reference_logprobs, reference_model
from tests.support.engines import branching_prompts, generate, held_pages, random_tokens
from tests.support.hardware import DEVICES, MLX, only, slow_on
from tests.support.parity import GENERAL, MODELS, largest_error_of_forks, logprob_errors, save_named

PROMPTS = sorted(branching_prompts(8, seed=2))
FAMILIES = ["llama", "mistral", "qwen2 windows", "qwen3"]
# To keep the default suite short, only the CPU runs these in it.
SLOW_ON_DEVICES = ["gemma2", "gemma4_text dense", "gemma4_text experts", "gemma4_unified_text", "gpt_oss", "granite"]
SLOW_ON_DEVICES += ["gemma4_text small", "ministral", "ministral3", "phi3", "phi3 longrope", "smollm3"]
SLOW_ON_DEVICES += [name for name in GENERAL if name not in ("gpt2", "starcoder2")]
# The largest error and the mean. These checkpoints have large weights, and logprobs that span about 10.
BOUNDS = {"float32": (5e-4, 5e-5), "float16": (0.08, 0.008), "bfloat16": (0.6, 0.06)}


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return cache(lambda name: save_named(name, tmp_path_factory.mktemp("model")))


@only("cpu", "mlx", "torch", "metal", "cuda")
@pytest.mark.parametrize("temperature", [0, 0.9])
def test_rows_without_logprobs_get_the_same_tokens_and_stop_alike(hardware, checkpoints, temperature):
    def answers(**settings):
        rows = generate(hardware.engine(checkpoints("llama")), PROMPTS[:3], 8, temperature=temperature, **settings)
        return [(sample.generated, sample.finish_reason) for (sample,) in rows]

    ending = StopConditions(1024, frozenset({answers()[0][0][4]}))
    expected = answers(ending=ending)
    assert expected[0][1] == "stop"
    assert answers(ending=ending, logprobs=None) == expected


def check_under_pressure(hardware, path, dtype):
    """With prompts in chunks, prefixes found in the cache, and a pool so small that rows are preempted."""
    groups = {"scheduler": {"chunk_tokens": 23}, "cache": {"page_size": 4, "device_size": 2**20}}
    model = hardware.engine(path, dtype, **groups).model
    groups["cache"]["device_size"] = 170 * sum(model.row_bytes)
    with patch("pipeline.engine.cache_setup._window_pages", return_value=0):  # with two pools, these rows would all fit
        engine = hardware.engine(path, dtype, **groups)
    errors = logprob_errors(engine, path, PROMPTS, 20)
    assert errors.max() < BOUNDS[dtype][0]
    assert errors.mean() < BOUNDS[dtype][1]
    assert engine.scheduler.preemptions
    assert engine.prefill_tokens < 0.7 * sum(map(len, PROMPTS))
    assert held_pages(engine) == 0


@pytest.mark.parametrize("name", [name for name in MODELS | GENERAL if name not in SLOW_ON_DEVICES])
def test_float32(hardware, checkpoints, name):
    check_under_pressure(hardware, checkpoints(name), "float32")


@slow_on("mlx", "torch", "torch triton", "metal", "cuda", "cuda stock", default=["cpu"])
@pytest.mark.parametrize("name", SLOW_ON_DEVICES)
def test_float32_of_more_families(hardware, checkpoints, name):
    check_under_pressure(hardware, checkpoints(name), "float32")


@slow_on("cpu", "mlx", "torch", "torch triton", "metal", "cuda")
@pytest.mark.parametrize("name", SLOW_ON_DEVICES)
def test_forks(hardware, checkpoints, name):
    """The prompts are longer than any window, and the samples part ways inside a page."""
    prompts = [PROMPTS[0][:41], PROMPTS[0][:30] + PROMPTS[1][-5:]]
    engine = hardware.engine(checkpoints(name), scheduler={"chunk_tokens": 23}, cache={"page_size": 4})
    assert largest_error_of_forks(engine, checkpoints(name), prompts, 6) < BOUNDS["float32"][0]
    assert engine.prefill_tokens < sum(map(len, prompts))
    assert held_pages(engine) == 0


@only("cpu", "mlx", "torch", "torch triton", "metal", "cuda")
def test_long_rope_before_across_and_past_its_limit(hardware, checkpoints):
    """The limit is 128, and the rows share their first tokens. transformers sees each length by itself."""
    path, tokens = checkpoints("phi3 longrope"), random_tokens(140, seed=3)
    prompts, reference = [tokens[:100], tokens[:126], tokens], reference_model(path)
    engine = hardware.engine(path, scheduler={"chunk_tokens": 90})
    assert engine.model.architecture.context_length == 1024
    for prompt, (sample,) in zip(prompts, generate(engine, prompts, 5), strict=True):
        assert len(sample.outputs) == 5
        for count, output in enumerate(sample.outputs):
            (logprobs,) = reference_logprobs(reference, prompt + sample.generated[:count], [output.token])
            assert output.token == logprobs.argmax()
            assert abs(output.logprob - logprobs[output.token]) < BOUNDS["float32"][0]


@only(*DEVICES)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", FAMILIES)
def test_16_bits(hardware, checkpoints, name, dtype):
    check_under_pressure(hardware, checkpoints(name), dtype)


@only(*DEVICES)
def test_a_cache_narrower_than_the_activations(hardware, tiny):
    assert 1e-3 < logprob_errors(hardware.engine(tiny, cache={"dtype": "float16"}), tiny).max() < 0.05


@only("cpu", *MLX, "torch", "torch triton", "cuda")
def test_each_precision_rounds_more_than_the_last(hardware, tiny):
    engines = (hardware.engine(tiny, model={"precision": precision}) for precision in ("int8", "int4"))
    int8, int4 = (logprob_errors(engine, tiny).mean() for engine in engines)
    # Short sums cost the most on a random model, which has no outliers for the rotation to tame.
    assert 1e-3 < int8 < (0.15 if hardware.name == "cpu" else 0.1) < int4 < 1


@pytest.mark.parametrize("page_size", [1, 5, 64])
def test_sampled_rows_equal_those_of_the_native_kernels(hardware, tiny, page_size):
    def tokens(engine):
        rows = generate(engine, PROMPTS, 10, n=3, temperature=0.9, top_p=0.9, repetition_penalty=1.5)
        return [sample.generated for row in rows for sample in row]

    groups = {"cache": {"page_size": page_size}, "scheduler": {"max_running": 7}}
    assert tokens(hardware.engine(tiny, **groups)) == tokens(type(hardware)("cpu").engine(tiny))


def real_errors(hardware, dtype, tokens):
    tokenizer = AutoTokenizer.from_pretrained(REAL_MODEL)
    prompts = [tokenizer.encode(f"The largest city in {country} is") for country in ("France", "Japan")]
    return logprob_errors(hardware.engine(REAL_MODEL, dtype), REAL_MODEL, prompts, tokens)


def test_a_real_model(hardware):
    assert real_errors(hardware, "float32", 4).max() < 1e-3


@slow_on("mlx", "torch", "torch triton", "metal", "cuda", default=["cpu"])
def test_a_real_model_on_the_general_route(hardware):
    path = "distilbert/distilgpt2"
    prompts = [AutoTokenizer.from_pretrained(path).encode(f"The capital of {land} is") for land in ("France", "Peru")]
    engine = hardware.engine(path, scheduler={"chunk_tokens": 4})
    assert logprob_errors(engine, path, prompts, 3).max() < 1e-3
    assert engine.prefill_tokens == 7


def test_mla_takes_its_keys_in_pieces(hardware, checkpoints, monkeypatch):
    monkeypatch.setattr("pipeline.backends.device.online_softmax.MAX_KEYS", 1)
    monkeypatch.setattr("pipeline.backends.device.online_softmax.MIN_KEYS", 17)
    path = checkpoints("deepseek_v2")
    assert logprob_errors(hardware.engine(path), path, PROMPTS, 3).max() < BOUNDS["float32"][0]


@slow_on("mlx", "torch", "torch triton", "metal", "cuda")
def test_a_real_model_in_bfloat16(hardware):
    assert real_errors(hardware, "bfloat16", 4).max() < BOUNDS["bfloat16"][0]


@only(*DEVICES)
@pytest.mark.parametrize(
    "name",
    [
        *["deepseek_v3", "llama4_text", "gemma3_text", "starcoder2"],
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in ["gemma4_text small", "gemma4_text experts", "gpt_oss"]
        ),
    ],
)
def test_other_families_in_bfloat16(hardware, checkpoints, name):
    """Rounding now and then picks another expert, so only the median is bounded."""
    errors = logprob_errors(hardware.engine(checkpoints(name), "bfloat16"), checkpoints(name), tokens=3)
    assert errors.median() < BOUNDS["bfloat16"][1]
