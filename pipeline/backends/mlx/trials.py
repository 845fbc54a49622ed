"""Start-up trials: on a GPU, a fast path is used only if it gives the plain path's answer there."""

import logging
from collections.abc import Callable, Hashable

import mlx.core as mx
import numpy as np

from pipeline.errors import first_line

# Shares of the largest result.
TOLERANCES = {"float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
DISAGREES = "its answers differ from the plain path's"


class Trials:
    """Those of one backend. Each runs once, before the first use of its fast path."""

    def __init__(self, are_needed: bool) -> None:
        self.are_needed = are_needed
        self._faults: dict[tuple[str, Hashable], str] = {}

    @property
    def outcomes(self) -> list[tuple[str, Hashable, str]]:
        """The name, shape and fault of each. The fault is empty if it passed."""
        return [(name, shape, fault) for (name, shape), fault in self._faults.items()]

    def passes(self, name: str, shape: Hashable, trial: Callable[[], bool]) -> bool:
        """Whether `name` may serve this shape. The first fault of each name gives a warning."""
        if self.are_needed and (name, shape) not in self._faults:
            fault = _fault(trial)
            if fault and not any(earlier for other, _, earlier in self.outcomes if other == name):
                logging.getLogger("prefold").warning(
                    f"Warning: {name} cannot run: {fault}. A slower path takes its place."
                )
            self._faults[name, shape] = fault
        return not self._faults.get((name, shape))


def _fault(trial: Callable[[], bool]) -> str:
    try:
        return "" if trial() else DISAGREES
    except (RuntimeError, ValueError) as error:  # a kernel that does not build, or arguments that it does not take
        return first_line(error).rstrip(".")


def random_array(rng: np.random.Generator, shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """From NumPy, since a thread that has used `mx.random` can abort the process at its exit."""
    return mx.array(rng.standard_normal(shape, np.float32)).astype(dtype)


def agree(found: mx.array, expected: mx.array) -> mx.array:
    """Whether they are equal but for rounding. NaN agrees with nothing."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return mx.array(False)
    tolerance = TOLERANCES.get(str(found.dtype).removeprefix("mlx.core."), 0.0)
    found, expected = found.astype(mx.float32), expected.astype(mx.float32)
    return mx.all(abs(found - expected) <= tolerance * abs(expected).max())
