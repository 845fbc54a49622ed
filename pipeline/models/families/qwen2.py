"""Qwen2 and Qwen2.5. Queries, keys and values have biases, and some layers may have a sliding window."""

from dataclasses import replace

from pipeline.models.architecture import LayerSpec
from pipeline.models.families.text import TextFamily


class Qwen2(TextFamily):
    attention_bias = True
    loads_quantised = True
    window = TextFamily.window_by_layer_type

    def layer(self, index: int) -> LayerSpec:
        return replace(super().layer(index), output_bias=False)
