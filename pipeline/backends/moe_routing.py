"""Picks each token's experts and their weights, the same way on every backend."""

from math import inf

import numpy as np

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.specs import MoeRouting


class Router:
    """One layer's routing. Its constants are uploaded once, so that a forward pass uploads nothing."""

    def __init__(self, xp: Arrays, routing: MoeRouting, experts: int) -> None:
        """`experts` counts the shared experts, which are numbered after the routed ones."""
        self.routing, self.count, self._xp, routed = routing, experts, xp, experts - routing.shared
        self._bias, self._logit_bias, self._expert_scales = (
            xp.upload(np.array(values, np.float32)) if values else None
            for values in (routing.bias, routing.logit_bias, routing.expert_scales)
        )
        self._group_of = xp.upload(np.arange(routed) // (routed // routing.groups))
        self._shared = xp.upload(np.arange(routed, experts)) if routing.shared else None
        self._one = xp.upload(np.ones(1, np.float32))

    def route(self, logits: Array) -> tuple[Array, Array]:
        """From float32 logits, each row's experts and their weights."""
        xp, routing = self._xp, self.routing
        if self._logit_bias is not None:
            logits = logits + self._logit_bias
        if routing.sigmoid:
            scores = 1 / (1 + xp.exp(-logits))
        else:
            scores = xp.exp(logits - xp.max(logits))
            scores = scores / scores.sum(1)[:, None]
        merit = logits if self._bias is None else scores + self._bias
        picked = xp.top(self._in_best_groups(merit) if routing.groups > 1 else merit, routing.per_token)
        weights = xp.take(scores, picked)
        if routing.normalised:
            weights = weights / (weights.sum(1)[:, None] + routing.epsilon)
        weights = weights * routing.scale
        if self._expert_scales is not None:
            weights = weights * self._expert_scales[picked]
        if self._shared is None:
            return picked, weights
        shared, ones = (xp.broadcast_to(row, (logits.shape[0], routing.shared)) for row in (self._shared, self._one))
        return xp.concatenate([picked, shared], 1), xp.concatenate([weights, ones], 1)

    def _in_best_groups(self, merit: Array) -> Array:
        xp, routing, rows = self._xp, self.routing, merit.shape[0]
        members = merit.reshape(rows * routing.groups, -1)
        group_scores = xp.take(members, xp.top(members, routing.group_leaders)).sum(1).reshape(rows, -1)
        is_kept = (xp.top(group_scores, routing.kept_groups)[:, :, None] == self._group_of).sum(1) > 0
        return xp.where(is_kept, merit, -inf)
