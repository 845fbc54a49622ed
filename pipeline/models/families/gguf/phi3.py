"""Phi-3 and Phi-4, whose projections stay fused."""

from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.tensors import Named, Tensors


class Phi3(GgufFamily):
    model_type = "phi3"
    rope = GgufFamily.partial_rope

    def attention_config(self) -> Config:
        config, count = super().attention_config(), self.metadata.count
        original = config["rope_parameters"].get("original_max_position_embeddings", count("context_length"))
        window = count("attention.sliding_window", 0) or None
        return config | {"sliding_window": window, "original_max_position_embeddings": original}

    def mixer(self, tensors: Tensors, index: int) -> Named:
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        qkv = self.linear(tensors, "attn_qkv", "self_attn.qkv_proj", queries + 2 * keys, self.hidden)
        return qkv | self.linear(tensors, "attn_output", "self_attn.o_proj", self.hidden, queries)

    def mlp(self, tensors: Tensors, index: int) -> Named:
        gate_up = self.linear(tensors, "ffn_up", "mlp.gate_up_proj", 2 * self.mlp_size, self.hidden)
        return gate_up | self.linear(tensors, "ffn_down", "mlp.down_proj", self.hidden, self.mlp_size)
