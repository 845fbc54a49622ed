"""An MLP and experts side by side, each with norms of its own."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.backends.protocols import Activations, Experts, Norm
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.mlp import Mlp, MlpSpec
from pipeline.models.layers.moe import MoeSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import Linear


@dataclass(frozen=True)
class MlpAndMoeSpec:
    """An MLP and an MoE in parallel. The router also has its own norm, and a learnt scale for each expert."""

    mlp: MlpSpec
    moe: MoeSpec

    @property
    def routed_size(self) -> int:
        return self.moe.routed_size

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        return self.mlp.stacks(hidden, names)

    def load(self, loader: LayerLoader) -> "MlpAndMoe":
        hidden, scales = loader.hidden_size, loader.tensor("router.per_expert_scale", self.moe.experts)
        moe = replace(self.moe, routing=replace(self.moe.routing, expert_scales=tuple(scales.tolist())))
        router_scale = loader.tensor("router.scale", hidden).float() * hidden**-0.5
        return MlpAndMoe(
            mlp=self.mlp.load(loader),
            after_mlp=loader.norm("post_feedforward_layernorm_1", hidden),
            router_norm=loader.backend.weights.norm(router_scale, loader.norm_epsilon),
            experts_norm=loader.norm("pre_feedforward_layernorm_2", hidden),
            experts=moe.load_experts(loader),
            after_experts=loader.norm("post_feedforward_layernorm_2", hidden),
        )


class MlpAndMoe(NamedTuple):
    mlp: Mlp
    after_mlp: Norm
    router_norm: Norm
    experts_norm: Norm
    experts: Experts
    after_experts: Norm

    def forward(self, x: Activations, norm: Norm, linear: Linear, add_to: Activations | None) -> Activations:
        ops = self.mlp.ops
        dense = self.mlp.forward(x, norm, linear, None)
        routed = ops.moe(ops.normalise(x, self.experts_norm), self.experts, ops.normalise(x, self.router_norm))
        y = ops.normalise(dense, self.after_mlp) + ops.normalise(routed, self.after_experts)
        return y if add_to is None else add_to + y
