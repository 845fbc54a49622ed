"""Multi-head latent attention (MLA), in its absorbed form.

Keys and values are never expanded from the cached latent. The matrices that would do so are applied to the queries,
and to attention's result.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.backends.protocols import Activations, Batch, LayerCache, Matrix, Norm, RopeTable
from pipeline.backends.specs import Attention, LatentCacheSpec
from pipeline.models.layers.loader import LayerLoader
from pipeline.models.layers.rope import deinterleave

EPSILON = 1e-6  # of the two inner norms, whatever the config gives the others


@dataclass(frozen=True)
class MlaSpec:
    query_rank: int | None  # None if the queries are not compressed
    nope_size: int  # of the part of a head's query that RoPE leaves alone
    value_size: int
    bias: bool
    interleaved_rope: bool

    def load(self, attention: Attention, loader: LayerLoader) -> "Mla":
        return Mla(self, attention, loader)


class Mla:
    """One layer's projections. `matrix` gives a token's latent, its RoPE key, and its queries or their own latent."""

    def __init__(self, spec: MlaSpec, attention: Attention, loader: LayerLoader) -> None:
        assert isinstance(attention.cache, LatentCacheSpec)
        backend, hidden, get = loader.backend, loader.hidden_size, loader.tensor
        self._backend, self._spec, self._heads, self._cache = backend, spec, attention.heads, attention.cache
        weights, heads, rank, width = backend.weights, attention.heads, attention.cache.rank, attention.cache.head_size

        query_rows = heads * (spec.nope_size + width - rank)
        query_order, cache_order = self._nope_first(torch.arange(query_rows)), self._cache_row(torch.arange(width))
        self._query_up: tuple[Matrix, Norm] | None = None
        if spec.query_rank:
            query = loader.weight("q_a_proj", spec.query_rank, hidden)
            matrix = weights.matrix([loader.weight("q_b_proj", query_rows, spec.query_rank)[query_order]])
            self._query_up = matrix, weights.norm(get("q_a_layernorm.weight", spec.query_rank), EPSILON)
        else:
            query = loader.weight("q_proj", query_rows, hidden)[query_order]
        biases = []
        if spec.bias:
            query_bias = get("q_a_proj.bias", len(query)) if spec.query_rank else torch.zeros(len(query))
            biases = [get("kv_a_proj_with_mqa.bias", width)[cache_order], query_bias]
        self.matrix = weights.matrix([loader.weight("kv_a_proj_with_mqa", width, hidden)[cache_order], query], biases)
        self._norm = weights.norm(get("kv_a_layernorm.weight", rank), EPSILON)

        up = get("kv_b_proj.weight", heads * (spec.nope_size + spec.value_size), rank).unflatten(0, (heads, -1))
        self._into_latent = weights.head_matrices(up[:, : spec.nope_size].transpose(1, 2).contiguous())
        self._out_of_latent = weights.head_matrices(up[:, spec.nope_size :].contiguous())

    def write_cache(
        self, cache: LayerCache, projected: Activations, batch: Batch, rope: RopeTable
    ) -> list[Activations]:
        ops, rank, width = self._backend.ops, self._cache.rank, self._cache.head_size
        latent, key, queries = projected[:, :rank], projected[:, rank:width], projected[:, width:]
        queries = ops.linear(queries, *self._query_up) if self._query_up else queries
        nope = self._heads * self._spec.nope_size
        absorbed, latent = ops.multiply_heads(queries[:, :nope], self._into_latent), ops.normalise(latent, self._norm)
        return [self._backend.attention.write_latent(cache, latent, absorbed, (queries[:, nope:], key), batch, rope)]

    def values(self, attended: Activations) -> Activations:
        return self._backend.ops.multiply_heads(attended, self._out_of_latent)

    def _cache_row(self, weight: Tensor) -> Tensor:
        return torch.cat([weight[: self._cache.rank], self._rope_part(weight[self._cache.rank :])])

    def _nope_first(self, weight: Tensor) -> Tensor:
        """Reorder the queries: every head's part without RoPE, and then every head's part with it."""
        heads, nope = weight.unflatten(0, (self._heads, -1)), self._spec.nope_size
        return torch.cat([heads[:, :nope].flatten(0, 1), self._rope_part(heads[:, nope:].flatten(0, 1))])

    def _rope_part(self, weight: Tensor) -> Tensor:
        return deinterleave(weight, self._cache.head_size - self._cache.rank) if self._spec.interleaved_rope else weight
