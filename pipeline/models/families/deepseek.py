"""DeepSeek V2 and V3: MLA, and MoE with shared experts and group-limited routing after a few dense layers."""

import math
from dataclasses import replace

from pipeline.backends.specs import Attention, LatentCacheSpec, MoeRouting
from pipeline.errors import NotBuiltIn
from pipeline.models.architecture import Architecture
from pipeline.models.draft_heads.specs import MtpSpec
from pipeline.models.families.text import TextFamily
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.mla import MlaSpec
from pipeline.models.layers.mlp import MlpSpec
from pipeline.models.layers.moe import MoeSpec


class DeepSeekV3(TextFamily):
    def architecture(self) -> Architecture:
        """The MTP head is saved as one more layer."""
        architecture, index = super().architecture(), self.config.num_hidden_layers
        mtp = MtpSpec(
            self.layer(index),
            module=f"model.layers.{index}",
            layer_module="",
            projection="eh_proj",
            embedding_norm="enorm",
            state_norm="hnorm",
            final_norm="shared_head.norm",
            second_layer=f"model.layers.{index + 1}",
        )
        return replace(architecture, mtp=mtp)

    def attention(self, index: int) -> AttentionSpec:
        config, rope, bias = self.config, self.config.rope_parameters, self.attention_bias
        scale = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
        if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
        cache = LatentCacheSpec(config.kv_lora_rank, config.kv_lora_rank + config.qk_rope_head_dim)
        interleaved = bool(getattr(config, "rope_interleave", True))
        mla = MlaSpec(config.q_lora_rank, config.qk_nope_head_dim, config.v_head_dim, bias, interleaved)
        attention = Attention(config.num_attention_heads, cache, scale=scale)
        return AttentionSpec(attention, self.rope, mla, bias)

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        config = self.config
        if index < config.first_k_dense_replace:
            return self.dense(config.intermediate_size)
        routing = MoeRouting(
            config.num_experts_per_tok,
            normalised=bool(getattr(config, "norm_topk_prob", False)),
            sigmoid=True,
            groups=config.n_group or 1,
            kept_groups=config.topk_group or 1,
            group_leaders=2,
            scale=config.routed_scaling_factor,
            shared=config.n_shared_experts or 0,
        )
        return self.moe(config.n_routed_experts, config.moe_intermediate_size, routing, "gate.e_score_correction_bias")


class DeepSeekV2(DeepSeekV3):
    """DeepSeek V2, which routes by a plain softmax with no bias, and has no MTP head."""

    def architecture(self) -> Architecture:
        return TextFamily.architecture(self)

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        config, spec = self.config, super().mlp(index)
        if isinstance(spec, MlpSpec):
            return replace(spec, bias=config.mlp_bias)
        if config.mlp_bias or config.topk_method not in ("greedy", "group_limited_greedy"):
            raise NotBuiltIn("The model's experts have biases, or a topk_method that is not supported.")
        groups = 1 if config.topk_method == "greedy" else spec.routing.groups
        routing = replace(spec.routing, normalised=False, sigmoid=False, groups=groups, group_leaders=1)
        return replace(spec, routing=routing, routing_bias=None)
