"""Recurrent states as MLX arrays, and MLX's own delta rule.

A step reads a state before it writes it, and MLX would copy the whole pool for such a write (see `caches`). So a step's
last states wait beside the pool, and the next step writes them before it reads.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from pipeline.backends.device.arrays import Array
from pipeline.backends.device.recurrence import DeviceRecurrence, Pool, Qkv
from pipeline.backends.device.waves import Waves
from pipeline.backends.mlx.arrays import MlxArrays
from pipeline.backends.mlx.caches import grown
from pipeline.backends.mlx.stream import evaluate
from pipeline.backends.recurrence import L2_EPSILON, Scan, StateSpec
from pipeline.core.step import StateRows, Step


@dataclass
class MlxStates:
    rows: mx.array
    capacity: int
    postponed: list[tuple[mx.array, mx.array]] = field(default_factory=list)  # slots, and their rows

    def store(self, slots: mx.array, rows: mx.array) -> None:
        self.postponed.append((slots, mx.contiguous(rows)))  # a result of its own, as `stream` needs

    def settle(self, slots: int) -> None:
        """Hold this many slots, and make the postponed writes. MLX fills what it allocates, so the pool doubles."""
        if slots > (held := len(self.rows)):
            self.rows = grown(self.rows, min(self.capacity, max(slots, 2 * held)))
        for written, rows in self.postponed:
            self.rows[written] = rows
        self.postponed = []


class MlxRecurrence(DeviceRecurrence):
    slot_copies = 2
    round_spans = sys.maxsize  # a second round would not see what the first has postponed

    def __init__(self, xp: MlxArrays, dtype: str) -> None:
        super().__init__(xp, dtype)
        self.pools: list[MlxStates] = []
        self._used_slots = 0

    def allocate(self, spec: StateSpec, slots: int) -> list[MlxStates]:
        pool = [MlxStates(mx.zeros((0, *shape)), slots) for shape in spec.shapes]
        self.pools += pool
        return pool

    def read(self, pools: Sequence[list[MlxStates]], slot: int) -> Callable[[], StateRows]:
        """Copy a state to the host at once, since a pending gather would make the next step copy the whole pool."""
        self._settle()
        gathered = [mx.concatenate([states.rows[mx.array([slot])].flatten() for states in pool]) for pool in pools]
        evaluate(gathered)
        rows = [np.array(row).view(np.uint8) for row in gathered]
        return lambda: rows

    def write(self, pools: Sequence[Pool], slot: int, rows: StateRows) -> None:
        self._used_slots = max(self._used_slots, slot + 1)
        super().write(pools, slot, rows)

    def plan(self, step: Step) -> Waves:
        self._used_slots = max(self._used_slots, *(span.target + 1 for span in step.recurrent_spans))
        self._settle()
        return super().plan(step)

    def writes(self) -> list[mx.array]:
        """What a step must compute, though its outputs may not need it."""
        return [array for states in self.pools for array in (states.rows, *(rows for _, rows in states.postponed))]

    def _settle(self) -> None:
        for states in self.pools:
            states.settle(self._used_slots)

    def _delta_rule(
        self, states: mx.array, qkv: Qkv, log_decays: mx.array, strengths: mx.array
    ) -> tuple[mx.array, mx.array]:
        results, states = mx.fast.gated_delta_update(*qkv, mx.exp(log_decays[..., 0]), strengths[..., 0], states)
        return results, states

    def _softplus(self, x: mx.array) -> mx.array:
        return mx.logaddexp(x, 0)

    def _of_unit_length(self, x: mx.array) -> Array:
        return mx.fast.rms_norm(x, None, L2_EPSILON / x.shape[-1]) * x.shape[-1] ** -0.5

    def _normalised(self, groups: mx.array, scan: Scan) -> Array:
        return mx.fast.rms_norm(groups, None, scan.norm_epsilon).flatten(1) * scan.norm_weight
