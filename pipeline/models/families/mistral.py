"""Mistral, with a sliding window in every layer, and Mixtral, which adds MoE."""

from pipeline.backends.specs import MoeRouting
from pipeline.models.architecture import MoeSpec, WeightNames
from pipeline.models.families.text import TextFamily


class Mistral(TextFamily):
    attention_bias = False
    loads_quantised = True

    def window(self, index: int) -> int | None:
        return self.config.sliding_window or None


class Mixtral(Mistral):
    names = WeightNames(moe="block_sparse_moe", expert=("w1", "w3", "w2"))
    loads_quantised = False

    def mlp(self, index: int) -> MoeSpec:
        routing = MoeRouting(self.config.num_experts_per_tok, normalised=True)
        return self.moe(self.config.num_local_experts, self.config.intermediate_size, routing)
