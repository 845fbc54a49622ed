"""RoPE and attention from MLX's built-in operations."""

from dataclasses import replace
from functools import partial

import mlx.core as mx

from pipeline.backends.device.attention import Batch, DeviceAttention, Rotate
from pipeline.backends.device.blocks import BlockKernel, Call, Plan
from pipeline.backends.device.operations import DeviceOperations
from pipeline.backends.device.queries import Queries
from pipeline.backends.mlx.caches import MlxCaches
from pipeline.backends.specs import Attention, Rope
from pipeline.core.step import Step


class MlxKernel(BlockKernel):
    def plan(self, queries: Queries, attention: Attention, share: bool) -> Plan:
        """Each call's slots become indexes of heads, [2, blocks, heads, keys], so the gather needs no transpose."""
        plan, kv_heads = super().plan(queries, attention, share), attention.cache.kv_heads
        offsets = mx.arange(2 * kv_heads).reshape(2, 1, kv_heads, 1)
        calls = [call._replace(keys=call.keys[:, None, :] * (2 * kv_heads) + offsets) for call in plan.calls]
        return Plan(calls, plan.places)

    def _run(self, pool: mx.array, queries: mx.array, call: Call, sinks: mx.array | None) -> mx.array:
        size, by_head = queries.shape[2], queries[call.queries].swapaxes(1, 2)
        keys, values = mx.take(pool.reshape(-1, size), call.keys, axis=0).astype(queries.dtype)
        result = mx.fast.scaled_dot_product_attention(
            by_head, keys, values, scale=size**-0.5, mask=call.mask, sinks=sinks
        )
        return result.swapaxes(1, 2).flatten(0, 1)


class MlxAttention(DeviceAttention):
    def __init__(self, ops: DeviceOperations, caches: MlxCaches, share_prefixes: bool) -> None:
        super().__init__(ops, caches.dtype, share_prefixes, MlxKernel(ops.xp))
        self._caches = caches

    def prepare(self, step: Step) -> Batch:
        pools, slots = self._caches.pools, (max(step.pages) + 1) * step.page_size
        for pool in pools:
            pool.grow(slots)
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

            def by_axis(heads: mx.array) -> mx.array:
                first, second = mx.split(heads, 2, axis=2)
                return mx.concatenate([first * cosines - second * sines, second * cosines + first * sines], 2)

            return by_axis

        # Each token is a sequence of one, with an offset of its own.
        offsets, periods = positions[:, 0], 1 / frequencies
        rotate = partial(mx.fast.rope, traditional=False, base=None, scale=1.0, offset=offsets, freqs=periods)

        def built_in(heads: mx.array) -> mx.array:
            rotated = rotate(heads[:, :, None], heads.shape[2]).squeeze(2)
            return rotated if rope.scale == 1 else rotated * rope.scale

        return built_in if any(rope.frequencies) else lambda heads: heads
