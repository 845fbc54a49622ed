"""One rank's part of a tensor-parallel model: some of the heads, and some of the columns of every MLP and expert."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from pipeline.backends.device.attention import Batch as DeviceBatch
from pipeline.backends.protocols import Activations, Backend, Batch, Buffer, Norm
from pipeline.backends.quantised.blocks import QuantisedBlocks, Weight, narrow, split
from pipeline.backends.specs import KvCacheSpec
from pipeline.backends.torch.group import Group
from pipeline.core.step import PendingOutputs
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.decoder import Decoder, Layer
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.mlp import MlpSpec
from pipeline.models.layers.moe import MoeSpec
from pipeline.models.layers.parts import FeedForwardSpec, Linear, MixerSpec
from pipeline.models.loading.weights import Weights

# These come before an all-reduce, so only one rank may add them.
SUMMED_BIASES = ("o_proj.bias", "down_proj.bias", "down_proj_bias")


def divided(whole: Architecture, ranks: int) -> Architecture:
    """The architecture of one rank. With fewer KV heads than ranks, several ranks hold the same one."""

    def part(count: int, name: str) -> int:
        if count % ranks:
            raise Refusal(f"hardware.tensor_parallel={ranks} must divide the model's {count} {name}.")
        return count // ranks

    def divide_mixer(spec: MixerSpec) -> AttentionSpec:
        if not isinstance(spec, AttentionSpec):
            raise _unsupported("recurrent layers")
        heads, cache = part(spec.attention.heads, "heads"), spec.attention.cache
        if isinstance(cache, KvCacheSpec):
            may_repeat = ranks % cache.kv_heads == 0 and len(whole.names.qkv) > 1  # a fused matrix is cut evenly
            cache = replace(cache, kv_heads=1 if may_repeat else part(cache.kv_heads, "key heads"))
        return replace(spec, attention=replace(spec.attention, heads=heads, cache=cache))

    def divide_mlp(spec: MlpSpec) -> MlpSpec:
        return replace(spec, size=part(spec.size, "columns of an MLP"))

    def divide_feed_forward(spec: FeedForwardSpec) -> FeedForwardSpec:
        if isinstance(spec, MlpSpec):
            return divide_mlp(spec)
        if not isinstance(spec, MoeSpec):
            raise _unsupported("an MLP and experts that are normalised apart")
        shared = replace(spec.shared, mlp=divide_mlp(spec.shared.mlp)) if spec.shared else None
        return replace(spec, size=part(spec.size, "columns of an expert"), shared=shared)

    if whole.per_layer_embeddings:
        raise _unsupported("per-layer embeddings")
    layers = (replace(spec, mixer=divide_mixer(spec.mixer), mlp=divide_feed_forward(spec.mlp)) for spec in whole.layers)
    return replace(whole, layers=tuple(layers))


def _unsupported(feature: str) -> Refusal:
    return Refusal(f"hardware.tensor_parallel does not work with a model that has {feature}. Leave it out.")


class ShardWeights(Weights):
    """Weights that give this rank's part of any tensor that is larger than the shape asked for."""

    def __init__(self, whole: Weights, rank: int, ranks: int) -> None:
        vars(self).update(vars(whole))
        self._rank, self._ranks = rank, ranks

    def _pieces(self, name: str, rows: Sequence[int], shape: tuple[int, ...]) -> list[Weight]:
        if len(rows) == 1:
            return super()._pieces(name, rows, shape)
        wholes = [count * self._ranks for count in rows]
        pieces = split(super()._checked(name, self._stored(name), (sum(wholes), *shape)), wholes)
        return [self._checked(name, piece, (count, *shape)) for piece, count in zip(pieces, rows, strict=True)]

    def _checked(self, name: str, weight: Weight, shape: tuple[int, ...]) -> Weight:
        for axis, (whole, size) in enumerate(zip(weight.shape, shape, strict=False)):
            if whole > size and whole % size == 0 and self._ranks % (parts := whole // size) == 0:
                if axis and isinstance(weight, QuantisedBlocks) and weight.input_order is not None:
                    raise _unsupported("weights quantised in the order of their activations")
                weight = narrow(weight, axis, self._rank * parts // self._ranks * size, size)
                break
        if self._rank and name.endswith(SUMMED_BIASES):
            weight = torch.zeros_like(cast(Tensor, weight))
        return super()._checked(name, weight, shape)


class Shard(Decoder):
    """A rank's decoder, on torch. Only rank 0 has the embeddings and the head. Every rank has the residual stream."""

    group: Group  # once it has joined
    fuses_residual = False  # the all-reduce comes between

    def __init__(self, whole: Architecture, weights: Weights, backend: Backend, rank: int, ranks: int) -> None:
        self._rank, self._ranks, self._leads = rank, ranks, rank == 0
        super().__init__(divided(whole, ranks), ShardWeights(weights, rank, ranks), backend)

    def join(self, store: Any) -> Group:
        with self.backend.active():
            self.group = Group(store, self._rank, self._ranks, self.backend.has_own_memory)
        return self.group

    def start_graphs(self, rows: int, page_size: int) -> str:
        return "the all-reduces of hardware.tensor_parallel are not captured"

    def _load_vocabulary(self, weights: Weights) -> None:
        if self._leads:
            super()._load_vocabulary(weights)
        else:  # the tokens of its steps are all 0, so it adds zeros to the leader's embeddings
            self.embedding = self.backend.weights.table(torch.zeros(1, self.architecture.hidden_size))

    def _all_reduce(self, x: Activations) -> Activations:
        return cast(Activations, self.group.sum(cast(Tensor, x)))

    def _embed(self, batch: Batch, tokens: Buffer) -> Activations:
        return self._all_reduce(super()._embed(batch, tokens))

    def _feed_forward(self, x: Activations, layer: Layer, linear: Linear, deepstack: Activations | None) -> Activations:
        """Only the leader has an encoder's rows, so they join its share of the sum."""
        assert deepstack is None or not (layer.after_mlp or self.architecture.residual_scale)
        return self._add_residual(x, layer.mlp.forward(x, layer.mlp_norm, linear, deepstack), layer.after_mlp)

    def _add_residual(self, x: Activations, y: Activations, norm: Norm | None) -> Activations:
        return super()._add_residual(x, self._all_reduce(y), norm)

    def _submit(self, batch: Batch, x: Activations | None) -> PendingOutputs:
        finite = cast(DeviceBatch, batch).finite  # a row must fail if its KV was not finite on any rank
        finite[:] = [~self.group.any(~torch.cat(finite, 1).all(1, keepdim=True))]  # one shape, whatever its kernels
        return super()._submit(batch, x) if self._leads else list
