"""LoRA against PEFT on the families whose projections are fused, rearranged, shared or scaled."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, AutoTokenizer

from pipeline.errors import Refusal
from tests.support.checkpoints import reference_logprobs, reference_model
from tests.support.hardware import only
from tests.support.parity import save_named

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]
PER_LAYER = ["per_layer_input_gate", "per_layer_projection", "per_layer_model_projection"]
TARGETS = {
    "phi3": ["qkv_proj", "o_proj", "gate_up_proj", "down_proj"],
    "gemma4_text small": ATTENTION + MLP + PER_LAYER,
    "gemma4_text experts": ATTENTION + MLP,
    "gemma2": ATTENTION + MLP,
    "gpt_oss": ATTENTION,
    "granite": ATTENTION + MLP,
    "llama4_text": ATTENTION,
    "ministral3": ATTENTION + MLP,
    "smollm3": ATTENTION + MLP,
}
QUICK = ["phi3", "gemma4_text small", "gemma4_text experts"]
TEXT = "Every row starts with these words. "


def save_adapted(name, folder, targets):
    path = save_named(name, folder / "model")
    torch.manual_seed(0)
    adapted = get_peft_model(reference_model(path), LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(folder / "lora")
    return path, adapted


def check_against_peft(run, hardware, name, folder):
    path, adapted = save_adapted(name, folder, TARGETS[name])
    models, tokenizer = {"lora": adapted, None: reference_model(path)}, AutoTokenizer.from_pretrained(path)
    rows = [{"text": TEXT + end, "lora": lora} for end in ("One", "Two") for lora in models]
    settings = "sampling.logprobs=0", "scheduler.chunk_tokens=40", "model.adapter_column=lora"
    table = run(rows, f"model={path}", *settings, *hardware.overrides()).table
    for row in table.to_pylist():
        chat = tokenizer.apply_chat_template([{"role": "user", "content": row["text"]}], add_generation_prompt=True)
        expected = reference_logprobs(models[row["lora"]], chat["input_ids"], row["generated_tokens"]).max(-1)
        assert row["generated_tokens"] == expected.indices.tolist()
        assert row["logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-3)
    with_adapter, without = table["logprobs"].to_pylist()[:2]
    assert with_adapter != pytest.approx(without, abs=0.02)


@only("cpu")
@pytest.mark.parametrize("name", QUICK)
def test_rows_match_peft(run, hardware, name, tmp_path):
    check_against_peft(run, hardware, name, tmp_path)


@pytest.mark.slow
@only("cpu", "mlx", "torch", "torch triton", "metal", "cuda")
@pytest.mark.parametrize("name", TARGETS)
def test_rows_match_peft_on_every_backend(run, hardware, name, tmp_path):
    check_against_peft(run, hardware, name, tmp_path)


@pytest.mark.slow
def test_an_adapter_of_a_decoder_inside_a_multimodal_model(run, multimodal, tmp_path):
    path, targets = multimodal("gemma4"), rf".*language_model\..*({'|'.join(TARGETS['gemma4_text small'])})"
    model = AutoModelForImageTextToText.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
    adapted = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "lora")
    prompt = AutoTokenizer.from_pretrained(path).encode(TEXT)
    settings = "sampling.logprobs=0", "cache.dtype=float32", "prompt.chat=false"
    (row,) = run([{"text": TEXT}], f"model={path}", f"model.adapter={tmp_path}/lora", *settings).table.to_pylist()
    expected = reference_logprobs(adapted, prompt, row["generated_tokens"]).max(-1)
    assert row["logprobs"] == pytest.approx(expected.values.tolist(), abs=1e-3)


def test_an_adapter_of_a_router_is_refused(run, tmp_path):
    path, _ = save_adapted("gemma4_text experts", tmp_path, ["q_proj", "router.proj"])
    with pytest.raises(Refusal, match=r"it changes .*router\.proj.*only the projections of"):
        run([{"text": TEXT}], f"model={path}", f"model.adapter={tmp_path}/lora")
