"""A tiny checkpoint for each hybrid family and layout."""

import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.checkpoints import save_tiny

LINEAR, FULL = "linear_attention", "full_attention"
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 12, "linear_value_head_dim": 20}
DELTA |= {"layer_types": [LINEAR, LINEAR, FULL], "head_dim": 32}
QWEN_MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
QWEN_MOE |= {"shared_expert_intermediate_size": 40}
LFM2 = {"layer_types": ["conv", FULL, "conv"], "head_dim": None}
GRANITE = {"layer_types": [LINEAR, FULL, LINEAR], "head_dim": None, "shared_intermediate_size": 56}
GRANITE |= {"mamba_n_heads": 8, "mamba_d_state": 12, "mamba_chunk_size": 32, "attention_multiplier": 0.2}
GRANITE |= {"embedding_multiplier": 3.0, "residual_multiplier": 0.6, "logits_scaling": 1.5}
HYBRIDS = {
    "qwen3_5_text": DELTA,
    "qwen3_5_moe_text": DELTA | QWEN_MOE,
    "qwen3_next": DELTA | QWEN_MOE | {"mlp_only_layers": [1], "norm_topk_prob": False, "attention_bias": True},
    "lfm2": LFM2 | {"conv_bias": True, "block_multiple_of": 16, "block_ffn_dim_multiplier": 1.3},
    "lfm2_moe": LFM2
    | {"num_dense_layers": 1, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
    | {"routed_scaling_factor": 1.5},
    "granitemoehybrid": GRANITE | {"num_local_experts": 0, "num_experts_per_tok": 0, "position_embedding_type": "nope"},
    "granitemoehybrid moe": GRANITE
    | {"num_local_experts": 5, "intermediate_size": 24, "position_embedding_type": "rope"}
    | {"mamba_n_groups": 2, "mamba_proj_bias": True, "mamba_conv_bias": False, "time_step_limit": (0.3, 2.0)},
}


def edit_weights(folder, change):
    """`change` takes the dictionary of tensors, and returns another."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    changed = {name: tensor.contiguous() for name, tensor in change(tensors).items()}
    save_file(changed, folder / "model.safetensors", {"format": "pt"})


def edit_config(folder, without=(), **changes):
    config = json.loads((folder / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in without}
    (folder / "config.json").write_text(json.dumps(kept | changes))


def save_hybrid(name, folder, **settings):
    def varied(name, tensor):
        if name.endswith("A_log"):  # from heads that remember a whole prompt, to those that forget it at once
            return torch.linspace(-5, 1.5, len(tensor))
        return torch.randn_like(tensor) * 0.2 if name.endswith("expert_bias") else tensor

    save_tiny(folder, name.split()[0], **HYBRIDS[name] | settings)
    edit_weights(folder, lambda tensors: {name: varied(name, tensor) for name, tensor in tensors.items()})
    return folder
