"""Start-up trials of the MLX backend, which only a GPU needs."""

from collections.abc import Hashable

import mlx.core as mx
import numpy as np

from pipeline.backends.device.trials import DISAGREES, DeviceTrials, Trial
from pipeline.errors import first_line

# Shares of the largest result.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}


class Trials(DeviceTrials):
    def __init__(self, are_needed: bool) -> None:
        super().__init__()
        self.are_needed = are_needed

    def passes(self, name: str, shape: Hashable, trial: Trial) -> bool:
        return not self.are_needed or super().passes(name, shape, trial)

    def _run(self, name: str, trial: Trial) -> str:
        try:
            return "" if trial() else DISAGREES
        except (RuntimeError, ValueError) as error:  # a kernel that does not build, or arguments that it does not take
            return first_line(error).rstrip(".")


def random_array(rng: np.random.Generator, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """Random numbers from NumPy, since a thread that has used `mx.random` can abort the process at its exit."""
    return mx.array(rng.standard_normal(shape, np.float32)).astype(dtype)


def agree(found: mx.array, expected: mx.array) -> mx.array:
    """Whether they are equal but for rounding. NaN agrees with nothing."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return mx.array(False)
    tolerance = TOLERANCES.get(str(found.dtype).removeprefix("mlx.core."), 0.0)
    found, expected = found.astype(mx.float32), expected.astype(mx.float32)
    return mx.all(abs(found - expected) <= tolerance * abs(expected).max())
