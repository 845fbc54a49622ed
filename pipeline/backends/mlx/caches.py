"""The layers' caches as MLX arrays, which MLX updates in place only while nothing else holds their buffers.

A gather holds the buffer until the device has run it. So within a step every write comes before every read, and a
step starts only when the one before it has ended. Otherwise each write would copy the whole pool.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod

import mlx.core as mx
import numpy as np

from pipeline.backends.device.attention import Batch, Copies
from pipeline.backends.mlx.stream import evaluate
from pipeline.backends.specs import CacheSpec
from pipeline.core import machine
from pipeline.core.step import FillRows, KvRows

FIRST_SLOTS = 4096
# Steps differ in shape, so MLX would otherwise keep freed buffers of every size until memory ran out.
SPARE_BUFFERS_SHARE = 0.1
# A layer's pool is held twice while it grows. Past this size the host waits for each, so that only one is.
LARGE_POOL_BYTES = 64 * 2**20


def grown(rows: mx.array, slots: int) -> mx.array:
    """A pool's rows, and zeros up to this many."""
    larger = mx.concatenate([rows, mx.broadcast_to(mx.array(0, rows.dtype), (slots - len(rows), *rows.shape[1:]))])
    if rows.nbytes > LARGE_POOL_BYTES:
        evaluate(larger)
    return larger


@dataclass
class MlxPool:
    rows: mx.array
    capacity: int
    # A copy is a read and then a write, so its write waits for the next step: these are the slots, and their rows.
    postponed: tuple[mx.array, mx.array] | None = None

    def grow(self, slots: int) -> None:
        """Hold at least this many slots. MLX fills what it allocates, so the pool doubles as the job needs it."""
        if min(slots, self.capacity) > (held := len(self.rows)):
            self.rows = grown(self.rows, min(self.capacity, max(slots, 2 * held, FIRST_SLOTS)))

    def finish_copies(self) -> None:
        if self.postponed:
            self.rows[self.postponed[0]], self.postponed = self.postponed[1], None

    def store(self, slots: mx.array, rows: mx.array, copies: Copies) -> None:
        self.finish_copies()
        self.rows[slots] = rows
        self.postponed = (copies[1], self.rows[copies[0]]) if copies else None


class MlxCaches:
    def __init__(self, dtype: str, working_set: int) -> None:
        self.dtype, self._working_set = dtype, working_set
        self.pools: list[MlxPool] = []
        self._limits = ExitStack()

    def slot_bytes(self, spec: CacheSpec) -> int:
        return prod(spec.slot_shape) * int(getattr(mx, self.dtype).size)

    def allocate(self, spec: CacheSpec, slots: int) -> MlxPool:
        if not self.pools:
            self._limit_memory()
        self.pools.append(MlxPool(mx.zeros((0, *spec.slot_shape), getattr(mx, self.dtype)), slots))
        return self.pools[-1]

    def read(self, caches: Sequence[MlxPool], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        """Copy slots to the host at once, since a pending gather would make the next step copy the whole pool."""
        index = mx.array(list(slots))
        gathered = [cache.rows[index].flatten(1).view(mx.uint8) for cache in caches]
        evaluate(gathered)
        layers = [np.array(layer) for layer in gathered]
        return lambda: layers

    def stage(self, shape: tuple[int, int], fill: FillRows) -> KvRows:
        fill(rows := np.empty(shape, np.uint8))
        return rows  # the device reads the host's memory

    def load(self, cache: MlxPool, batch: Batch, staged: KvRows) -> None:
        cache.store(batch.load_slots, mx.array(staged).view(cache.rows.dtype).reshape(-1, *cache.rows.shape[1:]), None)

    def write_hidden(self, cache: MlxPool, x: mx.array, slots: mx.array, copies: Sequence[mx.array]) -> None:
        cache.store(slots, x[:, None].astype(cache.rows.dtype), (copies[0], copies[1]) if copies else None)

    def read_hidden(self, cache: MlxPool, slots: mx.array, dtype: str) -> mx.array:
        return cache.rows[slots][:, 0].astype(getattr(mx, dtype))

    def writes(self) -> list[mx.array]:
        """What a step must compute, though its outputs may not need it."""
        return [array for pool in self.pools for array in (pool.rows, *(pool.postponed or ()))]

    def close(self) -> None:
        self.pools = []
        self._limits.close()

    def _limit_memory(self) -> None:
        """MLX's limits belong to the whole process, so `close` puts them back."""
        if self._working_set:  # wired memory is never swapped out or compressed between steps
            self._limits.callback(mx.set_wired_limit, mx.set_wired_limit(self._working_set))
        spare = int((self._working_set or machine.free_memory()) * SPARE_BUFFERS_SHARE)
        self._limits.callback(mx.set_cache_limit, mx.set_cache_limit(spare))
