"""gpt-oss. No key gives the constants of its clamped SwiGLU, which are transformers' defaults."""

import torch

from pipeline.models.families import gpt_oss
from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.tensors import Named, Tensors, computed


class GptOss(GgufFamily):
    model_type = "gpt_oss"
    names = gpt_oss.GptOss.names
    mlp_norm = "post_attention_norm"

    def attention_config(self) -> Config:
        return super().attention_config() | self.window_config(2)

    def mlp_config(self) -> Config:
        return {
            "intermediate_size": self.expert_size,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.active_experts,
        }

    def rope(self) -> Config:
        rope = super().rope()  # the published files are older than the key that says whether YaRN truncates
        return {"truncate": False} | rope if rope["rope_type"] == "yarn" else rope

    def mixer(self, tensors: Tensors, index: int) -> Named:
        return super().mixer(tensors, index) | {"self_attn.sinks": tensors.take("attn_sinks.weight", self.heads)}

    def mlp(self, tensors: Tensors, index: int) -> Named:
        experts, size = self.experts, self.expert_size
        biases = (tensors.take(f"ffn_{name}_exps.bias", experts, size) for name in ("gate", "up"))
        interleaved = computed(lambda *both: torch.stack(both, 2).flatten(1), (experts, 2 * size), *biases)
        return self.moe(tensors, size) | {
            "mlp.router.bias": tensors.take("ffn_gate_inp.bias", experts),
            "mlp.experts.gate_up_proj_bias": interleaved,
            "mlp.experts.down_proj_bias": tensors.take("ffn_down_exps.bias", experts, self.hidden),
        }
