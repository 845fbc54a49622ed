"""A tiny checkpoint for each of GGUF's architectures and layouts, with only such settings as a GGUF file can hold."""

from copy import deepcopy

import torch

from tests.support.checkpoints import save_tiny
from tests.support.gguf_files import WIDTHS
from tests.support.hybrids import FULL, HYBRIDS, LINEAR, edit_config, edit_weights, save_hybrid
from tests.support.parity import ALTERNATING, MODELS, ORIGINAL, rope

EXPERTS = {"moe_intermediate_size": 32}
DEFAULT_HEADS = {"head_dim": None}
GEMMA = {"vocab_size": 260, "query_pre_attn_scalar": 32}  # the converter cuts the table to the tokenizer's size
GEMMA4 = {"vocab_size": 260, "global_head_dim": 64, "final_logit_softcapping": 20.0}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 32, "head_dim": None}
DELTA = {"linear_num_value_heads": 6, "linear_value_head_dim": 32, "layer_types": [LINEAR, FULL, LINEAR]}
QWEN_MOE = DELTA | EXPERTS | {"shared_expert_intermediate_size": 64}
GRANITE = DEFAULT_HEADS | {"shared_intermediate_size": 64, "position_embedding_type": "nope"}
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
LLAMA4 = {"num_hidden_layers": 4, "intermediate_size": 32, "intermediate_size_mlp": 64, "num_local_experts": 4}
# The checkpoint of the same name in `MODELS` or `HYBRIDS`, if there is one, with these changes.
FAMILIES = {
    "llama": {},
    "llama tied": {},
    "llama biases": {},
    "llama linear": {},
    "llama llama3": {},
    "llama yarn": rope("yarn", factor=8.0, attention_factor=1.4, beta_fast=8.0, beta_slow=2.0, **ORIGINAL),
    "mistral": {"sliding_window": None},
    "mixtral": {"sliding_window": None, "intermediate_size": 64},
    "ministral3": {"rope_parameters": MODELS["ministral3"]["rope_parameters"] | {"mscale": 1.0, "mscale_all_dim": 0.6}},
    "smollm3": {},
    "qwen2": DEFAULT_HEADS,
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": []},
    "phi3": DEFAULT_HEADS,
    "phi3 longrope": DEFAULT_HEADS,
    "gemma2": GEMMA | {"final_logit_softcapping": 20.0},
    "gemma3_text": GEMMA | {"num_hidden_layers": 7, "layer_types": None},
    "gemma4_text small": GEMMA4 | {"hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": 260},
    "gemma4_text dense": GEMMA4 | {"attention_bias": False},
    "gemma4_text experts": GEMMA4 | EXPERTS,
    "gpt_oss": ALTERNATING | {"intermediate_size": 96, "swiglu_limit": 7.0},
    "llama4_text experts": LLAMA4 | LLAMA3 | {"num_experts_per_tok": 1, "interleave_moe_layer_step": 2},
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT
    | {"q_lora_rank": 64, "attention_bias": False, "scoring_func": "sigmoid"}
    | rope("yarn", factor=8.0, mscale=0.7, mscale_all_dim=0.7, **ORIGINAL),
    "granite": DEFAULT_HEADS,
    "granitemoehybrid": GRANITE,
    "granitemoehybrid moe": GRANITE
    | {"intermediate_size": 32, "mamba_proj_bias": False, "time_step_limit": (0.0, float("inf"))},
    "granitemoehybrid attention": HYBRIDS["granitemoehybrid"]
    | GRANITE
    | {"layer_types": [FULL] * 3, "position_embedding_type": "rope", "intermediate_size": 64},
    "lfm2": DEFAULT_HEADS | {"conv_bias": False, "block_multiple_of": 32},
    "lfm2_moe": DEFAULT_HEADS | EXPERTS | {"routed_scaling_factor": 1.0},
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": QWEN_MOE,
    "qwen3_next": QWEN_MOE | {"mlp_only_layers": [], "norm_topk_prob": True, "attention_bias": False},
}
# The converter expects the layers' types under the names that Granite's published configs have.
GRANITE_TYPES = {LINEAR: "mamba", FULL: "attention"}


def save_family(name, folder, **settings):
    settings = deepcopy(WIDTHS | FAMILIES[name] | settings)
    if name in HYBRIDS:
        save_hybrid(name, folder, **settings)
    else:
        save_tiny(folder, name.split()[0], **deepcopy(MODELS.get(name, {})) | settings)
    if name.startswith("granitemoehybrid"):
        types = (HYBRIDS.get(name, {}) | settings)["layer_types"]
        edit_config(folder, layer_types=[GRANITE_TYPES[kind] for kind in types])
    if name.startswith(("qwen3_5", "qwen3_next")):  # as published, with a layer that predicts a further token
        norm = torch.ones(settings["hidden_size"])
        edit_weights(folder, lambda tensors: tensors | {"mtp.layers.0.input_layernorm.weight": norm})
    return folder
