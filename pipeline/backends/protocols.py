"""What a model needs of a backend, as small protocols: weights, operations, attention, caches, encoding and sampling.

A step has three phases. While a model prepares it, all planning and uploads happen: such methods say "Prepare". The
forward pass then reads only what was prepared. Last, the sampler turns its result into the step's outputs.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, NewType, Protocol, Self

import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor, nn

from pipeline.backends.quantised.blocks import Weight
from pipeline.backends.recurrence import Recurrence
from pipeline.backends.resampling import Size
from pipeline.backends.specs import (
    Activation,
    Attention,
    CacheSpec,
    EncoderActivation,
    EncoderLayers,
    Expert,
    ExpertBiases,
    GateActivation,
    Int8Form,
    LogitTransform,
    MoeRouting,
    Rope,
    TextAttention,
)
from pipeline.core.step import FillRows, KvRows, PendingOutputs, Step

# Handles. Each backend has its own type behind each of them, and a model only hands them back.
Table = NewType("Table", object)
Matrix = NewType("Matrix", object)
HeadMatrices = NewType("HeadMatrices", object)
Experts = NewType("Experts", object)
Norm = NewType("Norm", object)
Sinks = NewType("Sinks", object)
Buffer = NewType("Buffer", object)  # a small array that was uploaded for a step
RopeTable = NewType("RopeTable", object)
AttentionPlan = NewType("AttentionPlan", object)
LayerCache = NewType("LayerCache", object)
DistanceBias = NewType("DistanceBias", object)
TextPlan = NewType("TextPlan", object)
StagedRows = NewType("StagedRows", object)
FusedLayers = NewType("FusedLayers", object)

Head = tuple[Matrix, Norm]  # the language-model head, and the norm before it


class Batch(Protocol):
    """A step, with its slots and page tables prepared."""

    step: Step


class Activations(Protocol):
    """A backend's array, with a row for each token."""

    shape: tuple[int, ...]
    nbytes: int

    def __add__(self, other: Self) -> Self: ...
    def __mul__(self, factor: float) -> Self: ...
    def __getitem__(self, index: Buffer | slice | tuple[slice, slice]) -> Self: ...
    def __setitem__(self, index: Buffer | slice, rows: Self) -> None: ...


class WeightLoader(Protocol):
    """Puts a checkpoint's weights on the device, in the form that its kernels read."""

    quantised_precisions: Sequence[str]  # the values of `model.precision` that it takes for a quantised checkpoint
    has_short_sums: bool  # whether `model.short_sums` changes its matrices

    def table(self, weight: Weight, tied_to: Matrix | None = None) -> Table:
        """An embedding table. `tied_to` is a matrix of the same weight, whose memory the table may share."""

    def matrix(
        self,
        parts: Sequence[Weight],
        biases: Sequence[Tensor] = (),
        gated: bool = False,
        exact: bool = False,
        int8_form: Int8Form = "int8",
    ) -> Matrix:
        """Stack `parts` by rows. Each may be plain, or quantised in a layout of its own.

        A `gated` product is silu(first half) * second half. `exact` ignores `model.precision`. `int8_form` is for a
        backend whose `int8` also rounds activations: "int16" says that this matrix's inputs would not bear that.
        """

    def experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        """An MoE layer. The shared experts come last in `weights`.

        The router's product is in float32, since a small error there sends a token to another expert.
        """

    def head_matrices(self, weights: Tensor) -> HeadMatrices:
        """A matrix for each head, from [heads, outputs, inputs]. They ignore `model.precision`."""

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        """An RMS norm, or a layer norm if it has a bias."""

    def sinks(self, scores: Tensor) -> Sinks:
        """A layer's attention sinks: for each query head, a score that joins its softmax and has no value."""

    def place(
        self, modules: nn.Module, encoder_layers: EncoderLayers | None = None
    ) -> tuple[torch.device, torch.dtype]:
        """Move transformers' modules here, and return where their inputs go.

        A media encoder may be given our kernels. It comes with `encoder_layers`: those of its layers, if any, that
        may be replaced whole, and run in place.
        """


