"""What a checkpoint calls its modules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class WeightNames:
    """The names where families differ. Of a fused matrix, one name stands for the several projections that it holds."""

    final_norm: str = "norm"

    # In a layer.
    mixer_norm: str = "input_layernorm"
    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    moe: str = "mlp"  # empty if the router and the experts belong to the layer itself

    # In its attention.
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    attention_output: str = "o_proj"
    qk_norms: tuple[str, str] = ("q_norm", "k_norm")

    # In an MLP or an expert.
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"

    # In its MoE.
    router: str = "gate"
    shared_expert: str = "shared_experts"
    # The routed experts as two tensors, for a checkpoint that does not have a module for each.
    fused_experts: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")
