"""Paged attention for torch and MLX. It writes the caches itself, and leaves the reading to an `AttentionKernel`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.backends.device.arrays import Array
from pipeline.backends.device.online_softmax import OnlineSoftmaxKernel
from pipeline.backends.device.operations import DeviceOperations, Norm
from pipeline.backends.device.queries import Queries
from pipeline.backends.positions import Selection, in_long_context, in_window_pages, positions_by_axis, selection
from pipeline.backends.specs import Attention, CacheSpec, Rope
from pipeline.core.step import Step

Rotate = Callable[[Array], Array]  # a RoPE table, as the function that applies it to [tokens, heads, size]
Copies = tuple[Array, Array] | None  # the step's `copy_from` and `copy_to`


class AttentionKernel(Protocol):
    """One way to compute attention over a paged KV cache. A new kernel implements these three methods."""

    def computes(self, attention: Attention) -> bool:
        """Whether it has every feature of this attention. If not, it is never given such a layer."""

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Any:
        """Plan on the host and upload, once for all layers alike. With `share`, read a common prefix only once."""

    def attend(self, pool: Array, queries: Array, plan: Any, sinks: Array | None = None) -> Array:
        """From [tokens, heads, size] to the same shape. The keys' scores are divided by the root of the size."""


class Pool(Protocol):
    """One layer's cache."""

    rows: Array  # [slots, *CacheSpec.slot_shape]. A KV slot has all its keys, and then all its values

    def store(self, slots: Array, rows: Array, copies: Copies) -> None: ...


@dataclass
class Batch:
    step: Step
    queries: Queries
    slots: Array
    load_slots: Array  # None if the step loads nothing
    copies: Copies
    finite: list[Array] = field(default_factory=list)  # for each layer, whether each token's KV was finite


class Plan(NamedTuple):
    attention: Attention
    kernel: AttentionKernel
    kernel_plan: Any


