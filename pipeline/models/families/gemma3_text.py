"""Gemma 3's decoder: QK norm, sandwich norms, scaled embeddings, and a second RoPE for its sliding-window layers."""

from dataclasses import replace

from pipeline.models.architecture import Architecture, LayerSpec, QkvSpec, WeightNames
from pipeline.models.families.text import TextFamily, full_attention
from pipeline.models.layers.rope import read_rope


class Gemma3Text(TextFamily):
    names = WeightNames(mlp_norm="pre_feedforward_layernorm")
    activation_key = "hidden_activation"

    def architecture(self) -> Architecture:
        return replace(super().architecture(), norm_offset=1, embedding_scale=self.config.hidden_size**0.5)

    def layer(self, index: int) -> LayerSpec:
        window, bias = self.window_by_layer_type(index), self.attention_bias
        attention = replace(full_attention(self.config), window=window, scale=self.config.query_pre_attn_scalar**-0.5)
        rope = read_rope(self.config, self.config.head_dim, "sliding_attention" if window else "full_attention")
        return LayerSpec(attention, rope, QkvSpec(bias, "weighted"), self.mlp(index), bias, sandwich_norms=True)
