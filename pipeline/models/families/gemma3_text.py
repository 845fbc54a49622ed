"""Gemma 3's decoder: QK norm, sandwich norms, scaled embeddings, and a second RoPE for its sliding-window layers."""

from dataclasses import replace

from pipeline.models.architecture import Architecture
from pipeline.models.families.text import TextFamily, full_attention
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.qkv import QkvSpec
from pipeline.models.layers.rope import read_rope


class Gemma3Text(TextFamily):
    names = WeightNames(mlp_norm="pre_feedforward_layernorm")
    activation_key = "hidden_activation"
    sandwich_norms = True

    def architecture(self) -> Architecture:
        return replace(super().architecture(), norm_offset=1, embedding_scale=self.config.hidden_size**0.5)

    def attention(self, index: int) -> AttentionSpec:
        window, bias = self.window_by_layer_type(index), self.attention_bias
        attention = replace(full_attention(self.config), window=window, scale=self.config.query_pre_attn_scalar**-0.5)
        rope = read_rope(self.config, self.config.head_dim, "sliding_attention" if window else "full_attention")
        return AttentionSpec(attention, rope, QkvSpec(bias, "weighted"), bias)
