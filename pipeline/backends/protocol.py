import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pipeline.core.step import KvRows, PendingOutputs, Step

# Each backend has its own types for these. A model hands them back, and may add activations and slice their rows.
Activations = Any
Batch = Any
Chosen = Any
Experts = Any
HeadMatrices = Any
LayerCache = Any
Matrix = Any
Norm = Any
Table = Any

Activation = Literal["silu", "gelu_tanh"]
# gelu_tanh(x) is x * sigmoid(x * (a + b * x * x)).
GELU_TANH = 2 * (2 / math.pi) ** 0.5, 2 * (2 / math.pi) ** 0.5 * 0.044715


@dataclass(frozen=True)
class Attention:
    """What a layer keeps for each token, and how far back it looks."""

    heads: int
    key_heads: int
    head_size: int
    window: int | None = None
    chunk: int | None = None  # a token sees only its own stretch of this many positions
    latent: int = 0  # if set, a token keeps one row: every head's key, whose first `latent` are its value too
    scale: float | None = None

    @property
    def softmax_scale(self) -> float:
        return self.scale or float(self.head_size**-0.5)

    @property
    def row_shape(self) -> tuple[int, int]:
        return 1 if self.latent else 2 * self.key_heads, self.head_size

    def first_keys(self, positions: NDArray[Any]) -> NDArray[Any]:
        """The first position that each of these sees."""
        if self.window:
            return np.asarray(np.maximum(positions - self.window + 1, 0))
        return positions // self.chunk * self.chunk if self.chunk else np.zeros_like(positions)


@dataclass(frozen=True)
class Rope:
    frequencies: tuple[float, ...]
    scale: float = 1.0
    axes: tuple[int, ...] = ()  # for each frequency, the axis of the position that it turns by


@dataclass(frozen=True)
class MoeRouting:
    """A token goes to the experts with the best scores, weighted by those: the softmax or the sigmoid of its logits."""

    per_token: int
    normalised: bool  # over the chosen experts
    sigmoid: bool = False
    bias: tuple[float, ...] = ()  # counts in the choice, and not in the weights
    # Only the experts of the best groups may be chosen. A group's score is the sum of its leaders'.
    groups: int = 1
    kept_groups: int = 1
    group_leaders: int = 1
    scale: float = 1.0
    shared: int = 0  # further experts that every token goes to, with a weight of one
    weighs_inputs: bool = False  # and not outputs


@dataclass(frozen=True)
class Quantised:
    """A matrix as MLX saves it."""

    tensors: tuple[Tensor, ...]  # codes, scales and, in the affine mode, offsets
    bits: int
    group_size: int
    mode: str


Weight = Any  # a tensor, or `Quantised` for a backend that reads those


