"""The usual projections of attention, to queries, keys and values, stacked in one matrix."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from pipeline.backends.protocols import Activations, Batch, LayerCache, Norm, RopeTable
from pipeline.backends.specs import Attention
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.rope import deinterleave


@dataclass(frozen=True)
class QkvSpec:
    bias: bool = False
    qk_norm: Literal["weighted", "unweighted"] | None = None  # an RMS norm of each head's query and key
    interleaved_rope: bool = False  # RoPE rotates adjacent pairs of dimensions, not the two halves
    gated: bool = False  # a gate follows each head's query, and its sigmoid multiplies the head's result
    value_norm: bool = False  # an unweighted RMS norm of each head's value
    keys_as_values: bool = False  # one projection gives both, before their norms and RoPE
    only_queries: bool = False  # the keys and values are another layer's

    def stack(self, attention: Attention, hidden: int, names: WeightNames) -> Stack:
        """The matrix's rows are the queries, the keys, the values, and then any gates."""
        size = attention.cache.head_size
        queries, keys = attention.heads * size * (2 if self.gated else 1), attention.cache.kv_heads * size
        if len(names.qkv) == 1:
            projections: dict[str, int | tuple[int, ...]] = {names.qkv[0]: (queries, keys, keys)}
        else:
            count = 1 if self.only_queries else 2 if self.keys_as_values else 3
            projections = dict(zip(names.qkv[:count], (queries, keys, keys), strict=False))
        is_rearranged = self.interleaved_rope or self.gated or self.keys_as_values
        return Stack(projections, hidden, self.bias, self._order(queries, keys, size) if is_rearranged else None)

    def load(self, attention: Attention, loader: LayerLoader) -> "Qkv":
        return Qkv(self, attention, loader)

    def _order(self, query_rows: int, key_rows: int, head_size: int) -> list[int]:
        queries, keys, values = torch.arange(query_rows + 2 * key_rows).split([query_rows, key_rows, key_rows])
        gates: list[Tensor] = []
        if self.gated:
            queries, *gates = (half.flatten() for half in queries.view(-1, 2, head_size).unbind(1))
        if self.keys_as_values:
            values = keys
        if self.interleaved_rope:
            queries, keys = deinterleave(queries, head_size), deinterleave(keys, head_size)
        return torch.cat([queries, *gates] if self.only_queries else [queries, keys, values, *gates]).tolist()


class Qkv:
    """One layer's projections. `Mla` has the same matrix and methods."""

    def __init__(self, spec: QkvSpec, attention: Attention, loader: LayerLoader) -> None:
        size = attention.cache.head_size
        self._spec, self._attention, self._gate_columns = spec, loader.backend.attention, attention.heads * size
        self.matrix = loader.matrix(spec.stack(attention, loader.hidden_size, loader.names))
        if spec.gated:
            loader.backend.ops.expect_gate("sigmoid", self._gate_columns)
        self.norms: list[Norm] = []  # of the queries, and of any keys
        if spec.qk_norm:
            for name in loader.names.qk_norms[: 1 if spec.only_queries else 2]:
                weighted = spec.qk_norm == "weighted"
                self.norms.append(loader.norm(name, size) if weighted else loader.unweighted_norm(size))
        self.value_norm = loader.unweighted_norm(size) if spec.value_norm else None

    def write_cache(
        self, cache: LayerCache, projected: Activations, batch: Batch, rope: RopeTable
    ) -> list[Activations]:
        """Store what `matrix` gave in the cache, and return the queries and any gates."""
        gates = []
        if self._spec.gated:
            projected, gates = projected[:, : -self._gate_columns], [projected[:, -self._gate_columns :]]
        if self._spec.only_queries:
            return [self._attention.rotate_queries(cache, projected, rope, *self.norms), *gates]
        norms = (self.norms[0], self.norms[1]) if self.norms else None
        return [self._attention.write_kv(cache, projected, batch, rope, norms, self.value_norm), *gates]

    def values(self, attended: Activations) -> Activations:
        """The heads' results, from what attention gave."""
        return attended
