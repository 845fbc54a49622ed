"""Our C++ kernels, over NumPy arrays. Activations are float32."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import prefold_native as native
import torch
from numpy.typing import NDArray

from pipeline import machine
from pipeline.backends import cpu_experts, host_choices
from pipeline.backends.protocol import GELU_TANH, Activation, Attention, Rotary, Routing
from pipeline.backends.rotary import positions_by_axis
from pipeline.errors import Refusal
from pipeline.options import Options
from pipeline.step import Choice, Outcome, Rows, Step

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]
CpuExperts = list[tuple[native.Matrix, native.Matrix]]

LOGITS_BYTES = 64 * 2**20


@dataclass(frozen=True)
class CpuBatch:
    page_size: int
    tokens: Integers
    positions: Integers
    slots: Integers
    table_starts: Integers
    pages: Integers
    copy_from: Integers
    copy_to: Integers
    kept: Integers
    loaded: Integers
    angles: Floats


@dataclass(frozen=True)
class CpuCache:
    memory: native.LayerCache
    query_width: int
    slot_bytes: int


@dataclass(frozen=True)
class LayerNorm:
    weight: Floats
    epsilon: float
    bias: Floats


def _normalised(x: Floats, norm: native.Norm | LayerNorm | None) -> tuple[Floats, native.Norm | None]:
    """The kernels fuse only an RMS norm. NumPy sums each row by itself, so the bits still ignore the batch."""
    if not isinstance(norm, LayerNorm):
        return x, norm
    centred = x - x.mean(1, keepdims=True)
    spread = np.sqrt(np.square(centred).mean(1, keepdims=True) + np.float32(norm.epsilon))
    return centred / spread * norm.weight + norm.bias, None


def _raw(weight: torch.Tensor) -> NDArray[Any]:
    """NumPy has no bfloat16, so 16-bit weights travel as their bits."""
    return (weight if weight.dtype == torch.float32 else weight.view(torch.uint16)).numpy()


def _dtype_name(weight: torch.Tensor) -> str:
    return str(weight.dtype).removeprefix("torch.")


def _widen(raw: NDArray[Any], dtype: str) -> Floats:
    """Done in NumPy, because torch's idle threads would spin against ours."""
    if dtype == "bfloat16":
        return (raw.astype(np.uint32) << 16).view(np.float32)
    return raw.view(dtype).astype(np.float32)


def _floats(weight: torch.Tensor) -> Floats:
    return _widen(_raw(weight), _dtype_name(weight))


