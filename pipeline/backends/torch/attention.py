"""Attention in stock PyTorch: RoPE, and the kernel that serves any step for which no faster one was tested."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from pipeline.backends.device.arrays import Arrays
from pipeline.backends.device.attention import AttentionKernel, DeviceAttention, Rotate
from pipeline.backends.device.blocks import Plan, plan_blocks
from pipeline.backends.device.queries import Queries
from pipeline.backends.specs import Attention, CacheSpec, Rope
from pipeline.core.step import Step

# Not cuDNN's, which builds a plan for each new shape, and every step has one.
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass
class StockAttention:
    """`scaled_dot_product_attention`, which every device and number type has."""

    _xp: Arrays
    name = "stock"

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Plan:
        return plan_blocks(self._xp, queries, attention, share)

    def attend(self, pool: Tensor, queries: Tensor, plan: Plan) -> Tensor:
        kv_heads, results = pool.shape[1] // 2, []
        group = queries.shape[1] // kv_heads
        for call in plan.calls:
            keys, values = pool[call.keys].to(queries.dtype).transpose(1, 2).chunk(2, 1)
            # The kernel that takes a mask has no grouped heads, so a KV head's query heads become more queries.
            folded = queries[call.queries].transpose(1, 2).unflatten(1, (kv_heads, group)).flatten(2, 3)
            with sdpa_kernel(KERNELS):
                result = scaled_dot_product_attention(folded, keys, values, call.mask.repeat(1, 1, group, 1))
            results.append(result.unflatten(2, (group, -1)).permute(0, 3, 1, 2, 4).flatten(2, 3).flatten(0, 1))
        return self._xp.concatenate(results, 0)[plan.places]  # type: ignore[no-any-return]


class TorchAttention(DeviceAttention):
    kernels: Mapping[tuple[int, CacheSpec], AttentionKernel]  # by the query heads and cache that each was tested on

    def _rotation(self, positions: Tensor, rope: Rope) -> Rotate:
        # A head's first half rotates the other way, which leaves its cosines alone and negates its sines.
        half = positions[:, None] * self._xp.upload(np.array(rope.frequencies, np.float32))
        angles = torch.cat([-half, half], 2)
        cosines, sines = (self._xp.cast(table * rope.scale, self._dtype) for table in (angles.cos(), angles.sin()))
        return lambda heads: torch.addcmul(heads * cosines, heads.roll(heads.shape[2] // 2, 2), sines)

    def _kernel(self, step: Step, attention: Attention) -> AttentionKernel:
        tested = self.kernels.get((attention.heads, attention.cache))
        return tested if tested and not step.bidirectional else StockAttention(self._xp)
