"""The CPU's paged caches, and attention over them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import prefold_native as native
from numpy.typing import NDArray

from pipeline.backends.host_sampling import Floats
from pipeline.backends.positions import in_long_context, in_window_pages, last_keys, positions_by_axis, selection
from pipeline.backends.specs import Attention, CacheSpec, HiddenCacheSpec, LatentCacheSpec, Rope
from pipeline.core.options import Options
from pipeline.core.step import FillRows, KvRows, Step
from pipeline.errors import Refusal

Integers = NDArray[np.int32]


class Cache(NamedTuple):
    spec: CacheSpec
    memory: native.LayerCache
    latent_rows: NDArray[Any] | None = None  # for MLA, the array that `memory` is a view of


class HiddenCache(NamedTuple):
    """The hidden states kept for a draft head. They are in float32, since they can exceed the range of float16."""

    rows: Floats


class Batch(NamedTuple):
    step: Step
    last_keys: Integers
    # The step's arrays of the same names.
    positions: Integers
    slots: Integers
    table_starts: Integers
    pages: Integers
    copy_from: Integers
    copy_to: Integers
    load_slots: Integers


class Plan(NamedTuple):
    """The attention kernel's arguments, in its order."""

    last_keys: Integers
    table_starts: Integers
    pages: Integers
    page_size: int
    first_keys: Integers | None
    scale: float
    share_prefixes: bool
    soft_cap: float


def choose_cache_dtype(options: Options, layers: Sequence[Attention], instruction_set: str) -> str:
    """The KV cache's dtype. It defaults to integers where activations are 8-bit anyway, and integers are faster."""
    is_latent = any(isinstance(layer.cache, LatentCacheSpec) for layer in layers)
    if is_latent and options.cache.dtype == "k16v8":
        raise Refusal("cache.dtype=k16v8 cannot hold this model's latent attention. Use float16 or float32.")
    is_faster = instruction_set.startswith(("avx", "amx"))  # elsewhere 16-bit products are no faster than floats
    rounds = options.model.precision in ("int8", "int4") and is_faster and layers and not is_latent
    return options.cache.dtype or ("k16v8" if rounds else "float16")


