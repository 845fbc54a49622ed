"""Qwen2, Qwen3 and Qwen3-MoE."""

from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.tensors import Named, Tensors


class Qwen2(GgufFamily):
    model_type = "qwen2"
    output_bias = False

    def attention_config(self) -> Config:
        self.attention_bias = True
        return super().attention_config()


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
