"""Takes tokens to the ranks that hold their experts, and the results back, by all-to-all.

A token goes once to a rank, however many of its experts are there, and comes back as their weighted sum.
"""

from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from pipeline.backends.device.operations import Experts
from pipeline.backends.specs import Activation, Expert, ExpertBiases, MoeRouting
from pipeline.backends.torch.group import Group

if TYPE_CHECKING:  # a job on another backend should not pay for this import
    from pipeline.backends.torch.backend import TorchBackend

ELSEWHERE = -1  # in place of an expert that the receiving rank does not hold


def share_of(experts: int, rank: int, ranks: int) -> range:
    """The experts that a rank holds. The first ranks get the remainder.

    So rank 0, by whose free memory the caches are sized, never has more room than another rank.
    """
    size, extra = divmod(experts, ranks)
    return range(rank * size + min(rank, extra), (rank + 1) * size + min(rank + 1, extra))


class Tokens(NamedTuple):
    """What travels to a rank, with a row for each token."""

    x: Tensor
    picked: Tensor  # by that rank's own numbers for its experts
    weights: Tensor

    def packed(self) -> Tensor:
        """The three tensors as rows of bytes, so that one all-to-all sends them all."""
        return torch.cat([part.contiguous().view(torch.uint8) for part in self], -1)

    def unpacked(self, rows: Tensor) -> "Tokens":
        """The inverse of `packed`, for rows with the same shapes and dtypes as these tokens."""
        parts = rows.split([part.shape[-1] * part.itemsize for part in self], -1)
        copies = (part.clone(memory_format=torch.contiguous_format) for part in parts)  # which are aligned
        return Tokens(*(copy.view(like.dtype) for copy, like in zip(copies, self, strict=True)))


class Layer(NamedTuple):
    held: Experts  # this rank's routed experts, and then the shared ones
    numbers: Tensor  # [ranks, experts]: each rank's own number for an expert, or `ELSEWHERE`
    no_tokens: Tokens  # what a rank without rows gives it


class ExpertExchange:
    """One rank's side of every MoE layer. All ranks must go through the same layers in the same order."""

    group: Group  # once it has joined

    def __init__(self, backend: "TorchBackend", rank: int, ranks: int) -> None:
        self.layers: list[Layer] = []
        self._backend, self._rank, self._ranks = backend, rank, ranks
        self._capacity: int | None = None
        self._layers_done = 0

    def share_of(self, experts: int) -> range:
        return share_of(experts, self._rank, self._ranks)

    def load(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation,
        biases: ExpertBiases | None,
    ) -> Experts:
        """As `WeightLoader.experts`, but `weights` and `biases` have only this rank's share of the routed experts."""
        loader, xp, (count, hidden) = self._backend.weights, self._backend.ops.xp, router.shape
        own = self.share_of(count)
        # Only the start-up trial routes among the held experts alone.
        among_own = MoeRouting(
            min(routing.per_token, len(own)), False, shared=routing.shared, weighs_inputs=routing.weighs_inputs
        )
        held = loader.share_of_experts(router[own.start : own.stop], weights, among_own, activation, biases)
        x, picks = (torch.empty(0, width, device=xp.device) for width in (hidden, routing.per_token + routing.shared))
        no_tokens = Tokens(xp.cast(x, self._backend.dtype), picks.int(), picks.float())
        layer = Layer(held, xp.upload(self._numbers(count, routing.shared)), no_tokens)
        self.layers.append(layer)
        matrix, whole_router = loader.router(router, routing)
        return held._replace(router_matrix=matrix, router=whole_router, kernel=partial(self._kernel, layer))

    def join(self, store: Any) -> Group:
        self.group = Group(store, self._rank, self._ranks, self._backend.has_own_memory)
        return self.group

    def begin_step(self, capacity: int | None) -> None:
        """Begin a step. With a `capacity`, every exchange is padded to that many rows, so the host never waits."""
        self._capacity, self._layers_done = capacity, 0

    def end_step(self) -> None:
        """Serve the other ranks in the layers that this rank's own step did not run.

        Those are all the layers if it has no rows, and the layers after the last cache write if it wants no outputs.
        """
        for layer in self.layers[self._layers_done :]:
            self._mix(layer, layer.no_tokens)

    def _numbers(self, experts: int, shared: int) -> NDArray[np.int32]:
        numbers = np.full((self._ranks, experts + shared), ELSEWHERE, np.int32)
        for rank in range(self._ranks):
            share = share_of(experts, rank, self._ranks)
            numbers[rank, share.start : share.stop] = np.arange(len(share))
        numbers[self._rank, experts:] = len(self.share_of(experts)) + np.arange(shared)  # every rank has its own copy
        return numbers

    def _kernel(self, layer: Layer, x: Tensor, _: Experts, picked: Tensor, weights: Tensor) -> Tensor:
        return self._mix(layer, Tokens(x, picked, weights))

    def _mix(self, layer: Layer, tokens: Tokens) -> Tensor:
        self._layers_done += 1
        addressed = tokens._replace(picked=layer.numbers[:, tokens.picked])  # it has the picks for each rank
        if self._capacity is None:
            return self._exchange_exactly(layer, addressed)
        return self._exchange_padded(layer, addressed, self._capacity)

    def _exchange_exactly(self, layer: Layer, tokens: Tokens) -> Tensor:
        """Send each token only to the ranks that it needs. The host waits to learn how many those are."""
        x, picked, weights = tokens
        is_needed = (picked != ELSEWHERE).any(2)
        counts = is_needed.sum(1)
        sent, received = torch.stack([counts, self.group.all_to_all(counts)]).tolist()
        ranks, rows = is_needed.nonzero_static(size=sum(sent)).unbind(1)
        packed = Tokens(x[rows], picked[ranks, rows], weights[rows]).packed()
        # A token comes only if it has a pick here, so more of the picks are real than in a fixed exchange.
        chance_to_come = 1 - (1 - 1 / self._ranks) ** picked.shape[2]
        results = self._serve(layer, self.group.all_to_all(packed, sent, received), 1 / self._ranks / chance_to_come)
        results = self.group.all_to_all(results, received, sent)
        total = torch.zeros_like(x, dtype=torch.float32)
        for own_rows, part in zip(rows.split(sent), results.split(sent), strict=True):
            total.index_add_(0, own_rows, part.float())  # a rank at a time, so that the order of a sum is fixed
        return total.to(x.dtype)

    def _exchange_padded(self, layer: Layer, tokens: Tokens, capacity: int) -> Tensor:
        """Send every token to every rank. Padding, and tokens with no expert on a rank, cost it no matrix product."""
        (x, picked, weights), ranks = tokens, self._ranks
        padding = 0, 0, 0, capacity - len(x)
        inputs, weights = (pad(part, padding).expand(ranks, -1, -1) for part in (x, weights))
        packed = Tokens(inputs, pad(picked, padding, value=ELSEWHERE), weights).packed().flatten(0, 1)
        results = self.group.all_to_all(self._serve(layer, self.group.all_to_all(packed), 1 / ranks))
        return results.view(ranks, capacity, -1)[:, : len(x)].sum(0)

    def _serve(self, layer: Layer, packed: Tensor, real_picks: float) -> Tensor:
        """For each token that has come, the weighted sum of its experts on this rank."""
        if not len(packed):
            return layer.no_tokens.x
        x, picked, weights = layer.no_tokens.unpacked(packed)
        picked = picked.masked_fill(picked == ELSEWHERE, layer.held.router.count)
        results: Tensor = self._backend.ops.mix_experts(x, layer.held._replace(real_picks=real_picks), picked, weights)
        return results