class DeviceAttention(ABC):
    def __init__(self, ops: DeviceOperations, cache_dtype: str, share_prefixes: bool, kernel: AttentionKernel) -> None:
        """`kernel` serves any step that it can compute and for which there is no faster one."""
        self._ops, self._xp, self._kernel = ops, ops.xp, kernel
        self._cache_dtype, self._share_prefixes = cache_dtype, share_prefixes
        # Causal only, by the query heads and the cache that each was tested on.
        self.fast_kernels: dict[tuple[int, CacheSpec], AttentionKernel] = {}

    def prepare(self, step: Step) -> Batch:
        def upload(slots: Sequence[int]) -> Array:
            return self._xp.upload(np.array(slots, np.int64))

        load_slots = upload(step.load_slots) if step.load_slots else None
        copies = (upload(step.copy_from), upload(step.copy_to)) if step.copy_to else None
        return Batch(step, Queries.of(step), upload(step.slots), load_slots, copies)

    def prepare_windows(self, batch: Batch) -> Batch:
        return replace(self.prepare(in_window_pages(batch.step)), finite=batch.finite)

    def rope_table(self, batch: Batch, rope: Rope, only: Sequence[int] | None = None) -> Rotate:
        if not rope.frequencies:
            return lambda heads: heads
        xp, rotate, width = self._xp, self._whole_rotation(batch, rope, selection(only)), 2 * len(rope.frequencies)

        def rotate_first_dimensions(heads: Array) -> Array:
            if heads.shape[2] == width:
                return rotate(heads)
            return xp.concatenate([rotate(heads[:, :, :width]), heads[:, :, width:]], 2)

        return rotate_first_dimensions

    def plan(self, batch: Batch, attention: Attention, only: Sequence[int] | None = None) -> Plan:
        queries = batch.queries if only is None else batch.queries.only(np.array(only, np.int64))
        is_causal = attention.causal or not batch.step.bidirectional
        if attention.causal:
            queries = replace(queries, last_keys=queries.positions)
        fast = self.fast_kernels.get((attention.heads, attention.cache)) if is_causal else None
        best_first = fast, self._kernel, OnlineSoftmaxKernel(self._xp, self._ops.dtype, attention)
        kernel = next(kernel for kernel in best_first if kernel and kernel.computes(attention))
        return Plan(attention, kernel, kernel.plan(queries, attention, self._share_prefixes))

    def write_kv(
        self,
        cache: Pool,
        qkv: Array,
        batch: Batch,
        rope: Rotate,
        norms: tuple[Norm, Norm] | None = None,
        value_norm: Norm | None = None,
    ) -> Array:
        qkv, kv_heads = qkv.reshape(qkv.shape[0], -1, cache.rows.shape[2]), cache.rows.shape[1] // 2
        heads, qk, values = qkv.shape[1] - 2 * kv_heads, qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if norms:
            qk = self._xp.concatenate([*map(self._ops.normalise, (qk[:, :heads], qk[:, heads:]), norms)], 1)
        if value_norm:
            values = self._ops.normalise(values, value_norm)
        qk = rope(qk)
        self._store(cache, self._xp.concatenate([qk[:, heads:], values], 1), batch)
        return qk[:, :heads]

    def rotate_queries(self, cache: Pool, queries: Array, rope: Rotate, norm: Norm | None = None) -> Array:
        queries = queries.reshape(queries.shape[0], -1, cache.rows.shape[2])
        return rope(self._ops.normalise(queries, norm) if norm else queries)

    def write_latent(
        self, cache: Pool, latent: Array, absorbed: Array, rope_parts: Sequence[Array], batch: Batch, rope: Rotate
    ) -> Array:
        xp, (tokens, rank) = self._xp, latent.shape
        rotated = rope(xp.concatenate([*rope_parts], 1).reshape(tokens, -1, cache.rows.shape[2] - rank))
        self._store(cache, xp.concatenate([latent[:, None], rotated[:, -1:]], 2), batch)
        return xp.concatenate([absorbed.reshape(tokens, -1, rank), rotated[:, :-1]], 2)

    def attend(self, cache: Pool, queries: Array, plan: Plan, sinks: Array | None = None) -> Array:
        attention, size = plan.attention, plan.attention.cache.head_size
        queries = queries.reshape(queries.shape[0], attention.heads, size)
        if attention.scale and not isinstance(plan.kernel, OnlineSoftmaxKernel):  # which applies the scale itself
            queries = queries * (attention.scale * size**0.5)
        return plan.kernel.attend(cache.rows, queries, plan.kernel_plan, sinks).reshape(queries.shape[0], -1)

    def _whole_rotation(self, batch: Batch, rope: Rope, tokens: Selection) -> Rotate:
        """The rotation of heads that have just two dimensions for each frequency."""
        xp, step = self._xp, batch.step
        by_axis = step.mrope_positions and any(rope.frequencies)
        columns = positions_by_axis(step)[:, rope.axes] if by_axis else batch.queries.positions[:, None]
        positions = xp.upload(columns[tokens])
        short = self._rotation(positions, rope)
        if not (rope.long_frequencies and step.long_context):
            return short
        long = self._rotation(positions, replace(rope, frequencies=rope.long_frequencies))
        is_long = xp.upload(in_long_context(step)[tokens][:, None, None])
        return lambda heads: xp.where(is_long, long(heads), short(heads))

    def _store(self, cache: Pool, rows: Array, batch: Batch) -> None:
        """Store zeros for a token whose KV is not finite, and flag it for `NonFiniteSlots`."""
        rows = self._xp.cast(rows, self._cache_dtype)
        finite = self._xp.fused(_is_finite, rows).reshape(rows.shape[0], 1, -1).all(-1)
        batch.finite.append(finite)
        cache.store(batch.slots, self._xp.where(finite[:, None], rows, 0.0), batch.copies)

    @abstractmethod
    def _rotation(self, positions: Array, rope: Rope) -> Rotate:
        """`positions` has one column, or for multimodal RoPE a column for each frequency."""


def _is_finite(x: Array) -> Array:
    return abs(x) < inf
