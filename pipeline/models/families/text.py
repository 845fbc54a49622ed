"""The text side of a family: how its transformers config becomes layer specs."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from pipeline.backends.specs import Activation, Attention, KvCacheSpec, MoeRouting, Rope
from pipeline.errors import NotBuiltIn
from pipeline.models.architecture import Architecture, LayerSpec, MlpSpec, MoeSpec, QkvSpec, WeightNames
from pipeline.models.layers.rope import read_rope, usable_context

ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
UNSUPPORTED_SETTINGS = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def full_attention(config: Any) -> Attention:
    heads = config.num_attention_heads
    head_size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return Attention(heads, KvCacheSpec(getattr(config, "num_key_value_heads", None) or heads, head_size))


class TextFamily:
    """Reads a config with the usual keys. A family overrides what differs, and raises `NotBuiltIn` for what we lack."""

    names = WeightNames()
    activation_key = "hidden_act"
    loads_quantised = False  # whether its quantised checkpoints are accepted
    has_fallback = True  # whether transformers' modules may run a config that is not built in

    def __init__(self, config: Any) -> None:
        self.config = config

    def architecture(self) -> Architecture:
        config = self.config
        if unsupported := [key for key in UNSUPPORTED_SETTINGS if getattr(config, key, None)]:
            raise NotBuiltIn(f"The model sets {unsupported[0]}, which is not supported.")
        return Architecture(
            vocabulary_size=config.vocab_size,
            hidden_size=config.hidden_size,
            context_length=usable_context(config, config.max_position_embeddings),
            layers=tuple(map(self.layer, range(config.num_hidden_layers))),
            names=self.names,
            norm_epsilon=config.rms_norm_eps,
        )

    def layer(self, index: int) -> LayerSpec:
        attention, bias = replace(full_attention(self.config), window=self.window(index)), self.attention_bias
        return LayerSpec(attention, self.rope, QkvSpec(bias), self.mlp(index), output_bias=bias)

    @property
    def attention_bias(self) -> bool:
        return bool(self.config.attention_bias)

    @cached_property
    def rope(self) -> Rope:
        return read_rope(self.config, full_attention(self.config).cache.head_size)

    def window(self, index: int) -> int | None:
        return None

    def mlp(self, index: int) -> MlpSpec | MoeSpec:
        return self.dense(self.config.intermediate_size)

    def dense(self, size: int, bias: bool = False) -> MlpSpec:
        return MlpSpec(size, self._activation("silu", "gelu_tanh"), bias)

    def moe(self, experts: int, size: int, routing: MoeRouting, routing_bias: bool = False) -> MoeSpec:
        self._activation("silu")
        return MoeSpec(experts, size, routing, routing_bias)

    def window_by_layer_type(self, index: int) -> int | None:
        return self.config.sliding_window if self.config.layer_types[index] == "sliding_attention" else None

    def _activation(self, *supported: Activation) -> Activation:
        if ACTIVATIONS.get(name := getattr(self.config, self.activation_key)) not in supported:
            raise NotBuiltIn(f"The model's activation is {name}, which is not supported.")
        return ACTIVATIONS[name]
