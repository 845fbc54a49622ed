"""Plain data that tells a backend what a layer computes: its cache, attention, RoPE, MoE routing and weights."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, nn

from pipeline.backends.quantised.blocks import Weight


@dataclass(frozen=True)
class ClampedSwiglu:
    """The gate x * sigmoid(alpha * x) * (value + 1), with x at most `limit`, and the value within it on both sides."""

    alpha: float
    limit: float


Activation = Literal["silu", "gelu_tanh", "sigmoid"] | ClampedSwiglu
EncoderActivation = Literal["gelu", "gelu_tanh", "relu", "silu"]
GateActivation = Activation | EncoderActivation
# What `model.precision=int8` makes of a plain matrix on a backend that rounds inputs too. "int16" is for inputs with
# outliers.
Int8Form = Literal["int8", "int16"]
# The a and b of gelu_tanh(x) = x * sigmoid(x * (a + b * x * x)).
GELU_TANH = 2 * (2 / math.pi) ** 0.5, 2 * (2 / math.pi) ** 0.5 * 0.044715


@dataclass(frozen=True)
class KvCacheSpec:
    """A paged KV cache. A slot holds a key and a value for each KV head."""

    kv_heads: int
    head_size: int

    @property
    def slot_shape(self) -> tuple[int, int]:
        return 2 * self.kv_heads, self.head_size


@dataclass(frozen=True)
class LatentCacheSpec:
    """A paged MLA cache. A slot holds one row, which is every head's key. Its first `rank` numbers are the value."""

    rank: int
    head_size: int  # the rank, plus the size of the RoPE key that follows it
    kv_heads = 1

    @property
    def slot_shape(self) -> tuple[int, int]:
        return 1, self.head_size


@dataclass(frozen=True)
class HiddenCacheSpec:
    """A paged cache of hidden states, for a draft head. A slot holds one row, and nothing attends over it."""

    head_size: int
    kv_heads = 1

    @property
    def slot_shape(self) -> tuple[int, int]:
        return 1, self.head_size


CacheSpec = KvCacheSpec | LatentCacheSpec | HiddenCacheSpec


@dataclass(frozen=True)
class Attention:
    """A layer's attention: its query heads, the cache that they read, and how far back a token looks."""

    heads: int
    cache: CacheSpec
    window: int | None = None  # sliding-window attention
    chunk: int | None = None  # chunked attention: a token sees only its own block of this many positions
    scale: float | None = None  # of the scores, if it is not one over the root of the head size
    soft_cap: float | None = None  # a scaled score becomes soft_cap * tanh(score / soft_cap)
    causal: bool = False  # even within a span of `Step.bidirectional`, a token sees none after it

    @property
    def reach(self) -> int | None:
        """The most positions that a token attends to, if that is bounded."""
        return self.window or self.chunk

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.cache.head_size**-0.5)

    def first_keys(self, positions: NDArray[Any]) -> NDArray[Any]:
        """The first position that a query at each of these positions attends to."""
        if self.window:
            return np.asarray(np.maximum(positions - self.window + 1, 0))
        return positions // self.chunk * self.chunk if self.chunk else np.zeros_like(positions)


@dataclass(frozen=True)
class Rope:
    """Rotary position embedding. It covers a head's first dimensions, two for each frequency, and leaves the rest.

    Of those that it covers, the first half rotates against the second.
    """

    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()  # multimodal RoPE: the axis of the position that each frequency uses
    long_frequencies: tuple[float, ...] = ()  # long RoPE: the frequencies of the tokens in `Step.long_context`


@dataclass(frozen=True)
class TextAttention:
    """The bidirectional attention of a text encoder's layer. It has no cache."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    radius: int | None = None  # local attention: a token sees this many on each side
    rope: Rope | None = None


@dataclass(frozen=True)
class MoeRouting:
    """How an MoE layer picks a token's experts and weighs them, by the softmax or sigmoid of the router's logits.

    A softmax over only the picked experts' logits is the same as `normalised`.
    """

    per_token: int
    normalised: bool  # the picked experts' weights sum to one
    sigmoid: bool = False
    bias: tuple[float, ...] = ()  # added to the scores to pick the experts, but not to weigh them
    # Group-limited routing: experts come only from the best groups, and a group scores the sum of its best experts.
    groups: int = 1
    kept_groups: int = 1
    group_leaders: int = 1
    scale: float = 1.0
    shared: int = 0  # further experts that every token goes to, with a weight of one
    weighs_inputs: bool = False  # a weight scales the expert's input, not its output
    epsilon: float = 1e-20  # added to the sum that `normalised` divides by
    logit_bias: tuple[float, ...] = ()  # added to the router's logits
    expert_scales: tuple[float, ...] = ()  # for each routed expert, a factor of its final weight


class ExpertBiases(NamedTuple):
    """The biases of an MoE layer's projections, with a row for each expert."""

    gate: Tensor
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class LogitTransform:
    """What follows the language-model head: a scale, and then soft_cap * tanh(logit / soft_cap)."""

    scale: float = 1.0
    soft_cap: float | None = None

    @property
    def keeps_argmax(self) -> bool:
        """Whether it is free of rounding, which can turn the two largest logits into a tie."""
        return not self.soft_cap and math.frexp(self.scale)[0] == 0.5  # a power of two


Expert = tuple[Weight, Weight, Weight]  # its gate, up and down matrices


class PreNormLayer(NamedTuple):
    """The parts of a media encoder's layer that adds attention to its input, and then an MLP, each after a norm."""

    attention_norm: nn.LayerNorm
    qkv: tuple[nn.Linear, nn.Linear, nn.Linear]
    output: nn.Linear
    mlp_norm: nn.LayerNorm
    up: nn.Linear
    activation: nn.Module
    down: nn.Linear
    heads: int
    scales_queries: bool = False  # and not the scores, which can round differently


EncoderLayers = Mapping[nn.Module, PreNormLayer]
