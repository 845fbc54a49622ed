"""Which experts a token goes to, for every backend."""

from math import inf
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.protocol import MoeRouting

Array = Any


class RoutingArrays(Protocol):
    """The part of `device.arrays.Arrays` that routing needs."""

    def upload(self, values: NDArray[Any]) -> Array: ...

    def concatenate(self, parts: list[Array], axis: int) -> Array: ...

    def where(self, condition: Array, yes: Array, no: Array) -> Array: ...

    def exp(self, x: Array) -> Array: ...

    def max(self, x: Array) -> Array: ...

    def top(self, x: Array, count: int) -> Array: ...

    def take(self, x: Array, indexes: Array) -> Array: ...


def route(xp: RoutingArrays, logits: Array, routing: MoeRouting) -> tuple[Array, Array]:
    """From float32 logits, each row's experts and their weights. Shared experts are numbered after the routed ones."""
    rows, experts = logits.shape
    if routing.sigmoid:
        scores = 1 / (1 + xp.exp(-logits))
    else:
        scores = xp.exp(logits - xp.max(logits))
        scores = scores / scores.sum(1)[:, None]
    merit = scores + xp.upload(np.array(routing.bias, np.float32)) if routing.bias else logits
    chosen = xp.top(_in_best_groups(xp, merit, routing) if routing.groups > 1 else merit, routing.per_token)
    weights = xp.take(scores, chosen)
    weights = (weights / (weights.sum(1)[:, None] + 1e-20) if routing.normalised else weights) * routing.scale
    if not routing.shared:
        return chosen, weights
    shared = np.tile(np.arange(experts, experts + routing.shared), (rows, 1))
    ones = np.ones(shared.shape, np.float32)
    return xp.concatenate([chosen, xp.upload(shared)], 1), xp.concatenate([weights, xp.upload(ones)], 1)


def _in_best_groups(xp: RoutingArrays, merit: Array, routing: MoeRouting) -> Array:
    rows, experts = merit.shape
    members = merit.reshape(rows * routing.groups, -1)
    of_groups = xp.take(members, xp.top(members, routing.group_leaders)).sum(1).reshape(rows, -1)
    group_of = xp.upload(np.arange(experts) // members.shape[1])
    is_kept = (xp.top(of_groups, routing.kept_groups)[:, :, None] == group_of).sum(1) > 0
    return xp.where(is_kept, merit, -inf)
