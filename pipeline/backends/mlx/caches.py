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
from pipeline.backends.specs import CacheSpec
from pipeline.core import machine
from pipeline.core.step import KvRows

FIRST_SLOTS = 4096
# Steps differ in shape, so MLX would otherwise keep freed buffers of every size until memory ran out.
SPARE_BUFFERS_SHARE = 0.1


@dataclass
class MlxPool:
    rows: mx.array
    capacity: int
    # A copy is a read and then a write, so its write waits for the next step: these are the slots, and their rows.
    postponed: tuple[mx.array, mx.array] | None = None

    def grow(self, slots: int) -> None:
        """Hold at least this many slots. MLX fills what it allocates, so the pool doubles as the job needs it."""
        held, *shape = self.rows.shape
        if min(slots, self.capacity) > held:
            wanted = min(self.capacity, max(slots, 2 * held, FIRST_SLOTS))
            self.rows = mx.concatenate([self.rows, mx.zeros((wanted - held, *shape), self.rows.dtype)])
            mx.eval(self.rows)  # so that only one layer is held twice

    def store(self, slots: mx.array, rows: mx.array, copies: Copies) -> None:
        if self.postponed:
            self.rows[self.postponed[0]] = self.postponed[1]
        self.rows[slots] = rows
        self.postponed = (copies[1], self.rows[copies[0]]) if copies else None


class MlxCaches:
    def __init__(self, dtype: str, working_set: int) -> None:
        self.dtype, self._working_set = dtype, working_set
        self.pools: list[MlxPool] = []
        self._running: Sequence[mx.array] = []
        self._limits = ExitStack()

    def slot_bytes(self, spec: CacheSpec) -> int:
        return prod(spec.slot_shape) * int(getattr(mx, self.dtype).size)

    def allocate(self, spec: CacheSpec, slots: int) -> MlxPool:
        if not self.pools:
            self._limit_memory()
        empty = mx.zeros((0, *spec.slot_shape), getattr(mx, self.dtype))
        mx.eval(empty)  # a lazy array belongs to the thread that made it
        self.pools.append(MlxPool(empty, slots))
        return self.pools[-1]

    def read(self, caches: Sequence[MlxPool], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        """This copies at once, since a gather that was still pending would make the next step copy the pool."""
        index = mx.array(list(slots))
        gathered = [cache.rows[index].flatten(1).view(mx.uint8) for cache in caches]
        mx.eval(gathered)
        layers = [np.array(layer) for layer in gathered]
        return lambda: layers

    def stage(self, rows: KvRows) -> KvRows:
        return rows  # MLX's streams belong to threads, and the device reads the host's memory

    def load(self, cache: MlxPool, batch: Batch, staged: KvRows) -> None:
        cache.store(batch.load_slots, mx.array(staged).view(cache.rows.dtype).reshape(-1, *cache.rows.shape[1:]), None)

    def launch(self, results: Sequence[mx.array]) -> None:
        """Start to compute a step's results and its writes to the pools, once the step before has ended."""
        mx.synchronize()
        mx.async_eval(list(results), [array for pool in self.pools for array in (pool.rows, *(pool.postponed or ()))])
        self._running = results

    def close(self) -> None:
        with self._limits:
            mx.eval(list(self._running))
            self.pools, self._running = [], []

    def _limit_memory(self) -> None:
        """MLX's limits belong to the whole process, so `close` puts them back."""
        if self._working_set:  # wired memory is never swapped out or compressed between steps
            self._limits.callback(mx.set_wired_limit, mx.set_wired_limit(self._working_set))
        spare = int((self._working_set or machine.free_memory()) * SPARE_BUFFERS_SHARE)
        self._limits.callback(mx.set_cache_limit, mx.set_cache_limit(spare))
