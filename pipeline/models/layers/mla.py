"""Multi-head latent attention. Keys and values are never expanded: their matrices move to queries and outputs."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from pipeline.backends.protocol import Activations, Attention, Backend, Batch, LayerCache, Matrix, Norm
from pipeline.models.layers.rope import in_halves
from pipeline.models.loading.weights import Weights

EPSILON = 1e-6  # of the two inner norms, whatever the config gives the others


@dataclass(frozen=True)
class LatentShape:
    query_rank: int | None
    plain_size: int  # the part of a head's query that is not turned
    value_size: int
    interleaved: bool
    biased: bool


def read_latent(config: Any) -> tuple[LatentShape, Attention]:
    interleaved = bool(getattr(config, "rope_interleave", True))
    plain, turning, rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank
    scale, rope = (plain + turning) ** -0.5, config.rope_parameters
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
        scale *= (0.1 * rope["mscale_all_dim"] * math.log(rope["factor"]) + 1) ** 2
    shape = LatentShape(config.q_lora_rank, plain, config.v_head_dim, interleaved, config.attention_bias)
    return shape, Attention(config.num_attention_heads, 1, rank + turning, latent=rank, scale=scale)


class Latent:
    """One layer's weights. `down` makes a token's latent, its rotary key, and its queries or their own latent."""

    def __init__(
        self, shape: LatentShape, attention: Attention, module: str, hidden: int, weights: Weights, ops: Backend
    ) -> None:
        self._ops, self._shape, self._attention = ops, shape, attention
        heads, rank, width = attention.heads, attention.latent, attention.head_size

        def get(name: str, *sizes: int) -> Tensor:
            return weights.get(f"{module}.{name}", *sizes)

        query_rows = heads * (shape.plain_size + width - rank)
        self._query: tuple[Matrix, Norm] | None = None
        if shape.query_rank:
            query = get("q_a_proj.weight", shape.query_rank, hidden)
            matrix = ops.matrix([self._plain_first(get("q_b_proj.weight", query_rows, shape.query_rank))])
            self._query = matrix, ops.norm(get("q_a_layernorm.weight", shape.query_rank), EPSILON)
        else:
            query = self._plain_first(get("q_proj.weight", query_rows, hidden))
        biases = []
        if shape.biased:
            query_bias = get("q_a_proj.bias", len(query)) if shape.query_rank else torch.zeros(len(query))
            biases = [self._row(get("kv_a_proj_with_mqa.bias", width)), query_bias]
        self.down = ops.matrix([self._row(get("kv_a_proj_with_mqa.weight", width, hidden)), query], biases)
        self._norm = ops.norm(get("kv_a_layernorm.weight", rank), EPSILON)

        up = get("kv_b_proj.weight", heads * (shape.plain_size + shape.value_size), rank).unflatten(0, (heads, -1))
        self._into_latent = ops.head_matrices(up[:, : shape.plain_size].transpose(1, 2).contiguous())
        self._out_of_latent = ops.head_matrices(up[:, shape.plain_size :].contiguous())

    def write_cache(self, cache: LayerCache, down: Activations, batch: Batch) -> Activations:
        ops, attention = self._ops, self._attention
        latent, key = down[:, : attention.latent], down[:, attention.latent : attention.head_size]
        queries, plain = down[:, attention.head_size :], attention.heads * self._shape.plain_size
        queries = ops.linear(queries, *self._query) if self._query else queries
        absorbed = ops.multiply_heads(queries[:, :plain], self._into_latent)
        return ops.write_latent(cache, ops.normalise(latent, self._norm), key, absorbed, queries[:, plain:], batch)

    def values(self, attended: Activations) -> Activations:
        return self._ops.multiply_heads(attended, self._out_of_latent)

    def _row(self, weight: Tensor) -> Tensor:
        return torch.cat([weight[: self._attention.latent], self._turning(weight[self._attention.latent :])])

    def _plain_first(self, weight: Tensor) -> Tensor:
        """Every head's plain part, and then every head's turning part."""
        heads, plain = weight.unflatten(0, (self._attention.heads, -1)), self._shape.plain_size
        return torch.cat([heads[:, :plain].flatten(0, 1), self._turning(heads[:, plain:].flatten(0, 1))])

    def _turning(self, weight: Tensor) -> Tensor:
        size = self._attention.head_size - self._attention.latent
        return in_halves(weight, size) if self._shape.interleaved else weight
