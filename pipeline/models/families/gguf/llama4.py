"""Llama 4. No key gives its chunks' size, its attention temperature, or whether it has QK norm."""

from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.tensors import Named, Tensors, within
from pipeline.models.families.llama4_text import Llama4Text

MAVERICK_EXPERTS = 128  # the one model without QK norm


class Llama4(GgufFamily):
    model_type = "llama4_text"
    names = Llama4Text.names

    def attention_config(self) -> Config:
        metadata = self.metadata
        metadata.expect("attention.sliding_window", 0)
        has_chunks = "attention.sliding_window" not in metadata
        has_rope = metadata.pattern("attention.rope_pattern", self.layers, 4 if has_chunks else self.layers + 1)
        return super().attention_config() | {
            "no_rope_layers": list(map(int, has_rope)),
            "layer_types": ["chunked_attention" if has_chunks and rope else "full_attention" for rope in has_rope],
            "attention_chunk_size": 8192,
            "attn_temperature_tuning": has_chunks,
            "floor_scale": 8192,
            "attn_scale": 0.1,
            "use_qk_norm": metadata.count("expert_count", 0) != MAVERICK_EXPERTS,
        }

    def mlp_config(self) -> Config:
        metadata = self.metadata
        return {
            "intermediate_size_mlp": self.mlp_size,
            "intermediate_size": self.expert_size,
            "num_local_experts": metadata.count("expert_count", 0),
            "num_experts_per_tok": self.active_experts if self._moe_layers else metadata.count("expert_used_count", 0),
            "moe_layers": list(self._moe_layers),
        }

    def mlp(self, tensors: Tensors, index: int) -> Named:
        if index not in self._moe_layers:
            return super().mlp(tensors, index)
        shared = within(f"{self.names.moe}.{self.names.shared_expert}", self.dense(tensors, self.expert_size, "_shexp"))
        return self.moe(tensors, self.expert_size) | shared

    @property
    def _moe_layers(self) -> range:
        step = self.metadata.count("interleave_moe_layer_step", 0)
        return range(step - 1, self.layers, step) if step else range(0)
