"""Recurrent states as torch tensors, and the delta rule as chunked matrix products."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.device.recurrence import DeviceRecurrence, Qkv
from pipeline.backends.device.scan import ChunkedScan, scan_one_token
from pipeline.backends.recurrence import StateSpec
from pipeline.core.step import StateRows


class TorchStates(NamedTuple):
    rows: Tensor

    def store(self, slots: Tensor, rows: Tensor) -> None:
        self.rows.index_copy_(0, slots, rows)


class TorchRecurrence(DeviceRecurrence):
    round_spans = 64

    def allocate(self, spec: StateSpec, slots: int) -> list[TorchStates]:
        # Not zeroed: only slots that were written are read.
        return [TorchStates(self._zero.new_empty((slots, *shape))) for shape in spec.shapes]

    def read(self, pools: Sequence[list[TorchStates]], slot: int) -> Callable[[], StateRows]:
        copied = self._xp.download([torch.cat([states.rows[slot].flatten() for states in pool]) for pool in pools])
        return lambda: [row.view(np.uint8) for row in copied()]

    def _delta_rule(self, states: Tensor, qkv: Qkv, log_decays: Tensor, strengths: Tensor) -> tuple[Tensor, Tensor]:
        queries, keys, values = qkv
        if keys.shape[1] == 1:
            return scan_one_token(states, queries, keys, values, log_decays.exp(), strengths)
        chunks = ChunkedScan(self._xp, queries, keys, log_decays)
        keys, strengths = chunks.keys, chunks.split(strengths)
        # What a token writes depends on the earlier writes of its chunk, which makes a triangular system.
        overlaps = keys @ keys.mT * chunks.between * strengths
        sides = torch.cat([chunks.split(values), keys * chunks.from_start], -1) * strengths
        solved = torch.linalg.solve_triangular(overlaps, sides, upper=False, unitriangular=True)
        return chunks.run(states, *solved.split([values.shape[-1], keys.shape[-1]], -1))

    def _softplus(self, x: Tensor) -> Tensor:
        return torch.nn.functional.softplus(x)
