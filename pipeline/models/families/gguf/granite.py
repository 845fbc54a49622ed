"""Granite, and Granite 4's hybrids. The converter writes a Granite 4 that has only attention as plain Granite."""

from pipeline.models.families import granite_hybrid
from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.llama import LlamaLayout
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.tensors import Named, Tensors, log_of_rates, reshaped, within


def _multipliers(family: GgufFamily) -> Config:
    number = family.metadata.number
    return {
        "attention_multiplier": number("attention.scale", family.head_size**-0.5),
        "embedding_multiplier": number("embedding_scale", 1),
        "residual_multiplier": number("residual_scale", 1),
        "logits_scaling": number("logit_scale", 1),
    }


class Granite(LlamaLayout):
    model_type = "granite"

    def config(self) -> Config:
        self.metadata.expect("rope.scaling.finetuned", True)  # Granite's switch for RoPE
        return super().config() | _multipliers(self)

    @property
    def mlp_size(self) -> int:
        return self.metadata.count("expert_shared_feed_forward_length", super().mlp_size)


class GraniteHybrid(GgufFamily):
    model_type = "granitemoehybrid"
    names = granite_hybrid.GraniteHybrid.names
    has_interleaved_rope = True

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.attends = metadata.counts("attention.head_count_kv", self.layers)
        self.groups, self.state_heads = metadata.count("ssm.group_count"), metadata.count("ssm.time_step_rank")
        self.inner, self.state_size = metadata.count("ssm.inner_size"), metadata.count("ssm.state_size")
        if self.inner % self.hidden or self.inner % self.state_heads or self.state_heads % self.groups:
            raise metadata.refusal("ssm.inner_size")
        self.taps = metadata.count("ssm.conv_kernel")
        self.projection_bias, self.convolution_bias = map(self.any_layer_has, ("ssm_in.bias", "ssm_conv1d.bias"))
        self.has_experts = metadata.count("expert_count", 0) > 0
        self.shared_size = metadata.count("expert_shared_feed_forward_length", self.mlp_size)

    def attention_config(self) -> Config:
        return (super().attention_config() | _multipliers(self)) | {
            "position_embedding_type": "rope" if self.metadata.flag("rope.scaling.finetuned", True) else "nope",
            "layer_types": ["full_attention" if attends else "linear_attention" for attends in self.attends],
            "mamba_n_groups": self.groups,
            "mamba_n_heads": self.state_heads,
            "mamba_d_head": self.inner // self.state_heads,
            "mamba_expand": self.inner // self.hidden,
            "mamba_d_state": self.state_size,
            "mamba_d_conv": self.taps,
            "mamba_proj_bias": self.projection_bias,
            "mamba_conv_bias": self.convolution_bias,
        }

    def mlp_config(self) -> Config:
        return super().mlp_config() | {
            "shared_intermediate_size": self.shared_size,
            "num_local_experts": self.experts if self.has_experts else 0,
            "num_experts_per_tok": self.active_experts if self.has_experts else 0,
        }

    def mixer(self, tensors: Tensors, index: int) -> Named:
        if self.attends[index]:
            return super().mixer(tensors, index)
        inner, heads, channels = self.inner, self.state_heads, self.inner + 2 * self.groups * self.state_size
        weights = {
            **self.linear(tensors, "ssm_in", "in_proj", inner + channels + heads, self.hidden, self.projection_bias),
            **self.linear(tensors, "ssm_out", "out_proj", self.hidden, inner, self.projection_bias),
            "conv1d.weight": tensors.take("ssm_conv1d.weight", channels, 1, self.taps),
            "A_log": log_of_rates(tensors.take("ssm_a", heads)),
            "D": tensors.take("ssm_d", heads),
            "dt_bias": tensors.take("ssm_dt.bias", heads),
            "norm.weight": reshaped(tensors.take("ssm_norm.weight", self.groups, inner // self.groups), inner),
        }
        if self.convolution_bias:
            weights["conv1d.bias"] = tensors.take("ssm_conv1d.bias", channels)
        return within("mamba", weights)

    def mlp(self, tensors: Tensors, index: int) -> Named:
        shared = within(self.names.mlp, self.dense(tensors, self.shared_size, "_shexp" if self.has_experts else ""))
        return shared | self.moe(tensors, self.mlp_size) if self.has_experts else shared
