"""Llama, and the many models of its type. Its MLPs may have biases."""

from pipeline.models.families.text import TextFamily
from pipeline.models.layers.parts import FeedForwardSpec


class Llama(TextFamily):
    def mlp(self, index: int) -> FeedForwardSpec:
        return self.dense(self.config.intermediate_size, self.config.mlp_bias)
