"""Llama, and the many models of its type. Its MLPs may have biases."""

from pipeline.models.architecture import MlpSpec
from pipeline.models.families.text import TextFamily


class Llama(TextFamily):
    loads_quantised = True

    def mlp(self, index: int) -> MlpSpec:
        return self.dense(self.config.intermediate_size, self.config.mlp_bias)
