"""One rank's part of a tensor-parallel model: some of the heads, and some of the columns of every MLP and expert."""

from dataclasses import replace
from typing import cast

import torch
from torch import Tensor

from pipeline.backends.device.attention import Batch as DeviceBatch
from pipeline.backends.protocols import Activations, Backend, Batch, Buffer, Norm
from pipeline.backends.specs import KvCacheSpec
from pipeline.backends.torch.group import Group
from pipeline.core.step import PendingOutputs
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture, LayerSpec, MoeSpec
from pipeline.models.decoder import Decoder
from pipeline.models.loading.weights import Weights

SUMMED_BIASES = ("o_proj.bias", "down_proj.bias")  # these come before an all-reduce, so only one rank may add them


def divided(whole: Architecture, ranks: int) -> Architecture:
    """The architecture of one rank. With fewer KV heads than ranks, several ranks hold the same one."""

    def part(count: int, name: str) -> int:
        if count % ranks:
            raise Refusal(f"hardware.tensor_parallel={ranks} must divide the model's {count} {name}.")
        return count // ranks

    def divide(layer: LayerSpec) -> LayerSpec:
        heads, cache = part(layer.attention.heads, "heads"), layer.attention.cache
        if isinstance(cache, KvCacheSpec):
            cache = replace(cache, kv_heads=part(cache.kv_heads, "key heads") if ranks % cache.kv_heads else 1)
        size = part(layer.mlp.size, "columns of an expert" if isinstance(layer.mlp, MoeSpec) else "columns of an MLP")
        attention = replace(layer.attention, heads=heads, cache=cache)
        return replace(layer, attention=attention, mlp=replace(layer.mlp, size=size))

    return replace(whole, layers=tuple(map(divide, whole.layers)))


class ShardWeights(Weights):
    """Weights that give this rank's part of any tensor that is larger than the shape asked for."""

    def __init__(self, whole: Weights, rank: int, ranks: int) -> None:
        vars(self).update(vars(whole))
        self._rank, self._ranks = rank, ranks

    def _checked(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
        for axis, (whole, size) in enumerate(zip(tensor.shape, shape, strict=False)):
            if whole > size and whole % size == 0 and self._ranks % (parts := whole // size) == 0:
                tensor = tensor.narrow(axis, self._rank * parts // self._ranks * size, size)
                break
        if self._rank and name.endswith(SUMMED_BIASES):
            tensor = torch.zeros_like(tensor)
        return super()._checked(name, tensor, shape)


class Shard(Decoder):
    """A rank's decoder, on torch. Only rank 0 has the embeddings and the head. Every rank has the residual stream."""

    group: Group  # set once every rank has loaded
    fuses_residual = False  # the all-reduce comes between

    def __init__(self, whole: Architecture, weights: Weights, backend: Backend, rank: int, ranks: int) -> None:
        self._leads = rank == 0
        super().__init__(divided(whole, ranks), ShardWeights(weights, rank, ranks), backend)

    def _load_vocabulary(self, weights: Weights) -> None:
        if self._leads:
            super()._load_vocabulary(weights)
        else:  # the tokens of its steps are all 0, so it adds zeros to the leader's embeddings
            self.embedding = self.backend.weights.table(torch.zeros(1, self.architecture.hidden_size))

    def _all_reduce(self, x: Activations) -> Activations:
        return cast(Activations, self.group.sum(cast(Tensor, x)))

    def _embed(self, batch: Batch, tokens: Buffer) -> Activations:
        return self._all_reduce(super()._embed(batch, tokens))

    def _add_residual(self, x: Activations, y: Activations, norm: Norm | None) -> Activations:
        return super()._add_residual(x, self._all_reduce(y), norm)

    def _submit(self, batch: Batch, x: Activations | None) -> PendingOutputs:
        finite = cast(DeviceBatch, batch).finite  # a row must fail if its KV was not finite on any rank
        finite[:] = [~self.group.any(~torch.cat(finite, 1))]
        return super()._submit(batch, x) if self._leads else list
