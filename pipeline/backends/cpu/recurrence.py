"""The CPU's recurrent layers. They run token by token, so no edge between spans or steps can change a bit."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import prefold_native as native

from pipeline.backends.host_sampling import Floats
from pipeline.backends.recurrence import StateSpec
from pipeline.core.step import NO_STATE, StateRows

Qkv = tuple[Floats, Floats, Floats]


class Pool(NamedTuple):
    """Arrays with a row for each slot. The last two are columns of the first."""

    rows: Floats
    history: Floats
    matrices: Floats


class CpuRecurrence:
    """A plan here is the step's spans, as an array."""

    def __init__(self, kernels: native.Device) -> None:
        self._kernels = kernels
        self.pools: list[Floats] = []
        self._resident = {NO_STATE}  # the slots that have their memory

    def allocate(self, spec: StateSpec, slots: int) -> Pool:
        rows, history = np.zeros((slots, spec.slot_bytes // 4), np.float32), prod(spec.shapes[0])
        self.pools.append(rows)
        return Pool(rows, rows[:, :history], rows[:, history:])

    def read(self, pools: Sequence[Pool], slot: int) -> Callable[[], StateRows]:
        rows = [pool.rows[slot].view(np.uint8).copy() for pool in pools]
        return lambda: rows

    def write(self, pools: Sequence[Pool], slot: int, rows: StateRows) -> None:
        for pool, row in zip(pools, rows, strict=True):
            pool.rows[slot].view(np.uint8)[:] = row
