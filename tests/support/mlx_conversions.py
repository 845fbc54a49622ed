"""Tiny checkpoints that mlx-lm converts, each beside one that transformers can load with the same numbers."""

import json
import shutil
from contextlib import suppress
from functools import partial
from unittest.mock import patch

import mlx.core as mx
import torch
from mlx_lm import convert
from mlx_lm.utils import load_model

from pipeline.backends.bridge import to_mlx, to_torch
from tests.support.checkpoints import reference_logprobs, reference_model
from tests.support.engines import generate
from tests.support.hybrids import HYBRIDS, edit_weights, save_hybrid
from tests.support.multimodal import MAKERS, model_class, save_multimodal
from tests.support.parity import LLAMA4, ORIGINAL, PROMPTS, rope, save_named

# MLX quantises a matrix only if its rows are whole groups.
WIDE = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "head_dim": 16}
EXPERTS = {"moe_intermediate_size": 32}
DELTA = {"linear_value_head_dim": 16, "shared_expert_intermediate_size": 32, "head_dim": 32}
DEEPSEEK = EXPERTS | {"head_dim": None, "num_key_value_heads": 4, "kv_lora_rank": 64, "qk_nope_head_dim": 32}
DEEPSEEK |= {"v_head_dim": 16}
TEXT = {
    "llama": {},
    "llama tied": {},
    "mistral": {},
    "ministral3": {},
    "mixtral": {},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "qwen3_next": EXPERTS | DELTA,
    "gemma2": {"tie_word_embeddings": True},
    "gemma3_text": {"sliding_window_pattern": 2},
    "gemma4_text small": {"hidden_size_per_layer_input": 32, "global_head_dim": 64},
    "gemma4_text experts": EXPERTS | {"global_head_dim": 64},
    "deepseek_v2": DEEPSEEK | rope("yarn", factor=8.0, **ORIGINAL),
    "deepseek_v3": DEEPSEEK | {"q_lora_rank": 32},
    "gpt_oss": {"intermediate_size": 64},
    "granite": {},
    "granitemoehybrid": {"shared_intermediate_size": 128},
    "granitemoehybrid moe": {"shared_intermediate_size": 96, "intermediate_size": 32},
    "lfm2": {"block_multiple_of": 32},
    "lfm2_moe": EXPERTS,
    "phi3": {},
    "smollm3": {},
}
# mlx-lm keeps only their decoders. It knows Llama 4's experts and Qwen3.5 in no other form.
MULTIMODAL = ["gemma3", "gemma4", "gemma4_unified", "llama4", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5"]
MULTIMODAL += ["qwen3_5_moe"]


def save_original(name, folder):
    if name in MULTIMODAL:
        with patch.dict(LLAMA4, moe_layers=[1], interleave_moe_layer_step=2, intermediate_size=32):
            return save_multimodal(name, folder)
    return (save_hybrid if name in HYBRIDS else save_named)(name, folder, **WIDE | TEXT[name])


def save_converted(original, folder, **settings):
    """Returns the conversion, and a copy of the original that has its numbers, as MLX dequantises them."""
    published, reference = (shutil.copytree(original, folder / name) for name in ("published", "reference"))
    config = published_config(original)
    (published / "config.json").write_text(json.dumps(config))
    publish = partial(published_weights, config["model_type"])
    edit_weights(published, publish)
    convert(str(published), str(folder / "converted"), quantize=bool(settings), **settings)
    model, _ = load_model(folder / "converted")
    edit_weights(reference, partial(_with_numbers_of, model, publish))
    return folder / "converted", reference


def published_config(folder):
    """mlx-lm reads the keys of the published configs, which are not all those that transformers saves."""
    config = json.loads((folder / "config.json").read_text())
    text, model_type = config.get("text_config", config), config["model_type"]
    rotary, kinds = text.get("rope_parameters") or {}, text.get("layer_types") or []
    text |= {key: rotary[key] for key in ("rope_theta", "partial_rotary_factor") if key in rotary}
    if model_type in ("deepseek_v2", "llama4"):
        text["rope_scaling"] = rotary
    if model_type in ("qwen3_moe", "qwen3_vl_moe"):
        text |= {"num_experts": text["num_local_experts"], "norm_topk_prob": text.get("norm_topk_prob", True)}
    if model_type.startswith(("qwen3_5", "qwen3_next")):
        text["full_attention_interval"] = kinds.index("full_attention") + 1
    if model_type.startswith(("qwen2_5_vl", "qwen3_vl")):
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    if model_type.startswith("gemma"):
        config["vocab_size"] = text["vocab_size"]
    for layer in (text.get("per_layer_config") or {}).values():
        text |= {"global_head_dim": layer["head_dim"], "num_global_key_value_heads": layer.get("num_key_value_heads")}
    if model_type == "lfm2":
        text |= {"block_dim": text["hidden_size"], "block_ff_dim": text["intermediate_size"]}
    if model_type == "granitemoehybrid":
        text["layer_types"] = ["attention" if kind == "full_attention" else "mamba" for kind in kinds]
    return config


def published_weights(model_type, tensors):
    """The experts in the one form that mlx-lm takes, where transformers saves another."""
    tensors = dict(tensors)
    fused = [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]
    if model_type == "gpt_oss":  # as its MXFP4 release has them, but in floats
        tensors |= {f"{name}.weight": tensors.pop(name).mT for name in fused}
    if model_type == "qwen3_vl_moe":
        tensors |= {name: tensors[name].mT for name in fused}
    if model_type == "qwen3_5_moe":
        for moe in [name.removesuffix(".gate.weight") for name in tensors if name.endswith(".gate.weight")]:
            numbers = range(len(tensors[f"{moe}.gate.weight"]))
            gate, up, down = (
                torch.stack([tensors.pop(f"{moe}.experts.{number}.{part}_proj.weight") for number in numbers])
                for part in ("gate", "up", "down")
            )
            tensors |= {f"{moe}.experts.gate_up_proj": torch.cat([gate, up], 1), f"{moe}.experts.down_proj": down}
    return tensors


def _with_numbers_of(model, publish, tensors):
    """The original's numbers are counted, and the model's own `sanitize` then shows where each one went."""
    numbers = torch.cat([tensor.flatten() for tensor in tensors.values()])
    sizes = [tensor.numel() for tensor in tensors.values()]

    def shaped(flat):
        return {name: part.view_as(tensors[name]) for name, part in zip(tensors, flat.split(sizes), strict=True)}

    places = to_mlx(publish(shaped(torch.arange(len(numbers)))))
    with suppress(AttributeError, KeyError):  # there is none; or it is Gemma 3's, which only drops a head
        places = model.sanitize(places)
    for path, module in model.named_modules():
        if "scales" in module:
            numbers[to_torch(places[f"{path}.weight"])] = to_torch(_dequantised(module))
    return {name: part.clone() for name, part in shaped(numbers).items()}


def _dequantised(module):
    settings = {"group_size": module.group_size, "bits": module.bits, "mode": module.mode, "dtype": mx.float32}
    if module.get("global_scale") is None:
        return mx.dequantize(module.weight, module.scales, module.get("biases"), **settings)
    experts = zip(module.weight, module.scales, module.global_scale, strict=True)
    return mx.stack([mx.dequantize(codes, scales, global_scale=own, **settings) for codes, scales, own in experts])


def error_against(reference, engine):
    """The largest among the top tokens' logprobs."""
    model_type, errors = json.loads((reference / "config.json").read_text())["model_type"], []
    if model_type in MAKERS:
        model = model_class(model_type).from_pretrained(reference, dtype=torch.float32, attn_implementation="eager")
    else:
        model = reference_model(reference)
    for prompt, (sample,) in zip(PROMPTS[:2], generate(engine, PROMPTS[:2], 3), strict=True):
        rows = zip(sample.outputs, reference_logprobs(model, prompt, sample.generated), strict=True)
        errors += [abs(row[token] - logprob) for output, row in rows for token, logprob in output.top]
    return torch.stack(errors).max().item()
