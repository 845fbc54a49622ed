"""Llama, as which the converter also writes Mistral and Mixtral; Ministral 3; and SmolLM3."""

from pipeline.models.families.gguf.family import Config, GgufFamily
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.tensors import Named, Tensors
from pipeline.models.families.mistral import Mixtral


class LlamaLayout(GgufFamily):
    """A dense model with interleaved RoPE, whose MLPs may have biases."""

    mlp_bias_signs = ("ffn_down.bias",)
    has_interleaved_rope = True

    def mlp_config(self) -> Config:
        return super().mlp_config() | {"mlp_bias": self.mlp_bias}


class Llama(LlamaLayout):
    model_type = "llama"

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.has_experts = metadata.count("expert_count", 0) > 0
        if self.has_experts:
            self.model_type, self.names = "mixtral", Mixtral.names
            self.attention_bias = self.output_bias = False

    def mlp_config(self) -> Config:
        if not self.has_experts:
            return super().mlp_config()
        return {
            "intermediate_size": self.mlp_size,
            "num_local_experts": self.experts,
            "num_experts_per_tok": self.active_experts,
        }

    def mlp(self, tensors: Tensors, index: int) -> Named:
        return self.moe(tensors, self.mlp_size) if self.has_experts else super().mlp(tensors, index)


class Mistral3(GgufFamily):
    model_type = "ministral3"
    attention_bias_signs = ()
    has_interleaved_rope = True

    def __init__(self, metadata: Metadata, tensors: Tensors) -> None:
        super().__init__(metadata, tensors)
        self.temperature = metadata.number("attention.temperature_scale", 0)
        if not self.temperature:
            self.model_type = "mistral"

    def attention_config(self) -> Config:
        return super().attention_config() | {"sliding_window": None}

    def rope(self) -> Config:
        rope, metadata = super().rope(), self.metadata
        if multiplier := metadata.number("rope.scaling.yarn_log_multiplier", 0):
            rope |= {"mscale": 1.0, "mscale_all_dim": multiplier}
        if self.temperature:
            period = metadata.count("rope.scaling.original_context_length", metadata.count("context_length"))
            rope |= {"llama_4_scaling_beta": self.temperature, "original_max_position_embeddings": period}
        return rope


class SmolLM3(LlamaLayout):
    model_type = "smollm3"

    def attention_config(self) -> Config:
        has_rope = self.metadata.pattern("attention.rope_pattern", self.layers, 4)
        return super().attention_config() | {"no_rope_layers": list(map(int, has_rope))}