class CpuBackend:
    name = "cpu"
    dtype = "float32"
    has_own_memory = False
    memory_bound_rows = 4
    reads_quantised = False
    runs_ahead = False

    def __init__(self, options: Options) -> None:
        wanted, available = options.hardware.instruction_set, native.instruction_sets()
        if wanted and wanted not in available:
            raise Refusal(f"hardware.instruction_set={wanted}: this processor runs {', '.join(available)}.")
        threads = options.hardware.threads or machine.usable_cores()
        self._kernels = native.Device(threads, wanted)
        self._caches: list[native.LayerCache] = []
        self._restore = ExitStack()
        self._precision = options.model.precision
        self._memory_share = options.hardware.memory_share
        self.cache_dtype: str = options.cache.dtype or "float16"
        self._share_attention = options.scheduler.share_attention
        self.arithmetic = f"cpu {self._kernels.instruction_set}"
        self.device = f"cpu ({self._kernels.instruction_set}, {threads} thread{'s' * (threads > 1)})"

    def active(self) -> nullcontext[None]:
        return nullcontext()

    def close(self) -> None:
        self._caches.clear()
        self._restore.close()

    def table(self, weight: torch.Tensor, tied_to: native.Matrix | None = None) -> tuple[NDArray[Any], str]:
        return _raw(weight), _dtype_name(weight)

    def matrix(
        self,
        parts: Sequence[torch.Tensor],
        biases: Sequence[torch.Tensor] = (),
        gated: bool = False,
        exact: bool = False,
    ) -> native.Matrix:
        return self._pack(parts, biases, gated, "full" if exact else self._precision)

    def experts(self, weights: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> CpuExperts:
        return [(self.matrix([gate, up], gated=True), self.matrix([down])) for gate, up, down in weights]

    def _pack(
        self, parts: Sequence[torch.Tensor], biases: Sequence[torch.Tensor], gated: bool, precision: str
    ) -> native.Matrix:
        if len({part.dtype for part in parts}) > 1:
            parts = [part.float() for part in parts]
        dtype = _dtype_name(parts[0])
        bias = np.concatenate([_floats(bias) for bias in biases]) if biases else None
        packed_as = dtype if precision == "full" else precision
        return self._kernels.pack([_raw(part) for part in parts], dtype, packed_as, bias, gated)

    def norm(self, weight: torch.Tensor, epsilon: float, bias: torch.Tensor | None = None) -> native.Norm | LayerNorm:
        if bias is None:
            return native.Norm(_floats(weight), epsilon)
        return LayerNorm(_floats(weight), epsilon, _floats(bias))

    def adopt(self, encoder: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
        from pipeline.backends.cpu_encoder import swap_kernels  # jobs without media never need transformers' models

        # torch's idle threads would spin against ours, and their number would reach the bits.
        self._restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        precision = "int8" if self._precision == "int4" else self._precision

        def pack(linear: torch.nn.Linear) -> native.Matrix:
            return self._pack([linear.weight], [] if linear.bias is None else [linear.bias], False, precision)

        swap_kernels(encoder, self._kernels, pack)
        return torch.device("cpu"), torch.float32

    def rows(self, embeddings: torch.Tensor) -> Floats:
        return embeddings.numpy()

    def slot_bytes(self, attention: Attention) -> int:
        return native.LayerCache.slot_bytes(attention.key_heads, attention.head_size, self.cache_dtype)

    def cache_budget(self, rehearse: Callable[[], None]) -> int:
        return int(machine.free_memory() * self._memory_share)

    def layer_cache(self, attention: Attention, slots: int) -> CpuCache:
        memory = native.LayerCache(slots, attention.key_heads, attention.head_size, self.cache_dtype)
        self._caches.append(memory)
        return CpuCache(memory, attention.heads * attention.head_size, self.slot_bytes(attention))

    def take_rows(self, caches: Sequence[CpuCache], slots: Sequence[int]) -> Callable[[], list[Rows]]:
        layers = [np.empty((len(slots), cache.slot_bytes), np.uint8) for cache in caches]
        self._kernels.take_rows([cache.memory for cache in caches], np.array(slots, np.int32), layers)
        return lambda: layers

    def stage_rows(self, rows: Rows) -> Rows:
        return rows

    def put_rows(self, cache: CpuCache, batch: CpuBatch, staged: Rows) -> None:
        self._kernels.put_rows([cache.memory], batch.loaded, [staged])

    def batch(self, step: Step, rotary: Rotary) -> CpuBatch:
        names = ("tokens", "positions", "slots", "table_starts", "pages", "loaded", "copy_from", "copy_to", "kept")
        arrays = {name: np.array(getattr(step, name), np.int32) for name in names}
        self._kernels.touch(self._caches, max(step.slots) + 1)
        return CpuBatch(page_size=step.page_size, angles=self._angles(step, arrays["positions"], rotary), **arrays)

    def turned(self, batch: CpuBatch, step: Step, rotary: Rotary) -> CpuBatch:
        return replace(batch, angles=self._angles(step, batch.positions, rotary))

    def _angles(self, step: Step, positions: Integers, rotary: Rotary) -> Floats:
        frequencies = np.array(rotary.frequencies, np.float32)
        if step.axes:
            by_axis = [
                self._kernels.angles(each.copy(), frequencies, rotary.scale) for each in positions_by_axis(step).T
            ]
            return np.asarray(np.choose(rotary.axes * 2, by_axis))
        return self._kernels.angles(positions, frequencies, rotary.scale)

    def embed(self, table: tuple[NDArray[Any], str], batch: CpuBatch) -> Floats:
        rows, dtype = table
        return _widen(rows[batch.tokens], dtype)

    def linear(
        self,
        x: Floats,
        matrix: native.Matrix,
        norm: native.Norm | LayerNorm | None = None,
        add_to: Floats | None = None,
    ) -> Floats:
        x, fused = _normalised(x, norm)
        return self._kernels.linear(x, matrix, fused, add_to)

    def normalise(self, x: Floats, norm: native.Norm | LayerNorm) -> Floats:
        x, rms = _normalised(x, norm)
        if rms is None:
            return x
        spread = np.sqrt(np.square(x).mean(1, keepdims=True) + np.float32(rms.epsilon))
        return np.asarray(x / spread * np.array(rms.weight, np.float32))

    def gate(self, x: Floats, activation: Activation) -> Floats:
        first, second = np.hsplit(x, 2)
        with np.errstate(all="ignore"):  # a row that is not finite fails by itself
            inner = first if activation == "silu" else first * (GELU_TANH[0] + GELU_TANH[1] * first * first)
            return np.asarray(first / (1 + np.exp(-inner)) * second)

    def mix(self, x: Floats, logits: Floats, routing: Routing, experts: CpuExperts, norm: native.Norm) -> Floats:
        def run(expert: int, rows: Floats) -> Floats:
            gate_up, down = experts[expert]
            return self.linear(self.linear(rows, gate_up, norm), down)

        return cpu_experts.mix(x, logits, routing, run)

    def indexes(self, rows: Sequence[int]) -> Integers:
        return np.array(rows, np.int32)

    def gelu(self, x: Floats) -> Floats:
        self._kernels.gelu(x)
        return x

    def write_cache(
        self,
        cache: CpuCache,
        qkv: Floats,
        batch: CpuBatch,
        query_norm: native.Norm | None,
        key_norm: native.Norm | None,
    ) -> Floats:
        self._kernels.write_cache(
            cache.memory, qkv, batch.angles, batch.slots, batch.copy_from, batch.copy_to, query_norm, key_norm
        )
        return qkv[:, : cache.query_width]

    def attend(self, cache: CpuCache, queries: Floats, batch: CpuBatch, attention: Attention) -> Floats:
        return self._kernels.attend(
            cache.memory,
            queries,
            batch.positions,
            batch.table_starts,
            batch.pages,
            batch.page_size,
            attention.window or 0,
            attention.head_size**-0.5,
            self._share_attention,
        )

    def keep_outputs(self, batch: CpuBatch, *activations: Floats) -> tuple[CpuBatch, list[Floats]]:
        rows = batch.kept
        narrow = replace(batch, positions=batch.positions[rows], table_starts=batch.table_starts[rows])
        return narrow, [each[rows] for each in activations]

    def choose(self, x: Floats, head: native.Matrix, norm: native.Norm | LayerNorm, step: Step) -> list[Choice]:
        x, fused = _normalised(x, norm)
        if step.top_logprobs is None and all(draw.is_argmax for draw in step.draws):
            return [Choice(token) for token in self._kernels.linear_argmax(x, head, fused).tolist()]

        choices = []
        rows = max(1, LOGITS_BYTES // (4 * head.outputs))
        for start in range(0, len(x), rows):
            logits = self._kernels.linear(x[start : start + rows], head, fused)
            choices += host_choices.sample(self._kernels, logits, step.draws[start : start + rows], step.top_logprobs)
        return choices

    def submit(self, batch: CpuBatch, chosen: list[Choice] | None, states: Floats | None = None) -> Outcome:
        choices = (chosen or []) + ([] if states is None else host_choices.of_states(states))
        return lambda: choices

    def kernel_seconds(self) -> dict[str, float]:
        return {kernel: seconds for kernel, seconds in self._kernels.seconds().items() if kernel != "pack"}
