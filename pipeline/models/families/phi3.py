"""Phi-3 and Phi-4, whose checkpoints fuse their projections. Some rotate only part of each head."""

from pipeline.models.families.text import TextFamily
from pipeline.models.layers.names import WeightNames


class Phi3(TextFamily):
    names = WeightNames(qkv=("qkv_proj",), gate_up=("gate_up_proj",))
    attention_bias = False
    partial_rope = True

    def window(self, index: int) -> int | None:
        window = self.config.sliding_window  # the long models state one that is longer than their context
        return window if window and window < self.config.max_position_embeddings else None
