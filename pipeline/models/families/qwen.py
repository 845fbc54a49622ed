"""Qwen2, whose queries, keys and values have biases; Qwen3, which has QK norm; and Qwen3-MoE."""

from dataclasses import replace

from pipeline.backends.specs import MoeRouting
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.parts import FeedForwardSpec
from pipeline.models.layers.qkv import QkvSpec


class Qwen2(TextFamily):
    attention_bias = True
    loads_quantised = True
    window = TextFamily.window_by_layer_type

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), output_bias=False)


class Qwen3(TextFamily):
    loads_quantised = True
    window = TextFamily.window_by_layer_type

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), projections=QkvSpec(self.attention_bias, qk_norm="weighted"))


class Qwen3Moe(Qwen3):
    loads_quantised = False

    def window(self, index: int) -> int | None:
        return self.config.sliding_window or None

    def mlp(self, index: int) -> FeedForwardSpec:
        config = self.config
        is_sparse = (index + 1) % config.decoder_sparse_step == 0 and index not in (config.mlp_only_layers or ())
        if not (config.num_experts and is_sparse):
            return super().mlp(index)
        routing = MoeRouting(config.num_experts_per_tok, config.norm_topk_prob)
        return self.moe(config.num_experts, config.moe_intermediate_size, routing)
