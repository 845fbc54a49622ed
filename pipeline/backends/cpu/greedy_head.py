"""The argmax of a model's logits. A low-precision screen narrows the candidates while that saves time.

The tokens are the same with and without the screen.
"""

import numpy as np
import prefold_native as native
from numpy.typing import NDArray

from pipeline.backends.host_sampling import Floats
from pipeline.core import machine

GRACE_ROWS = 256  # a screen is dropped once it has failed on so many more rows than it has settled


class GreedyHead:
    def __init__(self, kernels: native.Device, matrix: native.Matrix, cache_share: float) -> None:
        """The screen may take half of the free memory that is not the KV cache's share."""
        self._kernels, self._matrix, self._credit = kernels, matrix, GRACE_ROWS
        room = int(machine.free_memory() * (1 - cache_share) / 2)
        # Without vector instructions, bytes are slower to multiply than floats.
        self.screen = None if kernels.instruction_set == "plain" else kernels.screen(matrix, room)

    def argmax(self, x: Floats, norm: native.Norm | None) -> NDArray[np.int32]:
        if self.screen is None:
            return self._kernels.linear_argmax(x, self._matrix, norm)
        tokens, settled = self._kernels.screened_argmax(x, self.screen, norm)
        self._credit += settled - (len(x) - settled)
        if self._credit < 0:
            self.screen = None
        return tokens
