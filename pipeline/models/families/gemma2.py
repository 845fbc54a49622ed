"""Gemma 2: sandwich norms, scaled embeddings, and soft caps on its attention scores and its logits."""

from dataclasses import replace

from pipeline.models.architecture import Architecture
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.names import WeightNames


class Gemma2(TextFamily):
    names = WeightNames(mlp_norm="pre_feedforward_layernorm")
    activation_key = "hidden_activation"
    unsupported_settings = ("use_bidirectional_attention",)
    sandwich_norms = True
    window = TextFamily.window_by_layer_type

    def architecture(self) -> Architecture:
        scale, cap = self.config.hidden_size**0.5, self.config.final_logit_softcapping
        return replace(super().architecture(), norm_offset=1, embedding_scale=scale, logit_soft_cap=cap)

    def attention(self, index: int) -> AttentionSpec:
        spec, scale = super().attention(index), self.config.query_pre_attn_scalar**-0.5
        return replace(
            spec, attention=replace(spec.attention, scale=scale, soft_cap=self.config.attn_logit_softcapping)
        )