class Operations(Protocol):
    """The arithmetic that treats each token by itself."""

    def upload(self, values: NDArray[Any]) -> Buffer:
        """Prepare indexes of rows, or factors for `scale_rows`."""

    def from_torch(self, tensor: Tensor) -> Activations: ...

    def to_torch(self, x: Activations) -> Tensor:
        """The result may be on another device than the modules that were given to `place`."""

    def embed(self, table: Table, tokens: Buffer) -> Activations: ...

    def linear(
        self, x: Activations, matrix: Matrix, norm: Norm | None = None, add_to: Activations | None = None
    ) -> Activations:
        """Normalise `x`, multiply, and add to `add_to`, which may be overwritten."""

    def normalise(self, x: Activations, norm: Norm) -> Activations: ...

    def add_residual(
        self, x: Activations, y: Activations, norm: Norm | None = None, scale: float | None = None
    ) -> Activations:
        """Normalise `y`, scale it, and add it to `x`."""

    def expect_gate(self, activation: GateActivation, size: int) -> None:
        """Announce a gate with this many values while the model loads, so that a kernel can be tried on it."""

    def gate(self, x: Activations, activation: Activation, values: Activations | None = None) -> Activations:
        """The activation of `x`, which may be one column, times `values`. By default they are the halves of `x`."""

    def gelu(self, x: Activations) -> Activations: ...

    def join(self, parts: Sequence[Activations]) -> Activations:
        """Concatenate the activations along their columns."""

    def multiply_heads(self, x: Activations, matrices: HeadMatrices) -> Activations:
        """Multiply each head's columns by that head's matrix."""

    def scale_rows(self, x: Activations, factors: Buffer) -> Activations: ...

    def moe(self, x: Activations, experts: Experts, router_input: Activations | None = None) -> Activations:
        """For each row, the weighted sum of the experts that the router picks, from `router_input` or else from `x`."""


class PagedAttention(Protocol):
    """Writes a step's tokens to a layer's cache, and attends over that cache."""

    def prepare(self, step: Step) -> Batch:
        """Prepare what every layer shares."""

    def prepare_windows(self, batch: Batch) -> Batch:
        """Prepare the same step for the layers whose caches go by `Step.window_pages`."""

    def rope_table(self, batch: Batch, rope: Rope, only: Sequence[int] | None = None) -> RopeTable:
        """Prepare the rotation of every token, or `only` of those at these indexes."""

    def plan(self, batch: Batch, attention: Attention, only: Sequence[int] | None = None) -> AttentionPlan:
        """Prepare for all layers with this attention. The queries are every token, or `only` those at these indexes."""

    def write_kv(
        self,
        cache: LayerCache,
        qkv: Activations,
        batch: Batch,
        rope: RopeTable,
        norms: tuple[Norm, Norm] | None = None,
        value_norm: Norm | None = None,
    ) -> Activations:
        """Apply the QK `norms` and RoPE, store the keys and values, make the step's copies, and return the queries.

        A norm covers one whole head. `qkv` may be overwritten. If it has no queries, the result means nothing.
        """

    def rotate_queries(
        self, cache: LayerCache, queries: Activations, rope: RopeTable, norm: Norm | None = None
    ) -> Activations:
        """What `write_kv` does to its queries, for a layer that reads another's `cache`. They may be overwritten."""

    def write_latent(
        self,
        cache: LayerCache,
        latent: Activations,
        absorbed: Activations,
        rope_parts: tuple[Activations, Activations],
        batch: Batch,
        rope: RopeTable,
    ) -> Activations:
        """The same for MLA. `rope_parts` are the parts of the queries, and of the key, that RoPE rotates.

        A slot gets `latent` and then the key's part. Each head's query is its `absorbed` part and then its RoPE part.
        """

    def attend(
        self, cache: LayerCache, queries: Activations, plan: AttentionPlan, sinks: Sinks | None = None
    ) -> Activations: ...


