"""gpt-oss: attention sinks, a sliding window in every other layer, and experts with biases and a clamped SwiGLU."""

from dataclasses import replace

from pipeline.backends.specs import ClampedSwiglu, MoeRouting
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.moe import MoeSpec
from pipeline.models.layers.names import WeightNames


class GptOss(TextFamily):
    names = WeightNames(router="router")
    window = TextFamily.window_by_layer_type

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), sinks=True)

    def mlp(self, index: int) -> MoeSpec:
        config = self.config
        # Published configs have no alpha, and the earlier versions of transformers have no default for either.
        alpha, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
        return MoeSpec(
            config.num_local_experts,
            config.intermediate_size,
            MoeRouting(config.num_experts_per_tok, normalised=True),
            activation=ClampedSwiglu(alpha, limit),
            bias=True,
            interleaved_gate=True,
        )
