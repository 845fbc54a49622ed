"""Paged attention for torch and MLX. It writes the caches itself, and leaves the reading to an `AttentionKernel`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple, Protocol

import numpy as np

from pipeline.backends.device.arrays import Array
from pipeline.backends.device.mla import MlaKernel
from pipeline.backends.device.operations import DeviceOperations, Norm
from pipeline.backends.device.queries import Queries
from pipeline.backends.positions import positions_by_axis
from pipeline.backends.specs import Attention, CacheSpec, LatentCacheSpec, Rope
from pipeline.core.step import Step

Rotate = Callable[[Array], Array]  # a RoPE table, as the function that applies it to [tokens, heads, size]
Copies = tuple[Array, Array] | None  # the step's `copy_from` and `copy_to`


class AttentionKernel(Protocol):
    """One way to compute attention over a paged KV cache. A new kernel implements these two methods."""

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Any:
        """Plan on the host and upload, once for all layers alike. With `share`, read a common prefix only once."""

    def attend(self, pool: Array, queries: Array, plan: Any) -> Array:
        """From [tokens, heads, size] to the same shape. Scores are divided by the root of the size."""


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
        """`kernel` serves any step for which there is no faster one."""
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

    def rope_table(self, batch: Batch, rope: Rope) -> Rotate:
        step = batch.step
        positions = positions_by_axis(step)[:, rope.axes] if step.mrope_positions else batch.queries.positions[:, None]
        return self._rotation(self._xp.upload(positions), rope)

    def plan(self, batch: Batch, attention: Attention, only: Sequence[int] | None = None) -> Plan:
        queries = batch.queries if only is None else batch.queries.only(np.array(only, np.int64))
        kernel = self._kernel
        if isinstance(attention.cache, LatentCacheSpec):
            kernel = MlaKernel(self._xp, self._ops.dtype, attention.cache.rank, attention.softmax_scale)
        elif not batch.step.bidirectional:
            kernel = self.fast_kernels.get((attention.heads, attention.cache), kernel)
        return Plan(attention, kernel, kernel.plan(queries, attention, self._share_prefixes))

    def write_kv(
        self, cache: Pool, qkv: Array, batch: Batch, rope: Rotate, norms: tuple[Norm, Norm] | None = None
    ) -> Array:
        qkv, kv_heads = qkv.reshape(qkv.shape[0], -1, cache.rows.shape[2]), cache.rows.shape[1] // 2
        heads, qk, values = qkv.shape[1] - 2 * kv_heads, qkv[:, :-kv_heads], qkv[:, -kv_heads:]
        if norms:
            qk = self._xp.concatenate([*map(self._ops.normalise, (qk[:, :heads], qk[:, heads:]), norms)], 1)
        qk = rope(qk)
        self._store(cache, self._xp.concatenate([qk[:, heads:], values], 1), batch)
        return qk[:, :heads]

    def write_latent(
        self, cache: Pool, latent: Array, absorbed: Array, rope_parts: Sequence[Array], batch: Batch, rope: Rotate
    ) -> Array:
        xp, (tokens, rank) = self._xp, latent.shape
        rotated = rope(xp.concatenate([*rope_parts], 1).reshape(tokens, -1, cache.rows.shape[2] - rank))
        self._store(cache, xp.concatenate([latent[:, None], rotated[:, -1:]], 2), batch)
        return xp.concatenate([absorbed.reshape(tokens, -1, rank), rotated[:, :-1]], 2)

    def attend(self, cache: Pool, queries: Array, plan: Plan) -> Array:
        attention, size = plan.attention, plan.attention.cache.head_size
        queries = queries.reshape(queries.shape[0], attention.heads, size)
        if attention.scale and not isinstance(plan.kernel, MlaKernel):  # which applies the scale itself, in float32
            queries = queries * (attention.scale * size**0.5)
        return plan.kernel.attend(cache.rows, queries, plan.kernel_plan).reshape(queries.shape[0], -1)

    def _store(self, cache: Pool, rows: Array, batch: Batch) -> None:
        """Store zeros for a token whose KV is not finite, and flag it for `NonFiniteSlots`."""
        rows = self._xp.cast(rows, self._cache_dtype)
        finite = (abs(rows) < inf).reshape(rows.shape[0], 1, -1).all(-1)
        batch.finite.append(finite)
        cache.store(batch.slots, self._xp.where(finite[:, None], rows, 0.0), batch.copies)

    @abstractmethod
    def _rotation(self, positions: Array, rope: Rope) -> Rotate:
        """`positions` has one column, or for multimodal RoPE a column for each frequency."""
