"""Describes a model by its features. A family's file makes these specs, and the shared decoder is built from them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from pipeline.backends.specs import Activation, Attention, MoeRouting, Rope
from pipeline.models.loading.quantisation import Quantisation


@dataclass(frozen=True)
class QkvSpec:
    """The usual projections to queries, keys and values."""

    bias: bool = False
    qk_norm: Literal["weighted", "unweighted"] | None = None  # an RMS norm of each head's query and key
    interleaved_rope: bool = False  # RoPE rotates adjacent pairs of dimensions, not the two halves


@dataclass(frozen=True)
class MlaSpec:
    """The projections of multi-head latent attention."""

    query_rank: int | None  # None if the queries are not compressed
    nope_size: int  # of the part of a head's query that RoPE leaves alone
    value_size: int
    bias: bool
    interleaved_rope: bool


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: Activation
    bias: bool = False


@dataclass(frozen=True)
class MoeSpec:
    """A mixture of experts, each a gated MLP with SiLU."""

    experts: int  # not counting the shared ones
    size: int
    routing: MoeRouting
    routing_bias: bool = False  # the checkpoint has the values of `MoeRouting.bias`


class AttentionTemperature(NamedTuple):
    """Multiplies a query by 1 + scale * log(1 + (position + 1) // period)."""

    scale: float
    period: int


@dataclass(frozen=True)
class LayerSpec:
    attention: Attention
    rope: Rope
    projections: QkvSpec | MlaSpec
    mlp: MlpSpec | MoeSpec
    output_bias: bool = False  # of the attention's output projection
    temperature: AttentionTemperature | None = None
    sandwich_norms: bool = False  # the outputs of attention and of the MLP are normalised too


@dataclass(frozen=True)
class WeightNames:
    """The names of a layer's modules in a checkpoint, where families differ."""

    mlp_norm: str = "post_attention_layernorm"
    mlp: str = "mlp"
    moe: str = "mlp"
    router: str = "gate"
    expert: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    shared_expert: str = "shared_experts"
    stacks_experts: bool = False  # the routed experts are two transposed tensors, and not a module each


@dataclass(frozen=True)
class Architecture:
    vocabulary_size: int
    hidden_size: int
    context_length: int
    tied_head: bool = False
    quantisation: Quantisation | None = None

    # For the shared decoder.
    layers: tuple[LayerSpec, ...] = ()
    names: WeightNames = WeightNames()
    norm_epsilon: float = 1e-5
    norm_offset: int = 0  # added to each norm's stored weight
    embedding_scale: float | None = None

    # For a model that runs on other code, and so has no `layers`.
    own_attention: Attention | None = None  # on the fallback, only a guess from the config
    is_fallback: bool = False  # transformers' own modules run it
    encoder_positions: int = 0  # positions before a request's tokens, whose slots hold the KV of cross-attention

    @property
    def attentions(self) -> list[Attention]:
        return [self.own_attention] if self.own_attention else [layer.attention for layer in self.layers]

    @property
    def takes_adapters(self) -> bool:
        """Whether a LoRA adapter's matrices line up with ours, which MLA and interleaved RoPE rearrange."""
        projections = [layer.projections for layer in self.layers]
        return bool(projections) and all(
            isinstance(spec, QkvSpec) and not spec.interleaved_rope for spec in projections
        )
