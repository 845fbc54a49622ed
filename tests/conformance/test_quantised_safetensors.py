"""Each safetensors format, on each backend, against transformers on the same checkpoint's dequantised weights."""

import sys
from contextlib import closing
from functools import cache

import pytest
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from pipeline.errors import Refusal
from tests.support import tools
from tests.support.checkpoints import reference_logprobs, reference_model
from tests.support.hardware import only, slow_on
from tests.support.hybrids import HYBRIDS, save_hybrid
from tests.support.image_text import save_image_text
from tests.support.media import picture, wav
from tests.support.media_rows import differ, error_of, noise, row_of
from tests.support.parity import MODELS, PROMPTS, logprob_errors, save_named
from tests.support.quantisers import ALIGNED, FORMATS, mxfp4, quantise

BOUND = 1e-3
COMMON = ["GPTQ desc_act", "AWQ", "several groups", "block FP8"]
FAMILIES = [name for name in MODELS | HYBRIDS if not name.startswith("llama ")]
DEVICES = "mlx", "torch", "metal", "cuda"
# Checkpoints that keep their experts in stacks: the model, its settings and the format.
STACKS = {
    "gpt-oss": ("gpt_oss", ALIGNED | {"intermediate_size": 64}, mxfp4()),
    "transposed FP8": ("llama4_text", ALIGNED | {"intermediate_size": 64}, FORMATS["block FP8"]),
    "transposed NVFP4": ("llama4_text", ALIGNED | {"intermediate_size_mlp": 96}, FORMATS["ModelOpt"]),
    "FP8 by channel": ("granitemoehybrid moe", {}, FORMATS["FP8 by channel"]),
    "FP8 by tensor": ("gemma4_text experts", {"moe_intermediate_size": 72}, FORMATS["FP8 of Mistral"]),
    "packed": ("gemma4_text experts", ALIGNED | {"moe_intermediate_size": 64}, FORMATS["W4A16"]),
}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The quantised and the dequantised checkpoint, by the names of a format and a model."""

    @cache
    def source(model, settings):
        save = save_hybrid if model in HYBRIDS else save_named
        return save(model, tmp_path_factory.mktemp("model"), **dict(settings))

    @cache
    def pair(name, model=None):
        if model == "stacks":
            model, settings, form = STACKS[name]
            return quantise(source(model, tuple(settings.items())), tmp_path_factory.mktemp("pair"), form, stacked=True)
        path = source(model, ()) if model else source("llama biases", tuple(ALIGNED.items()))
        return quantise(path, tmp_path_factory.mktemp("pair"), FORMATS[name])

    return pair


def check(hardware, quantised, dequantised):
    assert logprob_errors(hardware.engine(quantised), dequantised, PROMPTS[:2], 3).max() < BOUND


@only("cpu", *DEVICES)
@pytest.mark.parametrize("name", COMMON)
def test_common_formats(hardware, pairs, name):
    check(hardware, *pairs(name))


@slow_on("cpu", *DEVICES)
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in COMMON])
def test_other_formats(hardware, pairs, name):
    check(hardware, *pairs(name))


@slow_on(*DEVICES, default=["cpu"])
@pytest.mark.parametrize("name", STACKS)
def test_stacks_of_experts(hardware, pairs, name):
    check(hardware, *pairs(name, "stacks"))


@slow_on(*DEVICES, default=["cpu"])
@pytest.mark.parametrize("model", ["gpt_oss", "mixtral", "deepseek_v2", "deepseek_v3"])
def test_experts_with_modules_of_their_own(hardware, pairs, model):
    check(hardware, *pairs("GPTQ desc_act", model))


@slow_on("cpu")
@pytest.mark.parametrize("model", FAMILIES)
def test_every_family(hardware, pairs, model):
    """Their sizes are not multiples of a block."""
    check(hardware, *pairs("GPTQ version 2", model))


@slow_on("cpu")
@pytest.mark.parametrize("model", ["gemma3", "gemma4", "idefics3", "llama4", "qwen2_5_vl", "qwen3_5", "qwen3_vl_moe"])
def test_pictures_through_a_quantised_tower_and_decoder(run, hardware, multimodal, tmp_path, model):
    quantised, dequantised = quantise(multimodal(model), tmp_path, FORMATS["block FP8"], stacked=True)
    contents = [[picture(seed), "What is it?"] for seed in (1, 2)]
    rows = run(list(map(row_of, contents)), f"model={quantised}", "sampling.logprobs=5", *hardware.overrides())
    rows = rows.table.to_pylist()
    assert differ(*rows)
    assert max(error_of(row, dequantised, content) for row, content in zip(rows, contents, strict=True)) < BOUND


@pytest.mark.slow
def test_pictures_through_the_modules_of_transformers(run, tmp_path):
    source = save_image_text("llava", tmp_path / "model")
    rows = [row_of([picture(seed, (60, 40)), "What is it?"]) for seed in (1, 2)]
    ours, theirs = (
        run(rows, f"model={path}", "sampling.logprobs=5", "cache.dtype=float32").table.to_pylist()
        for path in quantise(source, tmp_path, FORMATS["FP8 of Mistral"])
    )
    assert differ(*ours)
    for one, other in zip(ours, theirs, strict=True):
        assert one["logprobs"] == pytest.approx(other["logprobs"], abs=BOUND)


@slow_on("cpu")
def test_transcription(run, hardware, multimodal, tmp_path):
    rows, settings = [{"audio": wav(noise(1, 0))}], ("sampling.logprobs=0", *hardware.overrides())
    (ours,), (theirs,) = (
        run(rows, f"model={path}", *settings).table["logprobs"].to_pylist()
        for path in quantise(multimodal("whisper"), tmp_path, FORMATS["FP8 by channel"])
    )
    assert ours and ours == pytest.approx(theirs, abs=BOUND)


@slow_on(*DEVICES, default=["cpu"])
def test_an_adapter_on_a_quantised_base(run, hardware, pairs, tmp_path):
    quantised, dequantised = pairs("GPTQ desc_act")
    lora = LoraConfig(target_modules=["q_proj", "up_proj", "down_proj"], init_lora_weights=False)
    adapted = get_peft_model(reference_model(dequantised), lora)
    adapted.save_pretrained(tmp_path / "lora")
    settings = f"model={quantised}", f"model.adapter={tmp_path}/lora", "sampling.logprobs=0", "prompt.chat=false"
    (row,) = run([{"text": "Some words"}], *settings, *hardware.overrides()).table.to_pylist()
    prompt = AutoTokenizer.from_pretrained(dequantised).encode("Some words")
    expected = reference_logprobs(adapted, prompt, row["generated_tokens"]).max(-1)
    assert row["logprobs"] == pytest.approx(expected.values.tolist(), abs=BOUND)


@slow_on("torch")
@pytest.mark.parametrize("key", [("several groups",), ("GPTQ version 2", "gpt_oss")], ids=str)
def test_two_ranks(hardware, pairs, key):
    quantised, dequantised = pairs(*key)
    with closing(hardware.engine(quantised, hardware={"tensor_parallel": 2})) as engine:
        assert logprob_errors(engine, dequantised, PROMPTS[:2], 3).max() < BOUND


@slow_on("torch")
def test_two_ranks_refuse_activation_order(hardware, pairs):
    with pytest.raises(Refusal, match="order of their activations"):
        hardware.engine(pairs("GPTQ desc_act")[0], hardware={"tensor_parallel": 2})


@slow_on("cpu")
def test_what_auto_round_saves(hardware, tmp_path):
    """It patches transformers when it is imported, so it runs in another process."""
    source = save_named("llama biases", tmp_path / "model", **ALIGNED)
    tools.run(sys.executable, "-m", "tests.support.auto_round_exports", source, tmp_path / "exports")
    exports = sorted((tmp_path / "exports").iterdir())
    assert len(exports) == 5
    for folder in exports:
        check(hardware, next((folder / "quantised").rglob("config.json")).parent, folder / "dequantised")
