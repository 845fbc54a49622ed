"""Granite 4: Mamba-2 and attention, mostly without RoPE. Every layer has an MLP, and may have experts beside it."""

from dataclasses import replace
from functools import cached_property
from math import inf

from pipeline.backends.specs import MoeRouting, Rope
from pipeline.models.families.granite import Granite
from pipeline.models.families.hybrid import HybridFamily
from pipeline.models.layers.mamba2 import Mamba2Spec
from pipeline.models.layers.moe import SharedMlpSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import FeedForwardSpec


class GraniteHybrid(HybridFamily, Granite):
    names = WeightNames(
        mlp="shared_mlp",
        moe="block_sparse_moe",
        gate_up=("input_linear",),
        down="output_linear",
        router="router.layer",
        fused_experts=("input_linear.weight", "output_linear.weight"),
    )

    @cached_property
    def rope(self) -> Rope:
        return super().rope if self.config.position_embedding_type == "rope" else Rope(())

    def recurrent(self) -> Mamba2Spec:
        least, most = self.config.time_step_limit or (0, inf)
        return Mamba2Spec(
            groups=self.config.mamba_n_groups,
            heads=self.config.mamba_n_heads,
            state_size=self.config.mamba_d_state,
            head_size=self.config.mamba_d_head,
            taps=self.config.mamba_d_conv,
            step_limits=(float(least), float(most)),
            bias=bool(self.config.mamba_proj_bias),
            convolution_bias=bool(self.config.mamba_conv_bias),
        )

    def mlp(self, index: int) -> FeedForwardSpec:
        config, mlp = self.config, self.dense(self.config.shared_intermediate_size)
        if not config.num_local_experts:
            return mlp
        routing = MoeRouting(config.num_experts_per_tok, normalised=True)
        experts = self.moe(config.num_local_experts, config.intermediate_size, routing)
        return replace(experts, shared=SharedMlpSpec(mlp, self.names.mlp))
