"""Recurrent states as MLX arrays, and MLX's own delta rule.

A step reads a state before it writes it, and MLX would copy the whole pool for such a write (see `caches`). So a step's
last states wait beside the pool, and the next step writes them before it reads.
"""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import mlx.core as mx
import numpy as np

from pipeline.backends.device.recurrence import DeviceRecurrence, Pool, Qkv
from pipeline.backends.device.waves import Waves
from pipeline.backends.mlx.arrays import MlxArrays
from pipeline.backends.recurrence import StateSpec
from pipeline.core.step import StateRows, Step


@dataclass
class MlxStates:
    rows: mx.array
    capacity: int
    postponed: list[tuple[mx.array, mx.array]] = field(default_factory=list)  # slots, and their rows

    def store(self, slots: mx.array, rows: mx.array) -> None:
        self.postponed.append((slots, rows))

    def settle(self, slots: int) -> None:
        """Hold this many slots, and make the postponed writes. MLX fills what it allocates, so the pool doubles."""
        held, *shape = self.rows.shape
        if slots > held:
            self.rows = mx.concatenate([self.rows, mx.zeros((min(self.capacity, max(slots, 2 * held)) - held, *shape))])
            mx.eval(self.rows)  # so that only one layer is held twice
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
        mx.eval([states.rows for states in pool])  # a lazy array belongs to the thread that made it
        self.pools += pool
        return pool

    def read(self, pools: Sequence[list[MlxStates]], slot: int) -> Callable[[], StateRows]:
        """This copies at once, since a gather that was still pending would make the next step copy the pool."""
        mx.synchronize()
        self._settle()
        gathered = [mx.concatenate([states.rows[mx.array([slot])].flatten() for states in pool]) for pool in pools]
        mx.eval(gathered)
        rows = [np.array(row).view(np.uint8) for row in gathered]
        return lambda: rows

    def write(self, pools: Sequence[Pool], slot: int, rows: StateRows) -> None:
        self._used_slots = max(self._used_slots, slot + 1)
        super().write(pools, slot, rows)

    def plan(self, step: Step) -> Waves:
        self._used_slots = max(self._used_slots, *(span.target + 1 for span in step.recurrent_spans))
        self._settle()
        return super().plan(step)

    def launch(self) -> None:
        """Start to compute the states of a step, which its outputs may not need."""
        if self.pools:
            mx.async_eval([(states.rows, states.postponed) for states in self.pools])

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
