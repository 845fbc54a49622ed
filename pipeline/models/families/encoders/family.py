"""What the encoder families share: how a transformers config becomes an `EncoderSpec`."""

from abc import ABC, abstractmethod
from typing import Any

from pipeline.backends.specs import EncoderActivation, TextAttention
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.layers.rope import usable_context
from pipeline.models.text_encoder.spec import EncoderMlpSpec, EncoderSpec, SelfAttentionSpec

ACTIVATIONS: dict[str, EncoderActivation] = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class EncoderFamily(ABC):
    """Reads a config with the usual keys. A family overrides what differs, and raises `Refusal` for what we lack."""

    activation_key = "hidden_act"

    def __init__(self, config: Any) -> None:
        self.config = config

    def architecture(self) -> Architecture:
        config = self.config
        if config.num_hidden_layers < 1:
            raise Refusal("The encoder has no layers, which is not supported.")
        return Architecture(
            vocabulary_size=config.vocab_size,
            hidden_size=config.hidden_size,
            context_length=self.context_length,
            norm_epsilon=self.norm_epsilon,
            text_encoder=self.encoder(),
        )

    @abstractmethod
    def encoder(self) -> EncoderSpec: ...

    @abstractmethod
    def attention(self, index: int) -> SelfAttentionSpec: ...

    @abstractmethod
    def mlp(self) -> EncoderMlpSpec: ...

    @property
    def layers(self) -> tuple[tuple[SelfAttentionSpec, EncoderMlpSpec], ...]:
        return tuple((self.attention(index), self.mlp()) for index in range(self.config.num_hidden_layers))

    @property
    def context_length(self) -> int:
        return int(self.config.max_position_embeddings)

    @property
    def norm_epsilon(self) -> float:
        return float(self.config.layer_norm_eps)

    @property
    def full_attention(self) -> TextAttention:
        heads = self.config.num_attention_heads
        size = self.config.hidden_size // heads
        return TextAttention(heads, heads, size, size**-0.5)

    @property
    def activation(self) -> EncoderActivation:
        if (name := getattr(self.config, self.activation_key)) not in ACTIVATIONS:
            raise Refusal(f"The encoder's activation is {name}, which is not supported.")
        return ACTIVATIONS[name]


class RopeEncoderFamily(EncoderFamily):
    """An encoder with RoPE. It has no position table, so RoPE decides how long a text may be."""

    @property
    def context_length(self) -> int:
        return usable_context(self.config, super().context_length)
