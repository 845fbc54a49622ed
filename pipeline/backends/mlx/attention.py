"""RoPE and attention from MLX's built-in operations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import mlx.core as mx

from pipeline.backends.device.attention import Batch, DeviceAttention, Plan, Rotate
from pipeline.backends.device.operations import DeviceOperations
from pipeline.backends.mlx.caches import MlxCaches
from pipeline.backends.mlx.kernels import PlainKernel, ViewKernel, views_agree
from pipeline.backends.mlx.trials import Trials
from pipeline.backends.specs import Attention, Rope
from pipeline.core.step import Step


class MlxAttention(DeviceAttention):
    def __init__(self, ops: DeviceOperations, caches: MlxCaches, share_prefixes: bool, trials: Trials) -> None:
        super().__init__(ops, caches.dtype, share_prefixes, ViewKernel(ops.xp))
        self._caches, self._trials = caches, trials

    def plan(self, batch: Batch, attention: Attention, only: Sequence[int] | None = None) -> Plan:
        trial = partial(views_agree, self._xp, attention, getattr(mx, self._ops.dtype))
        if self._kernel.computes(attention) and not self._trials.passes("MLX's causal attention", attention, trial):
            self._kernel = PlainKernel(self._xp)
        return super().plan(batch, attention, only)

    def prepare(self, step: Step) -> Batch:
        pools, slots = self._caches.pools, (max(step.pages) + 1) * step.page_size
        for pool in pools:
            pool.grow(slots)
            pool.finish_copies()  # a draft head's step reads pools that it does not write
        batch = super().prepare(step)
        if batch.copies and pools:  # they are postponed to the next step, so attention must read their sources
            sources = mx.arange(slots)
            sources[batch.copies[1]] = batch.copies[0]
            batch.queries = replace(batch.queries, source_slots=sources)
        return batch

    def _rotation(self, positions: mx.array, rope: Rope) -> Rotate:
        frequencies = mx.array(list(rope.frequencies))
        if positions.shape[1] > 1:  # multimodal RoPE, which the built-in operation lacks
            angles = positions[:, None] * frequencies
            cosines, sines = (self._xp.cast(wave(angles) * rope.scale, self._ops.dtype) for wave in (mx.cos, mx.sin))
            minus_sines = -sines

            def by_axis(heads: mx.array) -> mx.array:
                first, second = mx.split(heads, 2, axis=2)
                halves = (first, cosines, second, minus_sines), (second, cosines, first, sines)
                return mx.concatenate([self._xp.fused(_sum_of_products, *half) for half in halves], 2)

            return by_axis

        # Each token is a sequence of one, with an offset of its own.
        offsets, periods = positions[:, 0], 1 / frequencies
        rotate = partial(mx.fast.rope, traditional=False, base=None, scale=1.0, offset=offsets, freqs=periods)

        def built_in(heads: mx.array) -> mx.array:
            rotated = rotate(heads[:, :, None], heads.shape[2]).squeeze(2)
            return rotated if rope.scale == 1 else rotated * rope.scale

        return built_in if any(rope.frequencies) else lambda heads: heads


def _sum_of_products(a: mx.array, b: mx.array, c: mx.array, d: mx.array) -> mx.array:
    return a * b + c * d