class Caches(Protocol):
    """Allocates each layer's cache by its spec, and transfers slots to and from the host."""

    def slot_bytes(self, spec: CacheSpec) -> int: ...

    def allocate(self, spec: CacheSpec, slots: int) -> LayerCache: ...

    def read(self, caches: Sequence[LayerCache], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        """Start to copy slots out, as the steps so far leave them. Any thread may call the result to wait for them."""

    def stage(self, shape: tuple[int, int], fill: FillRows) -> StagedRows:
        """Have `fill` write one layer's rows where the device can take them, for `load`. Any thread may call this."""

    def load(self, cache: LayerCache, batch: Batch, staged: StagedRows) -> None:
        """Write staged rows to the step's `load_slots`."""

    def write_hidden(self, cache: LayerCache, x: Activations, slots: Buffer, copies: Sequence[Buffer]) -> None:
        """Store hidden states, and then make any copies, from one buffer of slots to another. Padding has slot -1."""

    def read_hidden(self, cache: LayerCache, slots: Buffer, dtype: str) -> Activations: ...


class Encoding(Protocol):
    """What a text encoder needs besides products. Its texts follow each other, and a token sees only its own text."""

    def distance_bias(self, scores: Tensor) -> DistanceBias:
        """What each head adds to a score, as [heads, the key's position less the query's], with 0 in the middle."""

    def plan(self, lengths: Sequence[int], attention: TextAttention, bias: DistanceBias | None) -> TextPlan:
        """Prepare for all layers with this attention, for texts of these lengths."""

    def attend(self, qkv: Activations, plan: TextPlan, norms: Sequence[Norm] = ()) -> Activations:
        """Apply the QK `norms` and RoPE, and attend. `qkv` may be overwritten."""

    def normalise(self, x: Activations, norm: Norm, add_to: Activations | None = None) -> Activations:
        """Normalise `x`, and add it to `add_to`, which may be overwritten."""

    def activate(self, x: Activations, activation: EncoderActivation, gated: bool) -> Activations:
        """The activation of `x`, or if `gated` that of its first half times its second. `x` may be overwritten."""

    def download(self, x: Activations) -> Callable[[], NDArray[Any]]:
        """End the step without waiting for it. The result waits, and gives `x` on the host."""


class Sampler(Protocol):
    """Turns the last hidden states into a step's outputs."""

    def expect(self, vocabulary_size: int, transform: LogitTransform | None) -> None:
        """Get ready for a model's logits, before its first step."""

    def input_tokens(self, step: Step) -> Buffer:
        """Prepare the step's tokens, with each output placeholder filled from the step before."""

    def submit(
        self,
        batch: Batch,
        x: Activations | None,
        head: Head | None,
        states: Activations | None,
        transform: LogitTransform | None = None,
    ) -> PendingOutputs:
        """End the step without waiting for it: sample from the logits of `x`, and return the hidden `states`.

        Either is None if the step wants no such outputs. Without a `head`, `x` is already the logits.
        `transform` changes the logits, perhaps in place, before anything reads them.
        """

    def argmax(self, x: Activations, head: Head) -> list[int]:
        """Wait for the index of each row's largest logit. This is no step, so it changes no output placeholder."""


class ForwardPass(Protocol):
    """A model whose forward pass reads only what it has prepared, and so can be captured."""

    def prepare(self, step: Step, tokens: Any) -> Any:
        """`tokens` is from `Sampler.input_tokens`. The result has the step's `batch`."""

    def forward(self, inputs: Any) -> Any: ...


class Graphs(Protocol):
    """Captures the forward passes of one model's decode steps, and replays them."""

    def start(self, miniature: Callable[[int, int], ForwardPass], rows: int, page_size: int) -> str:
        """Try a graph for steps of up to `rows`, and set their memory aside. If there can be none, return the reason.

        `miniature` makes a copy of the model with one layer of each kind, and caches of so many slots and states.
        """

    def run(self, model: ForwardPass, step: Step, tokens: Buffer) -> tuple[Batch, Activations] | None:
        """The step's batch and its forward pass, which the next step overwrites. None if it must run eagerly."""

    def forget(self) -> None:
        """Drop the graphs so far, since the caches that they write to are gone."""


class DenseLayer(NamedTuple):
    """Attention and an MLP with a fused gate, each after its norm and added straight to the residual stream."""

    cache: LayerCache
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    value_norm: Norm | None
    output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Fusion(Protocol):
    """Runs several dense layers in one call, with the same bits as their operations give one by one."""

    def fuse(self, layers: Sequence[DenseLayer]) -> FusedLayers | None:
        """The layers have one shape. None if the backend cannot fuse them."""

    def run(self, layers: FusedLayers, x: Activations, batch: Batch, rope: RopeTable, plan: AttentionPlan) -> None:
        """Take `x` through the layers, in place."""


class Pictures(Protocol):
    """Resizes pictures on the device, to the bytes of `resize_on_host`. After `start`, nothing waits for the device."""

    def start(self, filter_name: str) -> bool:
        """Whether it can resize with this filter. If so, `cache_budget` leaves it room from now on."""

    def has_room_for(self, size: Size) -> bool: ...

    def stage(self, picture: Image) -> Tensor:
        """The image as uint8 [height, width, 3], in memory that `upload` need not copy. Any thread may call this."""

    def upload(self, tensor: Tensor) -> Tensor:
        """Move a tensor to the device, unless it is there already."""

    def resize(self, pixels: Tensor, size: Size, filter_name: str) -> Tensor: ...


class Backend(Protocol):
    """One device, and the parts that run a model on it."""

    name: str
    device: str  # a description, for the metrics
    dtype: str
    cache_dtype: str
    arithmetic: str  # equal for backends whose KV caches may stand in for each other
    has_own_memory: bool  # apart from the host's
    peak_flops: float  # nominal, in matrix products. Only a device with its own memory has it, and the others have 0
    gathers_kv: bool  # whether attention copies keys and values out of the pool
    memory_bound_rows: int  # up to about this many rows, a decode step takes as long as reading the weights
    overlap_scheduling: bool  # whether it accepts a step while the one before is running

    weights: WeightLoader
    ops: Operations
    attention: PagedAttention
    caches: Caches
    recurrence: Recurrence
    encoding: Encoding
    sampler: Sampler
    graphs: Graphs | None
    fusion: Fusion | None
    pictures: Pictures | None

    def active(self) -> AbstractContextManager[None]:
        """The context in which weights are loaded and steps are run. It raises `MemoryError` for a full device."""

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        """The bytes that the KV cache may take, once the weights are loaded. `run_profile` runs the largest steps."""

    def kernel_seconds(self) -> dict[str, float]: ...

    def threaded_seconds(self) -> float:
        """The part of `kernel_seconds` in which the work was divided among threads."""

    def close(self) -> None: ...
