"""Static buffers: a graph reads fixed addresses, so each step's uploads go where those of the captured step went."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.torch.arrays import EagerStep, TorchArrays

BUFFER_BYTES = 4 * 2**20  # page tables of a million pages
ALIGNMENT = 128  # Triton compiles a kernel again for a pointer that is aligned otherwise


class StaticBuffers:
    """Arrays of a fixed shape are packed into one buffer, and sent in one copy. Each ragged one has a buffer to itself.

    A copy is queued behind the step that is running, so the host may prepare the next step at any time.
    """

    def __init__(self, xp: TorchArrays) -> None:
        self._xp = xp
        self._host, self._packed = np.zeros(BUFFER_BYTES, np.uint8), self._new_buffer()
        self._ragged: list[Tensor] = []
        self._views: dict[Hashable, Tensor] = {}
        self._layout: list[Hashable] = []
        self._packed_bytes = self._ragged_count = 0

    def begin(self) -> None:
        self._layout, self._packed_bytes, self._ragged_count = [], 0, 0

    def add(self, values: NDArray[Any], ragged: bool) -> Tensor:
        """The tensor that will hold `values` once they are sent."""
        start = 0 if ragged else self._packed_bytes
        if (end := start + values.nbytes) > BUFFER_BYTES:
            raise EagerStep("its plan is too large for a graph's buffers")
        content = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if ragged:
            if self._ragged_count == len(self._ragged):
                self._ragged.append(self._new_buffer())
            place: Hashable = self._ragged_count, values.dtype
            buffer = self._ragged[self._ragged_count]
            self._xp.upload_into(buffer[:end], content)
            self._ragged_count += 1
        else:
            place, buffer = (start, values.shape, values.dtype), self._packed
            self._host[start:end] = content
            self._packed_bytes = -(-end // ALIGNMENT) * ALIGNMENT
        if place not in self._views:
            typed = buffer.view(getattr(torch, values.dtype.name))
            self._views[place] = (
                typed if ragged else typed[start // values.itemsize :][: values.size].view(values.shape)
            )
        self._layout.append(place)
        return self._views[place]

    def send(self) -> Hashable:
        """Start the copy. Two steps with equal results have put arrays of the same kinds in the same places."""
        self._xp.upload_into(self._packed[: self._packed_bytes], self._host[: self._packed_bytes])
        return tuple(self._layout)

    def _new_buffer(self) -> Tensor:
        return torch.zeros(BUFFER_BYTES, dtype=torch.uint8, device=self._xp.device)
