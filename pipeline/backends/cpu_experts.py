"""A mixture of experts on our kernels: each expert multiplies all its rows at once."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.protocol import Routing

Floats = NDArray[np.float32]


def mix(x: Floats, logits: Floats, routing: Routing, run: Callable[[int, Floats], Floats]) -> Floats:
    """A row adds its experts in the order of their numbers, so its bits ignore the batch."""
    with np.errstate(all="ignore"):  # a row that is not finite fails by itself
        chosen = np.argsort(-logits, 1, kind="stable")[:, : routing.per_token]
        every = np.exp(logits - logits.max(1, keepdims=True))
        weights = np.take_along_axis(every, chosen, 1)
        weights /= (weights if routing.normalised else every).sum(1, keepdims=True)

        order = np.argsort(chosen, None, kind="stable")
        experts, starts = np.unique(chosen.ravel()[order], return_index=True)
        total = np.zeros_like(x)
        for expert, places in zip(experts.tolist(), np.split(order, starts[1:]), strict=True):
            rows = places // routing.per_token
            total[rows] += run(expert, x[rows]) * weights.ravel()[places, None]
    return total
