"""One rank's part of a model: some of the heads, and some of the columns of every MLP and expert."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from pipeline.backends.protocol import Activations, Backend, Batch, Matrix, Norm
from pipeline.backends.torch.group import Group
from pipeline.core.step import PendingOutputs, Step
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.decoder import Decoder, Linear
from pipeline.models.layers.moe import Mixed
from pipeline.models.loading.weights import Weights

SUMMED_BIASES = ("o_proj.bias", "down_proj.bias")  # only one rank may add them


def divided(whole: Architecture, ranks: int) -> Architecture:
    """With fewer key heads than ranks, several ranks hold the same one."""

    def part(count: int, name: str) -> int:
        if count % ranks:
            raise Refusal(f"hardware.tensor_parallel={ranks} must divide the model's {count} {name}.")
        return count // ranks

    layers = tuple(
        replace(
            each,
            heads=part(each.heads, "heads"),
            key_heads=part(each.key_heads, "key heads") if ranks % each.key_heads else 1,
        )
        for each in whole.layers
    )
    mixture = whole.mixture and replace(whole.mixture, size=part(whole.mixture.size, "columns of an expert"))
    return replace(whole, layers=layers, mlp_size=part(whole.mlp_size, "columns of an MLP"), mixture=mixture)


class ShardWeights(Weights):
    """A tensor that is larger than the shape asked for gives this rank's part."""

    def __init__(self, whole: Weights, rank: int, ranks: int) -> None:
        vars(self).update(vars(whole))
        self._rank, self._ranks = rank, ranks

    def _checked(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        for axis, (whole, size) in enumerate(zip(tensor.shape, shape, strict=False)):
            if whole > size and whole % size == 0 and self._ranks % (parts := whole // size) == 0:
                tensor = tensor.narrow(axis, self._rank * parts // self._ranks * size, size)
                break
        is_anothers = self._rank and name.endswith(SUMMED_BIASES)
        return super()._checked(name, torch.zeros_like(tensor) if is_anothers else tensor, shape)


class Shard(Decoder):
    """Rank 0 alone has the embeddings and the head. Every rank has all of the residual stream."""

    group: Group  # set once every rank has loaded

    def __init__(self, whole: Architecture, weights: Weights, backend: Backend, rank: int, ranks: int) -> None:
        self._leads = rank == 0
        super().__init__(divided(whole, ranks), ShardWeights(weights, rank, ranks), backend)

    def _load_vocabulary(self) -> None:
        if self._leads:
            super()._load_vocabulary()
        else:  # its steps' tokens are all 0
            self.embedding = self.backend.table(torch.zeros(1, self.architecture.hidden_size))

    def _embed(self, step: Step, batch: Batch) -> Activations:
        return self.group.sum(super()._embed(step, batch))

    def _mixed(self, x: Activations, mlp: Mixed) -> Activations:
        return self.group.sum(super()._mixed(x, mlp))

    def _added(
        self, x: Activations, linear: Linear, inner: Activations, output: Matrix, norm: Norm | None
    ) -> Activations:
        y = self.group.sum(linear(inner, output))
        return x + (y if norm is None else self.backend.normalise(y, norm))

    def _submit(self, step: Step, batch: Any, x: Activations | None) -> PendingOutputs:
        # A row must fail if any rank's keys were not finite.
        batch.finite[:] = [~self.group.any(~torch.cat(batch.finite, 1))]
        return super()._submit(step, batch, x) if self._leads else list
