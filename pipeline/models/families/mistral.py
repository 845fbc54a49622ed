"""Mistral, with a sliding window in every layer; Mixtral, which adds MoE; and the two kinds of Ministral."""

from dataclasses import replace

from pipeline.backends.specs import MoeRouting
from pipeline.errors import NotBuiltIn
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.attention import AttentionSpec, AttentionTemperature
from pipeline.models.layers.moe import MoeSpec
from pipeline.models.layers.names import WeightNames


class Mistral(TextFamily):
    attention_bias = False

    def window(self, index: int) -> int | None:
        return self.config.sliding_window or None


class Mixtral(Mistral):
    names = WeightNames(moe="block_sparse_moe", gate_up=("w1", "w3"), down="w2")

    def mlp(self, index: int) -> MoeSpec:
        routing = MoeRouting(self.config.num_experts_per_tok, normalised=True)
        return self.moe(self.config.num_local_experts, self.config.intermediate_size, routing)


class Ministral(TextFamily):
    """Only some layers have a sliding window."""

    attention_bias = False
    window = TextFamily.window_by_layer_type


class Ministral3(Mistral):
    """Its attention has a temperature, which rises past the context length that it was first trained at."""

    def attention(self, index: int) -> AttentionSpec:
        scale, period = map(
            self.config.rope_parameters.get, ("llama_4_scaling_beta", "original_max_position_embeddings")
        )
        if scale is None or not period:
            raise NotBuiltIn("The model's rope_parameters do not give its attention temperature.")
        return replace(super().attention(index), temperature=AttentionTemperature(scale, period))
