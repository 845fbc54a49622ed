"""Qwen2, whose queries, keys and values have biases; Qwen3, which has QK norm; and Qwen3-MoE."""

from dataclasses import replace
from typing import Any

from pipeline.backends.specs import MoeRouting
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.parts import FeedForwardSpec
from pipeline.models.layers.qkv import QkvSpec


def has_experts(config: Any, index: int) -> bool:
    """Whether this layer of a model with MoE has experts, and not a plain MLP."""
    is_sparse = (index + 1) % config.decoder_sparse_step == 0 and index not in (config.mlp_only_layers or ())
    return bool(config.num_experts and is_sparse)


class Qwen2(TextFamily):
    attention_bias = True
    window = TextFamily.window_by_layer_type

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), output_bias=False)


class Qwen3(TextFamily):
    window = TextFamily.window_by_layer_type

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), projections=QkvSpec(self.attention_bias, qk_norm="weighted"))


class Qwen3Moe(Qwen3):
    def window(self, index: int) -> int | None:
        return self.config.sliding_window or None

    def mlp(self, index: int) -> FeedForwardSpec:
        config = self.config
        if not has_experts(config, index):
            return super().mlp(index)
        routing = MoeRouting(config.num_experts_per_tok, config.norm_topk_prob)
        return self.moe(config.num_experts, config.moe_intermediate_size, routing)
