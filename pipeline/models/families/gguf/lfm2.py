"""LFM2, dense and MoE. A layer with no KV heads is a short convolution."""

from pipeline.models.families import lfm2
from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.tensors import Named, Tensors

SIGMOID = 2  # as `expert_gating_func`


class Lfm2(GgufFamily):
    model_type = "lfm2"
    names = lfm2.Lfm2.names
    final_norm = "token_embd_norm"
    attention_bias_signs = ()
    has_qk_norm = True

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.attends = metadata.counts("attention.head_count_kv", self.layers)
        self.taps = metadata.count("shortconv.l_cache")

    def config(self) -> Config:
        config = super().config()
        config["norm_eps"] = config.pop("rms_norm_eps")
        types = ["full_attention" if attends else "conv" for attends in self.attends]
        return config | {"layer_types": types, "conv_L_cache": self.taps, "conv_bias": False}

    def mlp_config(self) -> Config:
        return super().mlp_config() | {"block_auto_adjust_ff_dim": False}

    def mixer(self, tensors: Tensors, index: int) -> Named:
        if self.attends[index]:
            return super().mixer(tensors, index)
        return {
            **self.linear(tensors, "shortconv.in_proj", "conv.in_proj", 3 * self.hidden, self.hidden),
            **self.linear(tensors, "shortconv.out_proj", "conv.out_proj", self.hidden, self.hidden),
            "conv.conv.weight": tensors.take("shortconv.conv.weight", self.hidden, 1, self.taps),
        }


class Lfm2Moe(Lfm2):
    model_type = "lfm2_moe"

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.dense_layers = metadata.count("leading_dense_block_count", 0)
        self.has_routing_bias = self.any_layer_has("exp_probs_b.bias")

    def mlp_config(self) -> Config:
        self.metadata.expect("expert_gating_func", SIGMOID)
        return {
            "intermediate_size": self.mlp_size,
            "num_dense_layers": self.dense_layers,
            "num_experts": self.experts,
            "num_experts_per_tok": self.active_experts,
            "moe_intermediate_size": self.expert_size,
            "norm_topk_prob": self.metadata.flag("expert_weights_norm", True),
            "routed_scaling_factor": self.metadata.number("expert_weights_scale", 1),
            "use_expert_bias": self.has_routing_bias,
        }

    def mlp(self, tensors: Tensors, index: int) -> Named:
        if index < self.dense_layers:
            return super().mlp(tensors, index)
        weights = self.moe(tensors, self.expert_size)
        if self.has_routing_bias:
            weights[f"{self.names.moe}.expert_bias"] = tensors.take("exp_probs_b.bias", self.experts)
        return weights