class CpuCaches:
    def __init__(self, kernels: native.Device, dtype: str) -> None:
        self._kernels, self._dtype = kernels, dtype
        self.kv_caches: list[native.LayerCache] = []

    def slot_bytes(self, spec: CacheSpec) -> int:
        if isinstance(spec, HiddenCacheSpec):
            return spec.head_size * np.dtype(np.float32).itemsize
        if isinstance(spec, LatentCacheSpec):
            return spec.head_size * np.dtype(self._dtype).itemsize
        return native.LayerCache.slot_bytes(spec.kv_heads, spec.head_size, self._dtype)

    def allocate(self, spec: CacheSpec, slots: int) -> Cache | HiddenCache:
        if isinstance(spec, HiddenCacheSpec):
            return HiddenCache(np.empty((slots, spec.head_size), np.float32))
        if isinstance(spec, LatentCacheSpec):
            rows = np.empty((slots, spec.head_size), self._dtype)
            return Cache(spec, native.LayerCache(rows, spec.rank), rows)
        self.kv_caches.append(native.LayerCache(slots, spec.kv_heads, spec.head_size, self._dtype))
        self._kernels.interleave(self.kv_caches[-1])
        return Cache(spec, self.kv_caches[-1])

    def read(self, caches: Sequence[Cache | HiddenCache], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        index, layers, sources, targets = np.array(slots, np.int32), list[KvRows](), [], []
        for cache in caches:
            if isinstance(cache, HiddenCache):
                layers.append(cache.rows[index].view(np.uint8))
            elif cache.latent_rows is None:
                layers.append(np.empty((len(slots), self.slot_bytes(cache.spec)), np.uint8))
                sources.append(cache.memory)
                targets.append(layers[-1])
            else:
                layers.append(cache.latent_rows[index].view(np.uint8))
        if sources:  # one call, which shares the layers among the threads
            self._kernels.take_rows(sources, index, targets)
        return lambda: layers

    def stage(self, shape: tuple[int, int], fill: FillRows) -> KvRows:
        fill(rows := np.empty(shape, np.uint8))
        return rows

    def load(self, cache: Cache | HiddenCache, batch: Batch, staged: KvRows) -> None:
        if isinstance(cache, HiddenCache):
            cache.rows.view(np.uint8)[batch.load_slots] = staged
        elif cache.latent_rows is None:
            self._kernels.put_rows([cache.memory], batch.load_slots, [staged])
        else:
            cache.latent_rows.view(np.uint8)[batch.load_slots] = staged

    def write_hidden(self, cache: HiddenCache, x: Floats, slots: Integers, copies: Sequence[Integers]) -> None:
        cache.rows[slots] = x
        if copies:
            cache.rows[copies[1]] = cache.rows[copies[0]]

    def read_hidden(self, cache: HiddenCache, slots: Integers, dtype: str) -> Floats:
        return cache.rows[slots]


class CpuAttention:
    """`PagedAttention` on the CPU. A RoPE table has a row for each token: its cosines, and then its sines."""

    def __init__(self, kernels: native.Device, caches: CpuCaches, share_prefixes: bool) -> None:
        self._kernels, self._caches, self._share_prefixes = kernels, caches, share_prefixes

    def prepare(self, step: Step) -> Batch:
        self._kernels.touch(self._caches.kv_caches, max(step.slots) + 1)
        positions, *others = [np.frombuffer(getattr(step, name), np.int32) for name in Batch._fields[2:]]
        return Batch(step, last_keys(step) if step.bidirectional else positions, positions, *others)

    def prepare_windows(self, batch: Batch) -> Batch:
        return self.prepare(in_window_pages(batch.step))

    def rope_table(self, batch: Batch, rope: Rope, only: Sequence[int] | None = None) -> Floats:
        table = self._angles(batch, rope, rope.frequencies)
        if rope.long_frequencies and batch.step.long_context:
            is_long = in_long_context(batch.step)
            table[is_long] = self._angles(batch, rope, rope.long_frequencies)[is_long]
        return table[selection(only)]

    def plan(self, batch: Batch, attention: Attention, only: Sequence[int] | None = None) -> Plan:
        rows, last = selection(only), batch.positions if attention.causal else batch.last_keys
        first_keys = attention.first_keys(batch.positions[rows]) if attention.window or attention.chunk else None
        tables = batch.table_starts[rows], batch.pages, batch.step.page_size
        scale, soft_cap = attention.softmax_scale, attention.soft_cap or 0.0
        return Plan(last[rows], *tables, first_keys, scale, self._share_prefixes, soft_cap)

    def write_kv(
        self,
        cache: Cache,
        qkv: Floats,
        batch: Batch,
        rope: Floats,
        norms: Sequence[native.Norm] | None = None,
        value_norm: native.Norm | None = None,
    ) -> Floats:
        query_norm, key_norm = norms or (None, None)
        slots = batch.slots, batch.copy_from, batch.copy_to
        self._kernels.write_cache(cache.memory, qkv, rope, *slots, query_norm, key_norm, value_norm)
        return qkv[:, : -2 * cache.spec.kv_heads * cache.spec.head_size]

    def rotate_queries(self, cache: Cache, queries: Floats, rope: Floats, norm: native.Norm | None = None) -> Floats:
        self._kernels.rotate(queries, cache.spec.head_size, rope, norm)
        return queries

    def write_latent(
        self, cache: Cache, latent: Floats, absorbed: Floats, rope_parts: Sequence[Floats], batch: Batch, rope: Floats
    ) -> Floats:
        rows, tokens = cache.latent_rows, len(latent)
        assert rows is not None
        first, second = np.split(np.hstack(rope_parts).reshape(tokens, -1, rope.shape[1]), 2, 2)
        cosines, sines = np.split(rope[:, None], 2, 2)
        with np.errstate(all="ignore"):  # a row that is not finite fails later, by itself
            rotated = np.concatenate([first * cosines - second * sines, second * cosines + first * sines], 2)
            sources = latent.astype(rows.dtype, copy=False), rotated[:, -1].astype(rows.dtype, copy=False)
        self._kernels.write_latent(*sources, rows[None], batch.slots)
        rows[batch.copy_to] = rows[batch.copy_from]
        return np.concatenate([absorbed.reshape(tokens, -1, latent.shape[1]), rotated[:, :-1]], 2).reshape(tokens, -1)

    def attend(self, cache: Cache, queries: Floats, plan: Plan, sinks: Floats | None = None) -> Floats:
        return self._kernels.attend(cache.memory, queries, *plan, sinks)

    def _angles(self, batch: Batch, rope: Rope, frequencies: Sequence[float]) -> Floats:
        rates = np.array(frequencies, np.float32)
        if not (batch.step.mrope_positions and any(frequencies)):
            return self._kernels.angles(batch.positions, rates, rope.scale)
        tables = [self._kernels.angles(axis.copy(), rates, rope.scale) for axis in positions_by_axis(batch.step).T]
        return np.asarray(np.choose(rope.axes * 2, tables))
