"""The decoders of Qwen3.5, dense and MoE, and Qwen3-Next: Gated DeltaNet, and gated attention with partial RoPE."""

from dataclasses import replace
from functools import cached_property

from pipeline.backends.specs import MoeRouting, Rope
from pipeline.models.architecture import Architecture, LayerSpec
from pipeline.models.draft_heads.specs import MtpSpec
from pipeline.models.families.hybrid import HybridFamily
from pipeline.models.families.mrope import interleaved_axes
from pipeline.models.families.qwen import has_experts
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.gated_delta import GatedDeltaSpec
from pipeline.models.layers.moe import MoeSpec, SharedMlpSpec
from pipeline.models.layers.parts import FeedForwardSpec
from pipeline.models.layers.qkv import QkvSpec


class QwenHybrid(HybridFamily):
    partial_rope = True

    def architecture(self) -> Architecture:
        architecture = super().architecture()
        mtp = MtpSpec(
            LayerSpec(self.attention(0), self.mlp(0)),
            module="mtp",
            layer_module="layers.0",
            projection="fc",
            embedding_norm="pre_fc_norm_embedding",
            state_norm="pre_fc_norm_hidden",
            final_norm="norm",
            second_layer="mtp.layers.1",
            has_own_embeddings=bool(getattr(self.config, "mtp_use_dedicated_embeddings", False)),
        )
        return replace(architecture, norm_offset=1, mtp=mtp)

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), projections=QkvSpec(self.attention_bias, "weighted", gated=True))

    def recurrent(self) -> GatedDeltaSpec:
        return GatedDeltaSpec(
            key_heads=self.config.linear_num_key_heads,
            heads=self.config.linear_num_value_heads,
            key_size=self.config.linear_key_head_dim,
            value_size=self.config.linear_value_head_dim,
            taps=self.config.linear_conv_kernel_dim,
        )

    def experts(self, normalised: bool) -> MoeSpec:
        config, routing = self.config, MoeRouting(self.config.num_experts_per_tok, normalised)
        shared_mlp = self.dense(config.shared_expert_intermediate_size)
        shared = SharedMlpSpec(shared_mlp, "mlp.shared_expert", gate="mlp.shared_expert_gate")
        return replace(self.moe(config.num_experts, config.moe_intermediate_size, routing), shared=shared)


class Qwen35Text(QwenHybrid):
    @cached_property
    def rope(self) -> Rope:
        rope, sections = super().rope, self.config.rope_parameters.get("mrope_section", [11, 11, 10])
        return replace(rope, axes=interleaved_axes(sections, len(rope.frequencies)))


class Qwen35MoeText(Qwen35Text):
    def mlp(self, index: int) -> MoeSpec:
        return self.experts(normalised=True)


class Qwen3Next(QwenHybrid):
    def recurrent(self) -> GatedDeltaSpec:
        return replace(super().recurrent(), grouped_by_key=True)

    def mlp(self, index: int) -> FeedForwardSpec:
        return self.experts(self.config.norm_topk_prob) if has_experts(self.config, index) else super().mlp(index)
