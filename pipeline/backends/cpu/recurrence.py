"""The CPU's recurrent layers. They run token by token, so no edge between spans or steps can change a bit."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np
import prefold_native as native
from torch import Tensor

from pipeline.backends.cpu.attention import Integers
from pipeline.backends.host_sampling import Floats
from pipeline.backends.recurrence import L2_EPSILON, Convolution, Scan, StateSpec
from pipeline.core.step import NO_STATE, StateRows, Step

Qkv = tuple[Floats, Floats, Floats]


class Pool(NamedTuple):
    """Arrays with a row for each slot. The last two are columns of the first."""

    rows: Floats
    history: Floats
    matrices: Floats


class CpuRecurrence:
    """`Recurrence` on the CPU. A plan is the step's spans, as an array."""

    slot_copies = 1

    def __init__(self, kernels: native.Device) -> None:
        self._kernels = kernels
        self.pools: list[Floats] = []
        self._resident = {NO_STATE}  # the slots that have their memory

    def allocate(self, spec: StateSpec, slots: int) -> Pool:
        rows, history = native.zeros(slots, spec.slot_bytes // 4), prod(spec.shapes[0])
        self.pools.append(rows)
        return Pool(rows, rows[:, :history], rows[:, history:])

    def read(self, pools: Sequence[Pool], slot: int) -> Callable[[], StateRows]:
        rows = [pool.rows[slot].view(np.uint8).copy() for pool in pools]
        return lambda: rows

    def write(self, pools: Sequence[Pool], slot: int, rows: StateRows) -> None:
        for pool, row in zip(pools, rows, strict=True):
            pool.rows[slot].view(np.uint8)[:] = row

    def constants(self, weight: Tensor) -> Floats:
        return weight.float().contiguous().numpy()

    def expect_layer(self, spec: StateSpec, columns: int, mix: Callable[[Any, Any, Any], Any]) -> None:
        pass

    def plan(self, step: Step) -> Integers:
        if fresh := {span.target for span in step.recurrent_spans} - self._resident:
            self._kernels.touch_rows(self.pools, np.array(sorted(fresh), np.int32))
            self._resident |= fresh
        return np.array(step.recurrent_spans, np.int32)

    def convolve(
        self,
        pool: Pool,
        x: Floats,
        convolution: Convolution,
        plan: Integers,
        gates: tuple[Floats, Floats] | None = None,
    ) -> Floats:
        self._kernels.convolve(pool.history, plan, x, *convolution, gates)
        return x

    def gated_delta(
        self, pool: Pool, qkv: Qkv, steps: Floats, strengths: Floats, gate: Floats, scan: Scan, plan: Integers
    ) -> Floats:
        return self._kernels.gated_delta(pool.matrices, plan, (*qkv, steps, gate), scan, strengths, L2_EPSILON)

    def mamba2(
        self, pool: Pool, qkv: Qkv, steps: Floats, skip: Floats, gate: Floats, scan: Scan, plan: Integers
    ) -> Floats:
        return self._kernels.mamba2(pool.matrices, plan, (*qkv, steps, gate), scan, skip)