class Backend(Protocol):
    name: str
    device: str
    dtype: str
    cache_dtype: str
    arithmetic: str  # equal for backends whose keys and values may stand in for each other's
    has_own_memory: bool  # apart from the host's
    memory_bound_rows: int  # up to about this many, a decoding step takes as long as reading the weights
    reads_quantised: bool
    overlap_scheduling: bool  # whether it takes a step while the one before is running

    def active(self) -> AbstractContextManager[None]:
        """Weights are loaded and steps are run inside this. It raises `MemoryError` for a full device."""

    def close(self) -> None: ...

    def table(self, weight: Weight, tied_to: Matrix | None = None) -> Table:
        """`tied_to` is a matrix of the same weight, whose memory the table may share."""

    def matrix(
        self, parts: Sequence[Weight], biases: Sequence[Tensor] = (), gated: bool = False, exact: bool = False
    ) -> Matrix:
        """Stack `parts` by rows. A gated matrix has two, and its product is silu(first) * second.

        An `exact` one is not rounded to `model.precision`.
        """

    def router(self, weight: Tensor) -> Matrix:
        """One whose product is in float32, since a small error there sends a token to another expert."""

    def experts(self, weights: Iterable[tuple[Tensor, Tensor, Tensor]]) -> Experts:
        """From each one's gate, up and down."""

    def head_matrices(self, weights: Tensor) -> HeadMatrices:
        """From [heads, outputs, inputs]. They are not rounded."""

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        """An RMS norm; or with a bias, a layer norm."""

    def place(self, modules: nn.Module) -> tuple[torch.device, torch.dtype]:
        """Ready transformers' modules to run here, and say where and as what they take their inputs."""

    def speed_up(self, encoder: nn.Module) -> None:
        """Put in its own kernels, if it has any for torch's modules."""

    def rows(self, tensor: Tensor) -> Activations: ...

    def tensor(self, x: Activations) -> Tensor:
        """For transformers' modules. It may lie on another device than they do."""

    def slot_bytes(self, attention: Attention) -> int: ...

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        """The bytes that the cache may take, with the weights already loaded. `profile_run` runs the largest steps."""

    def layer_cache(self, attention: Attention, slots: int) -> LayerCache: ...

    def read_kv(self, caches: Sequence[LayerCache], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        """Copy slots out, as they are after the steps so far. The function waits for them, in any thread."""

    def stage_kv(self, rows: KvRows) -> Any:
        """In any thread: bring rows to the device, for `load_kv`."""

    def load_kv(self, cache: LayerCache, batch: Batch, staged: Any) -> None:
        """Into the step's `loaded` slots."""

    def batch(self, step: Step, rotary: Rope) -> Batch: ...

    def turned(self, batch: Batch, step: Step, rotary: Rope) -> Batch:
        """For the `write_cache` of a layer with frequencies of its own."""

    def embed(self, table: Table, batch: Batch) -> Activations: ...

    def linear(
        self, x: Activations, matrix: Matrix, norm: Norm | None = None, add_to: Activations | None = None
    ) -> Activations:
        """Normalise `x`, multiply, and add to `add_to`, which may be overwritten."""

    def normalise(self, x: Activations, norm: Norm) -> Activations: ...

    def gate(self, x: Activations, activation: Activation) -> Activations:
        """The activation of its first half, times its second."""

    def multiply_heads(self, x: Activations, matrices: HeadMatrices) -> Activations:
        """Each head's columns by its own matrix."""

    def scale_rows(self, x: Activations, factors: NDArray[np.float32]) -> Activations: ...

    def mix(self, x: Activations, logits: Activations, routing: MoeRouting, experts: Experts) -> Activations:
        """For each row, the weighted sum of the experts that `logits` send it to."""

    def indexes(self, rows: Sequence[int]) -> Any:
        """For picking or setting these rows of activations."""

    def gelu(self, x: Activations) -> Activations: ...

    def write_cache(
        self, cache: LayerCache, qkv: Activations, batch: Batch, query_norm: Norm | None, key_norm: Norm | None
    ) -> Activations:
        """Normalise and rotate queries and keys, store keys and values, make the step's copies. Returns queries."""

    def write_latent(
        self,
        cache: LayerCache,
        latent: Activations,
        key: Activations,
        absorbed: Activations,
        turning: Activations,
        batch: Batch,
    ) -> Activations:
        """As `write_cache`. A row is `latent` and then `key`, turned; a head's query is `absorbed` and `turning`."""

    def attend(self, cache: LayerCache, queries: Activations, batch: Batch, attention: Attention) -> Activations: ...

    def keep_outputs(self, batch: Batch, *activations: Activations) -> tuple[Batch, list[Activations]]:
        """Narrow to one row for each of the step's outputs, and then each of its states."""

    def choose(self, x: Activations, head: Matrix | None, norm: Norm | None, step: Step) -> Chosen:
        """Without a head, `x` is the logits."""

    def submit(self, batch: Batch, chosen: Chosen | None, states: Activations | None = None) -> PendingOutputs:
        """End the step, without waiting for it. `chosen` and `states` are None if it asks for none."""

    def kernel_seconds(self) -> dict[str, float]: ...
