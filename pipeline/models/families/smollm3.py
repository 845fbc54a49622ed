"""SmolLM3, which is Llama with no RoPE in every fourth layer."""

from dataclasses import replace

from pipeline.backends.specs import Rope
from pipeline.models.families.llama import Llama
from pipeline.models.layers.attention import AttentionSpec


class SmolLM3(Llama):
    window = Llama.window_by_layer_type

    def attention(self, index: int) -> AttentionSpec:
        spec = super().attention(index)
        has_rope = self.config.no_rope_layers[index]  # despite its name
        return spec if has_rope else replace(spec, rope=Rope(()))
