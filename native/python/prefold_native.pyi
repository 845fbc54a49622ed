"""Prefold's CPU kernels, over NumPy arrays. Nothing is converted or copied: a mismatch is an error."""

from collections.abc import Sequence
from typing import Any, TypeAlias, final, overload

import numpy as np
from numpy.typing import NDArray

_Floats: TypeAlias = NDArray[np.float32]
_Ints: TypeAlias = NDArray[np.int32]
# temperature, top_k, top_p, min_p, repetition_penalty, a uniform number in [0, 1), the tokens to penalise
_Draw: TypeAlias = tuple[float, int, float, float, float, float, Sequence[int] | _Ints]
_ScanInputs: TypeAlias = tuple[_Floats, _Floats, _Floats, _Floats, _Floats]  # queries, keys, values, steps and gate
_ScanWeights: TypeAlias = tuple[int, _Floats, _Floats, _Floats, float, tuple[float, float]]  # as `recurrence.Scan`
_ScaleTypes: TypeAlias = tuple[Sequence[str], int]  # torch's names for the types of values and any factors; the span
# columns, levels, block size, the types of the scales and of any offsets, and any input order
_BlockLayout: TypeAlias = tuple[int, _Floats, int, Sequence[_ScaleTypes], _Ints | None]
# the arguments of `Device.attend`, from the positions to the soft cap
_AttentionPlan: TypeAlias = tuple[_Ints, _Ints, _Ints, int, _Ints | None, float, bool, float]

def instruction_sets() -> list[str]:
    """The builds that this processor can run, fastest first."""

class Extension:
    @property
    def ordinary(self) -> str:
        """The build that it extends."""

    def passes_check(self) -> bool:
        """Whether small products and a small attention give the bits of the ordinary build."""

def extensions() -> dict[str, Extension]:
    """Those of the builds that extend another."""

def zeros(rows: int, width: int) -> _Floats:
    """An array that starts on a page, and takes no memory until it is touched."""

@final
class Matrix:
    @property
    def outputs(self) -> int: ...
    @property
    def nbytes(self) -> int: ...

@final
class Screen:
    @property
    def nbytes(self) -> int: ...

@final
class Norm:
    def __init__(self, weight: _Floats, epsilon: float) -> None: ...
    @property
    def weight(self) -> _Floats: ...
    @property
    def epsilon(self) -> float: ...

@final
class LayerCache:
    @overload
    def __init__(self, slots: int, heads: int, head_size: int, dtype: str) -> None: ...
    @overload
    def __init__(self, rows: NDArray[Any], latent: int) -> None:
        """An MLA cache, for `attend` only. Every head's key is a whole row, and its value the first `latent` of it."""

    @staticmethod
    def slot_bytes(heads: int, head_size: int, dtype: str) -> int: ...

@final
class DenseLayer:
    """Attention and a gated MLP, each after an RMS norm and added to the residual stream. It shares their memory."""

    def __init__(
        self,
        cache: LayerCache,
        attention_norm: Norm,
        qkv: Matrix,
        query_norm: Norm | None,
        key_norm: Norm | None,
        value_norm: Norm | None,
        output: Matrix,
        mlp_norm: Norm,
        gate_up: Matrix,
        down: Matrix,
    ) -> None: ...

