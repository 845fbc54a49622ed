"""Attention in stock PyTorch: RoPE, and the kernel that serves any step for which no faster one was tested."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from pipeline.backends.device.attention import Batch, DeviceAttention, Rotate
from pipeline.backends.device.blocks import BlockKernel, Call
from pipeline.backends.specs import Rope
from pipeline.backends.torch.arrays import ATTENTION_KERNELS, TorchArrays
from pipeline.core.step import Step

SINK_DIMENSIONS = 8  # one would do, but the fused kernels want a head size that is a multiple of 8


class StockAttention(BlockKernel):
    """`scaled_dot_product_attention`, which every device and number type has."""

    name = "stock"

    def _run(self, pool: Tensor, queries: Tensor, call: Call, sinks: Tensor | None) -> Tensor:
        rows, chosen, mask, size = pool[call.keys].to(queries.dtype), queries[call.queries], call.mask, pool.shape[2]
        if sinks is not None:
            rows, chosen, mask = _with_sink_key(rows, chosen, mask, sinks * size**0.5)
        keys, values = rows.transpose(1, 2).chunk(2, 1)
        group = queries.shape[1] // keys.shape[1]
        # The kernel that takes a mask has no grouped heads, so a KV head's query heads become more queries.
        folded = chosen.transpose(1, 2).unflatten(1, (-1, group)).flatten(2, 3)
        with sdpa_kernel(ATTENTION_KERNELS):
            result = scaled_dot_product_attention(folded, keys, values, mask.repeat(1, 1, group, 1), scale=size**-0.5)
        return torch.unflatten(result[..., :size], 2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)


def _with_sink_key(rows: Tensor, queries: Tensor, mask: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add a key that every query sees, whose value is zero and whose product with each head's query is given.

    torch's attention has no sinks, and a mask that held them would need a copy for each head. So heads get a new
    dimension, in which the queries hold the products, the new key holds 1, and the other keys hold 0.
    """
    size = queries.shape[3]
    rows, queries = pad(rows, (0, SINK_DIMENSIONS, 0, 0, 0, 1)), pad(queries, (0, SINK_DIMENSIONS))
    rows[:, -1, :, size].fill_(1)
    queries[..., size] = products
    return rows, queries, pad(mask, (0, 1), value=True)


class TorchAttention(DeviceAttention):
    """Paged attention from torch's own operators, around a kernel that is given gathered keys."""

    _xp: TorchArrays

    @property
    def name(self) -> str:
        return getattr(next(iter(self.fast_kernels.values()), None), "name", StockAttention.name)

    def prepare(self, step: Step) -> Batch:
        self._xp.step_is_eager("its attention is not Triton's")
        return super().prepare(step)

    def _rotation(self, positions: Tensor, rope: Rope) -> Rotate:
        # A head's first half rotates the other way, which leaves its cosines alone and negates its sines.
        half = positions[:, None] * self._xp.upload(np.array(rope.frequencies, np.float32))
        angles = torch.cat([-half, half], 2)
        cosines, sines = (self._xp.cast(table * rope.scale, self._ops.dtype) for table in (angles.cos(), angles.sin()))
        return lambda heads: torch.addcmul(heads * cosines, heads.roll(heads.shape[2] // 2, 2), sines)
