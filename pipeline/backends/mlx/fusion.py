"""Compiles runs of elementwise operations, each into one kernel that serves every shape."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from pipeline.backends.mlx.stream import values_of
from pipeline.backends.mlx.trials import Trials, agree, random_array

Elementwise = Callable[..., mx.array]
TRIAL_SIZES = (3, 40)  # two, since a kernel that is built for the first must serve the second


class Fusion:
    def __init__(self, trials: Trials, is_on: bool) -> None:
        self._trials, self.is_on = trials, is_on
        self._kernels: dict[Hashable, Elementwise] = {}

    def __call__(self, function: Elementwise, *arguments: Any) -> mx.array:
        """Arguments that are not arrays are constants of the kernel."""
        if not self.is_on:
            return function(*arguments)
        key = function, *((value.dtype, value.ndim) if isinstance(value, mx.array) else value for value in arguments)
        if key not in self._kernels:
            plain = self._of_arrays(function, arguments)
            compiled = mx.compile(plain, shapeless=True)
            trial = partial(_agrees, compiled, plain, _arrays(arguments))
            passes = self._trials.passes("MLX's compiled arithmetic", (function.__qualname__, *key[1:]), trial)
            self._kernels[key] = compiled if passes else plain
        return self._kernels[key](*_arrays(arguments))

    def _of_arrays(self, function: Elementwise, arguments: tuple[Any, ...]) -> Elementwise:
        """The function with its constants bound. What it fuses itself becomes a part of its own kernel."""
        count = len(arguments)
        constants = {at: one for at, one in enumerate(arguments) if not isinstance(one, mx.array)}

        def bound(*arrays: mx.array) -> mx.array:
            given, self.is_on = iter(arrays), False
            try:
                return function(*(constants[at] if at in constants else next(given) for at in range(count)))
            finally:
                self.is_on = True

        return bound


def _arrays(arguments: tuple[Any, ...]) -> list[mx.array]:
    return [value for value in arguments if isinstance(value, mx.array)]


def _agrees(compiled: Elementwise, plain: Elementwise, like: list[mx.array]) -> bool:
    """Contiguous and strided inputs take different kernels, so both are tried."""
    rng, checks = np.random.default_rng(0), []
    for size in TRIAL_SIZES:
        shapes = [tuple(size if length > 1 else 1 for length in array.shape) for array in like]
        pairs = [random_array(rng, (*shape, 2), array.dtype) for shape, array in zip(shapes, like, strict=True)]
        for inputs in ([pair[..., 0] for pair in pairs], [mx.contiguous(pair[..., 1]) for pair in pairs]):
            checks.append(agree(compiled(*inputs), plain(*inputs)))
    if plain(*inputs).dtype == mx.bool_:  # a test for finite numbers, which a compiler's fast math would remove
        for odd in (np.inf, np.nan):
            spoilt = [inputs[0] * odd, *inputs[1:]]
            checks.append(agree(compiled(*spoilt), plain(*spoilt)))
    return bool(values_of(mx.stack(checks)).all())
