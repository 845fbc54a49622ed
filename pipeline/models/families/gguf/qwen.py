"""Qwen2, Qwen3 and Qwen3-MoE."""

from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.tensors import Named, Tensors


class Qwen2(GgufFamily):
    model_type = "qwen2"
    has_output_bias = False

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.attention_bias = True  # no setting turns it off


class Qwen3(GgufFamily):
    model_type = "qwen3"
    has_qk_norm = True


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"

    def mlp_config(self) -> Config:
        return {
            "num_experts": self.experts,
            "num_experts_per_tok": self.active_experts,
            "moe_intermediate_size": self.expert_size,
            "norm_topk_prob": True,
        }

    def mlp(self, tensors: Tensors, index: int) -> Named:
        return self.moe(tensors, self.expert_size)
