"""The text side of a family: how its transformers config becomes layer specs."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.backends.specs import Activation, Attention, KvCacheSpec, MoeRouting, Rope
from pipeline.errors import NotBuiltIn
from pipeline.models.architecture import Architecture, LayerSpec
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.mlp import MlpSpec
from pipeline.models.layers.moe import MoeSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import FeedForwardSpec, MixerSpec
from pipeline.models.layers.qkv import QkvSpec
from pipeline.models.layers.rope import long_rope_after, read_rope, usable_context

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


def full_attention(config: Any) -> Attention:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Attention(heads, KvCacheSpec(getattr(config, "num_key_value_heads", None) or heads, head_size))


class TextFamily:
    """Reads a config with the usual keys. A family overrides what differs, and raises `NotBuiltIn` for what we lack."""

    names = WeightNames()
    activation_key: str | None = "hidden_act"  # None if it is always SiLU
    norm_epsilon_key = "rms_norm_eps"
    unsupported_settings: tuple[str, ...] = (
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "use_bidirectional_attention",
    )
    partial_rope = False  # whether the model reads `partial_rotary_factor`
    sandwich_norms = False
    has_fallback = True  # whether transformers' modules may run a config that is not built in

    def __init__(self, config: Any) -> None:
        self.config = config

    def architecture(self) -> Architecture:
        config = self.config
        if unsupported := [key for key in self.unsupported_settings if getattr(config, key, None)]:
            raise NotBuiltIn(f"The model sets {unsupported[0]}, which is not supported.")
        if getattr(config, "is_causal", None) is False:
            raise NotBuiltIn("The model's attention is bidirectional, which is not supported.")
        stated, long_after = config.max_position_embeddings, long_rope_after(config)
        return Architecture(
            vocabulary_size=config.vocab_size,
            hidden_size=config.hidden_size,
            context_length=stated if long_after else usable_context(config, stated),
            long_rope_after=long_after,
            layers=tuple(map(self.layer, range(config.num_hidden_layers))),
            names=self.names,
            norm_epsilon=getattr(config, self.norm_epsilon_key),
        )

    def layer(self, index: int) -> LayerSpec:
        return LayerSpec(self.mixer(index), self.mlp(index), self.sandwich_norms)

    def mixer(self, index: int) -> MixerSpec:
        return self.attention(index)

    def attention(self, index: int) -> AttentionSpec:
        attention, bias = replace(full_attention(self.config), window=self.window(index)), self.attention_bias
        return AttentionSpec(attention, self.rope, QkvSpec(bias), output_bias=bias)

    @property
    def attention_bias(self) -> bool:
        return bool(self.config.attention_bias)

    @cached_property
    def rope(self) -> Rope:
        return read_rope(self.config, full_attention(self.config).cache.head_size, partial=self.partial_rope)

    def window(self, index: int) -> int | None:
        return None

    def mlp(self, index: int) -> FeedForwardSpec:
        return self.dense(self.config.intermediate_size)

    def dense(self, size: int, bias: bool = False) -> MlpSpec:
        return MlpSpec(size, self.activation, bias)

    def moe(self, experts: int, size: int, routing: MoeRouting, routing_bias: str | None = None) -> MoeSpec:
        return MoeSpec(experts, size, routing, routing_bias, self.activation)

    def window_by_layer_type(self, index: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[index] == "sliding_attention" else None

    @property
    def activation(self) -> Activation:
        name = getattr(self.config, self.activation_key) if self.activation_key else "silu"
        if name not in ACTIVATIONS:
            raise NotBuiltIn(f"The model's activation is {name}, which is not supported.")
        return ACTIVATIONS[name]