@final
class Device:
    def __init__(
        self,
        threads: int,
        instruction_set: str | None = None,
        processors: Sequence[Sequence[int]] = (),
        nodes: Sequence[int] = (),
    ) -> None:
        """The last two are those of a `pipeline.core.topology.Placement`."""

    @property
    def instruction_set(self) -> str: ...
    def seconds(self) -> dict[str, float]:
        """Time spent so far in each kernel."""

    def threaded_seconds(self) -> float:
        """Time spent so far in work that was divided among the threads."""

    def pack(
        self,
        parts: Sequence[_Floats | NDArray[np.uint16]],
        dtype: str,
        format: str,
        bias: _Floats | None = None,
        gated: bool = False,
    ) -> Matrix:
        """Stacks `parts`, each [outputs, inputs]. Both float16 and bfloat16 come as their bits, in uint16."""

    def pack_blocks(
        self,
        parts: Sequence[Sequence[NDArray[np.uint8]]],
        layout: _BlockLayout,
        round_inputs: bool,
        bias: _Floats | None = None,
        gated: bool = False,
    ) -> Matrix:
        """Stacks `QuantisedBlocks` of one layout, each as the bytes of its `tensors`, and keeps every weight as it is.

        The levels are consecutive integers, 16 multiples of a power of two that fit in bytes, or E4M3.
        `round_inputs` asks for products in int8. E4M3 does not fit those, so its inputs stay floats.
        """

    def stack(self, matrices: Sequence[Matrix], gated: bool = False) -> Matrix:
        """One matrix from several of different formats. It shares their memory."""

    def dequantise(self, matrix: Matrix, outputs: _Ints) -> _Floats:
        """These rows of a matrix from `pack_blocks`."""

    def widen(self, table: _Floats | NDArray[np.uint16], dtype: str, rows: _Ints) -> _Floats:
        """These rows of a table, which comes as a part does to `pack`."""

    def linear(self, x: _Floats, matrix: Matrix, norm: Norm | None = None, add_to: _Floats | None = None) -> _Floats:
        """norm(x) @ matrix.T, added in place to `add_to` if that is given."""

    def linear_argmax(self, x: _Floats, matrix: Matrix, norm: Norm | None = None) -> _Ints:
        """The first largest column of each row of the product, or -1 unless the row is all finite."""

    def screen(self, matrix: Matrix, most_bytes: int) -> Screen | None:
        """A coarse copy of the matrix in bytes, if that is of plain floats with no gate, and the copy fits."""

    def screened_argmax(self, x: _Floats, screen: Screen, norm: Norm | None = None) -> tuple[_Ints, int]:
        """What `linear_argmax` gives, and for how many rows the screen spared the whole product."""

    def run_layers(
        self,
        x: _Floats,
        layers: Sequence[DenseLayer],
        angles: _Floats,
        slots: _Ints,
        copy_from: _Ints,
        copy_to: _Ints,
        plan: _AttentionPlan,
    ) -> None:
        """Takes `x` through layers of one shape, in place, with the kernels of `linear`, `write_cache` and `attend`."""

    def angles(self, positions: _Ints, frequencies: _Floats, scale: float) -> _Floats:
        """The RoPE table: for each position its cosines, then its sines."""

    def gather(self, x: _Floats, rows: _Ints) -> _Floats:
        """`x[rows]`, on all the threads."""

    def scatter_add(self, x: _Floats, weights: _Floats, rows: _Ints, add_to: _Floats) -> None:
        """`add_to[rows] += x * weights[:, None]`, on all the threads. The rows must ascend."""

    def gelu(self, x: _Floats) -> None:
        """Exact GELU, in place."""

    def interleave(self, cache: LayerCache) -> None:
        """Spreads a new cache over the device's NUMA nodes, as its matrices are."""

    def touch(self, caches: Sequence[LayerCache], end_slot: int) -> None:
        """Makes the memory of the slots before `end_slot` resident, in parallel. Changes no content."""

    def take_rows(self, caches: Sequence[LayerCache], slots: _Ints, rows: Sequence[NDArray[np.uint8]]) -> None:
        """Fills an array of [slots, slot bytes] from each cache: a token's key heads, and then its value heads."""

    def put_rows(self, caches: Sequence[LayerCache], slots: _Ints, rows: Sequence[NDArray[np.uint8]]) -> None: ...
    def write_cache(
        self,
        cache: LayerCache,
        qkv: _Floats,
        angles: _Floats,
        slots: _Ints,
        copy_from: _Ints,
        copy_to: _Ints,
        query_norm: Norm | None = None,
        key_norm: Norm | None = None,
        value_norm: Norm | None = None,
    ) -> None:
        """Applies the norms and RoPE in place, stores the tokens whose slot is not negative, then copies slots.

        A norm covers a whole head. RoPE rotates as many of its first dimensions as `angles` has columns.
        """

    def rotate(self, heads: _Floats, head_size: int, angles: _Floats, norm: Norm | None = None) -> None:
        """Applies the norm and RoPE to each head in place, as `write_cache` does to its queries."""

    def write_latent(self, latent: object, rotary: object, cache: object, slots: object) -> None:
        """See `pipeline.backends.latent_writer`. Each is a NumPy array or a DLPack capsule."""

    def attend(
        self,
        cache: LayerCache,
        queries: _Floats,
        positions: _Ints,
        table_starts: _Ints,
        pages: _Ints,
        page_size: int,
        first_keys: _Ints | None,
        scale: float,
        share_prefixes: bool = True,
        soft_cap: float = 0.0,
        sinks: _Floats | None = None,
    ) -> _Floats:
        """A query sees from its first key, or 0, to its position. Its page table begins at its start in `pages`.

        A scaled score becomes soft_cap * tanh(score / soft_cap), unless the cap is 0. A head's sink is one more score
        in its softmax, which has no value and is neither scaled nor capped.
        """

    def attend_texts(
        self,
        qkv: _Floats,
        lengths: _Ints,
        heads: int,
        kv_heads: int,
        scale: float,
        radius: int | None = None,
        bias: _Floats | None = None,
    ) -> _Floats:
        """Attention both ways within each text. `bias` is [heads, distances], with the distance 0 in the middle."""

    def normalise(
        self, x: _Floats, weight: _Floats, epsilon: float, bias: _Floats | None = None, add_to: _Floats | None = None
    ) -> _Floats:
        """An RMS norm, or a layer norm if it has a bias. The result is added to `add_to`, in place."""

    def activate(self, x: _Floats, activation: str, gated: bool = False) -> None:
        """In place. If `gated`, a row's first half becomes its activation times the second half."""

    def touch_rows(self, arrays: Sequence[_Floats], rows: _Ints) -> None:
        """Makes the memory of these rows of each array resident, in parallel. Changes no content."""

    def convolve(
        self,
        states: _Floats,
        spans: _Ints,
        x: _Floats,
        taps: _Floats,
        bias: _Floats,
        gates: tuple[_Floats, _Floats] | None = None,
    ) -> None:
        """In place. For this and the next two, see `pipeline.backends.recurrence`. `states` has a row for each slot."""

    def gated_delta(
        self,
        states: _Floats,
        spans: _Ints,
        inputs: _ScanInputs,
        weights: _ScanWeights,
        strengths: _Floats,
        length_epsilon: float,
    ) -> _Floats: ...
    def mamba2(
        self, states: _Floats, spans: _Ints, inputs: _ScanInputs, weights: _ScanWeights, skip: _Floats
    ) -> _Floats: ...
    def sample(
        self,
        logits: _Floats,
        draws: Sequence[_Draw],
        top: int,
        masks: Sequence[bytes] = (),
        processed: Sequence[bool] = (),
    ) -> tuple[_Ints, _Floats, _Ints, _Floats]:
        """Tokens, their logprobs, and the `top` likeliest tokens with theirs. A row not all finite gives -1 and NaN.

        A row's mask has a bit for each token, in words of 32, and zero forbids it. An empty one forbids nothing.
        A `processed` row's logprobs are of the distribution drawn from, and its top list is padded with -1 and -inf.
        """

    def multiply_only(self, format: str, rounds: int) -> int:
        """Multiplies in registers on every thread, to measure the peak rate. Returns the operations done."""

    def read_only(self, data: _Floats) -> None:
        """Reads `data` once on all threads together, to measure the memory's bandwidth."""
