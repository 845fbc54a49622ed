"""RoPE in torch, and the choice of an attention kernel for each step."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.device.attention import AttentionKernel, DeviceAttention, Rotate
from pipeline.backends.specs import Attention, CacheSpec, Rope
from pipeline.backends.torch.stock import StockAttention
from pipeline.core.step import Step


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
