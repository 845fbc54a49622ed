from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor

from pipeline.step import Choice, Step

# Each backend has its own types for these. A model only hands them back.
Activations = Any
Batch = Any
LayerCache = Any
Matrix = Any
Norm = Any
Table = Any


@dataclass(frozen=True)
class Attention:
    """What a layer keeps for each token, and how far back it looks."""

    heads: int
    key_heads: int
    head_size: int
    window: int | None = None


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    scale: float = 1.0


class Backend(Protocol):
    name: str
    device: str

    def table(self, weight: Tensor) -> Table: ...

    def matrix(self, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), gated: bool = False) -> Matrix:
        """Stack `parts` by rows. A gated matrix has two, and its product is silu(first) * second."""

    def norm(self, weight: Tensor, epsilon: float) -> Norm: ...

    def slot_bytes(self, attention: Attention) -> int: ...

    def cache_budget(self) -> int:
        """The bytes that the cache may take, with the weights already loaded."""

    def layer_cache(self, attention: Attention, slots: int) -> LayerCache: ...

    def batch(self, step: Step, rotary: Rotary) -> Batch: ...

    def embed(self, table: Table, batch: Batch) -> Activations: ...

    def linear(
        self, x: Activations, matrix: Matrix, norm: Norm | None = None, add_to: Activations | None = None
    ) -> Activations:
        """RMS-normalise `x`, multiply, and add to `add_to`, which may be overwritten."""

    def write_cache(
        self, cache: LayerCache, qkv: Activations, batch: Batch, query_norm: Norm | None, key_norm: Norm | None
    ) -> Activations:
        """Normalise and rotate queries and keys, store keys and values, make the step's copies. Returns queries."""

    def attend(self, cache: LayerCache, queries: Activations, batch: Batch, attention: Attention) -> Activations: ...

    def keep_outputs(self, batch: Batch, *activations: Activations) -> tuple[Batch, list[Activations]]:
        """Narrow to one row for each of the step's outputs."""

    def choose(self, x: Activations, head: Matrix, norm: Norm, step: Step) -> list[Choice]: ...

    def kernel_seconds(self) -> dict[str, float]: ...
