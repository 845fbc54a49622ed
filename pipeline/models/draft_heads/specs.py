"""Describes the draft heads. A family's file makes these specs."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pipeline.models.architecture import Architecture, LayerSpec


@dataclass(frozen=True)
class MtpSpec:
    """A head for multi-token prediction (MTP), in the model's own checkpoint. Its modules are named within `module`."""

    layer: "LayerSpec"
    module: str
    layer_module: str
    projection: str  # of the normalised embedding and state, side by side
    embedding_norm: str
    state_norm: str
    final_norm: str
    second_layer: str  # the full name of the module of a second MTP layer, which is never run
    has_own_embeddings: bool = False


@dataclass(frozen=True)
class EagleSpec:
    """An EAGLE-3 head."""

    architecture: "Architecture"  # of its one layer. Its vocabulary is the model's
    draft_vocabulary_size: int
    state_size: int  # the model's hidden size
    taps: tuple[int, ...] | None  # None for the usual three
    norm_before_residual: bool  # the residual stream starts from the normalised state
    norm_before_fc: bool  # the tapped states have one norm, together
    fc_norm: bool  # each has a norm of its own
    norm_output: bool  # its result is normalised before it is fed back
