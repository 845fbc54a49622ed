"""Granite, which is Llama with multipliers on its embeddings, attention scores, residual branches and logits."""

from dataclasses import replace

from pipeline.models.architecture import Architecture
from pipeline.models.families.llama import Llama
from pipeline.models.layers.attention import AttentionSpec


class Granite(Llama):
    def architecture(self) -> Architecture:
        return replace(
            super().architecture(),
            embedding_scale=self.config.embedding_multiplier,
            residual_scale=self.config.residual_multiplier,
            logit_scale=1 / self.config.logits_scaling,
        )

    def attention(self, index: int) -> AttentionSpec:
        spec = super().attention(index)
        return replace(spec, attention=replace(spec.attention, scale=self.config.attention_multiplier))
