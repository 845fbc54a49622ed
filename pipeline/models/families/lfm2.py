"""LFM2, dense and MoE: gated short convolutions, and attention with QK norm."""

from dataclasses import replace

from pipeline.backends.specs import MoeRouting
from pipeline.models.families.hybrid import HybridFamily
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import FeedForwardSpec
from pipeline.models.layers.qkv import QkvSpec
from pipeline.models.layers.short_conv import ShortConvSpec


class Lfm2(HybridFamily):
    names = WeightNames(
        final_norm="embedding_norm",
        mixer_norm="operator_norm",
        mlp_norm="ffn_norm",
        mlp="feed_forward",
        moe="feed_forward",
        attention_output="out_proj",
        qk_norms=("q_layernorm", "k_layernorm"),
        gate_up=("w1", "w3"),
        down="w2",
    )
    recurrent_type = "conv"
    activation_key = None
    norm_epsilon_key = "norm_eps"
    attention_bias = False

    def attention(self, index: int) -> AttentionSpec:
        return replace(super().attention(index), projections=QkvSpec(qk_norm="weighted"))

    def recurrent(self) -> ShortConvSpec:
        return ShortConvSpec(self.config.hidden_size, self.config.conv_L_cache, self.config.conv_bias)

    def mlp(self, index: int) -> FeedForwardSpec:
        config, size = self.config, self.config.intermediate_size
        if config.block_auto_adjust_ff_dim:  # the config then gives the size of an MLP that has no gate
            size = 2 * size // 3
            if config.block_ffn_dim_multiplier is not None:
                size = int(size * config.block_ffn_dim_multiplier)
                size += -size % config.block_multiple_of
        return self.dense(size)


class Lfm2Moe(Lfm2):
    def mlp(self, index: int) -> FeedForwardSpec:
        config = self.config
        if index < config.num_dense_layers:
            return self.dense(config.intermediate_size)
        routing = MoeRouting(
            config.num_experts_per_tok,
            config.norm_topk_prob,
            sigmoid=True,
            scale=config.routed_scaling_factor,
            epsilon=1e-6,
        )
        bias = "expert_bias" if config.use_expert_bias else None
        return self.moe(config.num_experts, config.moe_intermediate_size, routing, bias)
