"""A mixture of experts on our kernels: each expert multiplies all its rows at once."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.moe_routing import route
from pipeline.backends.protocol import MoeRouting

Floats = NDArray[np.float32]


class _NumPy:
    upload, concatenate, where = staticmethod(np.asarray), staticmethod(np.concatenate), staticmethod(np.where)
    exp = staticmethod(np.exp)

    def max(self, x: Floats) -> Floats:
        return np.asarray(x.max(1, keepdims=True))

    def top(self, x: Floats, count: int) -> NDArray[np.intp]:
        return np.argsort(-x, 1, kind="stable")[:, :count]

    def take(self, x: Floats, indexes: NDArray[np.intp]) -> Floats:
        return np.take_along_axis(x, indexes, 1)


def mix(x: Floats, logits: Floats, routing: MoeRouting, run: Callable[[int, Floats], Floats]) -> Floats:
    """A row adds its experts in the order of their numbers, so its bits ignore the batch."""
    arrays: Any = _NumPy()
    with np.errstate(all="ignore"):  # a row that is not finite fails by itself
        chosen, weights = route(arrays, logits, routing)
        order = np.argsort(chosen, None, kind="stable")
        experts, starts = np.unique(chosen.ravel()[order], return_index=True)
        total = np.zeros_like(x)
        for expert, places in zip(experts.tolist(), np.split(order, starts[1:]), strict=True):
            rows, weight = places // chosen.shape[1], weights.ravel()[places, None]
            total[rows] += run(expert, x[rows] * weight) if routing.weighs_inputs else run(expert, x[rows]) * weight
    return total
