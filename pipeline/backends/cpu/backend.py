"""Our C++ kernels, over NumPy arrays. Activations are float32."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import prefold_native as native
import torch
from numpy.typing import NDArray

from pipeline.backends import host_sampling
from pipeline.backends.cpu import moe
from pipeline.backends.positions import last_keys, positions_by_axis
from pipeline.backends.protocol import GELU_TANH, Activation, Attention, MoeRouting, Rope
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.core.step import KvRows, PendingOutputs, Step, TokenOutput
from pipeline.errors import Refusal

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]
CpuExperts = list[tuple[native.Matrix, native.Matrix]]

LOGITS_BYTES = 64 * 2**20


@dataclass(frozen=True)
class CpuBatch:
    page_size: int
    tokens: Integers
    positions: Integers
    last_keys: Integers
    slots: Integers
    table_starts: Integers
    pages: Integers
    copy_from: Integers
    copy_to: Integers
    output_indexes: Integers
    load_slots: Integers
    angles: Floats


@dataclass(frozen=True)
class CpuCache:
    memory: native.LayerCache
    query_width: int
    slot_bytes: int
    latent_rows: NDArray[Any] | None = None  # what `memory` is a view of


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
    overlap_scheduling = False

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

    def router(self, weight: torch.Tensor) -> native.Matrix:
        return self.matrix([weight], exact=True)

    def experts(self, weights: Iterable[tuple[torch.Tensor, torch.Tensor, torch.Tensor]]) -> CpuExperts:
        return [(self.matrix([gate, up], gated=True), self.matrix([down])) for gate, up, down in weights]

    def head_matrices(self, weights: torch.Tensor) -> list[native.Matrix]:
        return [self.matrix([each], exact=True) for each in weights]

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

    def place(self, modules: torch.nn.Module) -> tuple[torch.device, torch.dtype]:
        # torch's idle threads would spin against ours, and their number would reach the bits.
        self._restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        modules.float()
        return torch.device("cpu"), torch.float32

    def speed_up(self, encoder: torch.nn.Module) -> None:
        from pipeline.backends.cpu.encoder import swap_kernels  # jobs without media never need transformers' models

        precision = "int8" if self._precision == "int4" else self._precision

        def pack(linear: torch.nn.Linear) -> native.Matrix:
            return self._pack([linear.weight], [] if linear.bias is None else [linear.bias], False, precision)

        swap_kernels(encoder, self._kernels, pack)

    def rows(self, tensor: torch.Tensor) -> Floats:
        return tensor.contiguous().numpy()

    def tensor(self, x: Floats) -> torch.Tensor:
        return torch.from_numpy(x)

    def slot_bytes(self, attention: Attention) -> int:
        if attention.latent:
            return attention.head_size * np.dtype(self.cache_dtype).itemsize
        return native.LayerCache.slot_bytes(attention.key_heads, attention.head_size, self.cache_dtype)

    def cache_budget(self, run_profile: Callable[[], None]) -> int:
        return int(machine.free_memory() * self._memory_share)

    def layer_cache(self, attention: Attention, slots: int) -> CpuCache:
        sizes = attention.heads * attention.head_size, self.slot_bytes(attention)
        if attention.latent:
            rows = np.empty((slots, attention.head_size), self.cache_dtype)
            return CpuCache(native.LayerCache(rows, attention.latent), *sizes, rows)
        self._caches.append(native.LayerCache(slots, attention.key_heads, attention.head_size, self.cache_dtype))
        return CpuCache(self._caches[-1], *sizes)

    def read_kv(self, caches: Sequence[CpuCache], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        index = np.array(slots, np.int32)
        layers = [each.latent_rows[index].view(np.uint8) for each in caches if each.latent_rows is not None]
        if not layers:
            layers = [np.empty((len(slots), cache.slot_bytes), np.uint8) for cache in caches]
            self._kernels.take_rows([cache.memory for cache in caches], index, layers)
        return lambda: layers

    def stage_kv(self, rows: KvRows) -> KvRows:
        return rows

    def load_kv(self, cache: CpuCache, batch: CpuBatch, staged: KvRows) -> None:
        if cache.latent_rows is None:
            self._kernels.put_rows([cache.memory], batch.load_slots, [staged])
        else:
            cache.latent_rows.view(np.uint8)[batch.load_slots] = staged

    def batch(self, step: Step, rotary: Rope) -> CpuBatch:
        names = [field.name for field in fields(CpuBatch) if field.type == Integers and field.name != "last_keys"]
        arrays = {name: np.array(getattr(step, name), np.int32) for name in names}
        self._kernels.touch(self._caches, max(step.slots) + 1)
        angles = self._angles(step, arrays["positions"], rotary)
        return CpuBatch(page_size=step.page_size, last_keys=last_keys(step), angles=angles, **arrays)

    def turned(self, batch: CpuBatch, step: Step, rotary: Rope) -> CpuBatch:
        return replace(batch, angles=self._angles(step, batch.positions, rotary))

    def _angles(self, step: Step, positions: Integers, rotary: Rope) -> Floats:
        frequencies = np.array(rotary.frequencies, np.float32)
        if step.mrope_positions:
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
        with np.errstate(all="ignore"):  # a row that is not finite fails by itself
            spread = np.sqrt(np.square(x).mean(1, keepdims=True) + np.float32(rms.epsilon))
            return np.asarray(x / spread * rms.weight)

    def gate(self, x: Floats, activation: Activation) -> Floats:
        first, second = np.hsplit(x, 2)
        with np.errstate(all="ignore"):  # a row that is not finite fails by itself
            inner = first if activation == "silu" else first * (GELU_TANH[0] + GELU_TANH[1] * first * first)
            return np.asarray(first / (1 + np.exp(-inner)) * second)

    def multiply_heads(self, x: Floats, matrices: list[native.Matrix]) -> Floats:
        inputs = x.reshape(len(x), len(matrices), -1)
        outputs = np.zeros((len(x), len(matrices), matrices[0].outputs), np.float32)
        for head, matrix in enumerate(matrices):
            self._kernels.linear(inputs[:, head], matrix, None, outputs[:, head])
        return outputs.reshape(len(x), -1)

    def scale_rows(self, x: Floats, factors: Floats) -> Floats:
        return x * factors[:, None]

    def mix(self, x: Floats, logits: Floats, routing: MoeRouting, experts: CpuExperts) -> Floats:
        def run(expert: int, rows: Floats) -> Floats:
            gate_up, down = experts[expert]
            return self.linear(self.linear(rows, gate_up), down)

        return moe.mix(x, logits, routing, run)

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

    def write_latent(
        self, cache: CpuCache, latent: Floats, key: Floats, absorbed: Floats, turning: Floats, batch: CpuBatch
    ) -> Floats:
        rows, tokens = cache.latent_rows, len(key)
        assert rows is not None
        first, second = np.split(np.hstack([turning, key]).reshape(tokens, -1, key.shape[1]), 2, 2)
        cosines, sines = np.split(batch.angles[:, None], 2, 2)
        with np.errstate(all="ignore"):
            turned = np.concatenate([first * cosines - second * sines, second * cosines + first * sines], 2)
            sources = latent.astype(rows.dtype, copy=False), turned[:, -1].astype(rows.dtype, copy=False)
        self._kernels.write_latent(*sources, rows[None], batch.slots)
        rows[batch.copy_to] = rows[batch.copy_from]
        return np.concatenate([absorbed.reshape(tokens, -1, latent.shape[1]), turned[:, :-1]], 2).reshape(tokens, -1)

    def attend(self, cache: CpuCache, queries: Floats, batch: CpuBatch, attention: Attention) -> Floats:
        return self._kernels.attend(
            cache.memory,
            queries,
            batch.last_keys,
            batch.table_starts,
            batch.pages,
            batch.page_size,
            attention.first_keys(batch.positions) if attention.window or attention.chunk else None,
            attention.softmax_scale,
            self._share_attention,
        )

    def keep_outputs(self, batch: CpuBatch, *activations: Floats) -> tuple[CpuBatch, list[Floats]]:
        rows = batch.output_indexes
        narrow = replace(
            batch, **{name: getattr(batch, name)[rows] for name in ("positions", "last_keys", "table_starts")}
        )
        return narrow, [each[rows] for each in activations]

    def choose(
        self, x: Floats, head: native.Matrix | None, norm: native.Norm | LayerNorm | None, step: Step
    ) -> list[TokenOutput]:
        if head is None:
            return host_sampling.sample(self._kernels, x, step.sampling, step.top_logprobs)
        x, fused = _normalised(x, norm)
        if step.top_logprobs is None and all(draw.is_argmax for draw in step.sampling):
            return [TokenOutput(token) for token in self._kernels.linear_argmax(x, head, fused).tolist()]

        choices = []
        rows = max(1, LOGITS_BYTES // (4 * head.outputs))
        for start in range(0, len(x), rows):
            logits = self._kernels.linear(x[start : start + rows], head, fused)
            choices += host_sampling.sample(
                self._kernels, logits, step.sampling[start : start + rows], step.top_logprobs
            )
        return choices

    def submit(self, batch: CpuBatch, chosen: list[TokenOutput] | None, states: Floats | None = None) -> PendingOutputs:
        choices = (chosen or []) + ([] if states is None else host_sampling.of_states(states))
        return lambda: choices

    def kernel_seconds(self) -> dict[str, float]:
        return {kernel: seconds for kernel, seconds in self._kernels.seconds().items() if kernel != "pack"}
