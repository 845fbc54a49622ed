"""The decoders of Qwen3-VL: Qwen3 and Qwen3-MoE, with a multimodal RoPE whose axes take turns."""

from dataclasses import replace
from functools import cached_property

from pipeline.backends.specs import MoeRouting, Rope
from pipeline.models.families.mrope import interleaved_axes
from pipeline.models.families.qwen import Qwen3, has_experts
from pipeline.models.layers.parts import FeedForwardSpec


class Qwen3VLText(Qwen3):
    @cached_property
    def rope(self) -> Rope:
        rope, sections = super().rope, self.config.rope_parameters.get("mrope_section", [24, 20, 20])
        return replace(rope, axes=interleaved_axes(sections, len(rope.frequencies)))

    def window(self, index: int) -> None:
        return None


class Qwen3VLMoeText(Qwen3VLText):
    def mlp(self, index: int) -> FeedForwardSpec:
        config = self.config
        if not has_experts(config, index):
            return super().mlp(index)
        routing = MoeRouting(config.num_experts_per_tok, normalised=True)
        return self.moe(config.num_experts, config.moe_intermediate_size, routing)
