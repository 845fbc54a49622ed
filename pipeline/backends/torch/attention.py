"""Attention in stock PyTorch: RoPE, and the kernel that serves any step for which no faster one was tested."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from pipeline.backends.device.attention import DeviceAttention, Rotate
from pipeline.backends.device.blocks import BlockKernel, Call
from pipeline.backends.specs import Rope

# Not cuDNN's, which builds a plan for each new shape, and every step has one.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class StockAttention(BlockKernel):
    """`scaled_dot_product_attention`, which every device and number type has."""

    name = "stock"

    def _run(self, pool: Tensor, queries: Tensor, call: Call) -> Tensor:
        keys, values = pool[call.keys].to(queries.dtype).transpose(1, 2).chunk(2, 1)
        group = queries.shape[1] // keys.shape[1]
        # The kernel that takes a mask has no grouped heads, so a KV head's query heads become more queries.
        folded = queries[call.queries].transpose(1, 2).unflatten(1, (-1, group)).flatten(2, 3)
        with sdpa_kernel(KERNELS):
            result = scaled_dot_product_attention(folded, keys, values, call.mask.repeat(1, 1, group, 1))
        return torch.unflatten(result, 2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1)


class TorchAttention(DeviceAttention):
    def _rotation(self, positions: Tensor, rope: Rope) -> Rotate:
        # A head's first half rotates the other way, which leaves its cosines alone and negates its sines.
        half = positions[:, None] * self._xp.upload(np.array(rope.frequencies, np.float32))
        angles = torch.cat([-half, half], 2)
        cosines, sines = (self._xp.cast(table * rope.scale, self._ops.dtype) for table in (angles.cos(), angles.sin()))
        return lambda heads: torch.addcmul(heads * cosines, heads.roll(heads.shape[2] // 2, 2), sines)
