"""The base of families in which some layers are recurrent, and the rest attend."""

from abc import ABC, abstractmethod

from pipeline.errors import NotBuiltIn
from pipeline.models.architecture import Architecture
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.parts import MixerSpec


class HybridFamily(TextFamily, ABC):
    recurrent_type = "linear_attention"  # in `config.layer_types`

    def architecture(self) -> Architecture:
        kinds = set(self.config.layer_types or ())
        if unknown := kinds - {self.recurrent_type, "full_attention"}:
            raise NotBuiltIn(f"The model has layers of the type {min(unknown)}, which is not supported.")
        if "full_attention" not in kinds:  # the scheduler counts a row's tokens by their pages
            raise NotBuiltIn("The model has no attention layer, which the paged cache needs.")
        if self.activation != "silu":
            raise NotBuiltIn("The model's activation is not SiLU, which its recurrent layers need.")
        return super().architecture()

    def mixer(self, index: int) -> MixerSpec:
        return self.recurrent() if self.config.layer_types[index] == self.recurrent_type else self.attention(index)

    @abstractmethod
    def recurrent(self) -> MixerSpec: ...
