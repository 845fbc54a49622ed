"""Attention from matrix products, for what the libraries' fused kernels lack: MLA's latent rows, and soft caps.

An online softmax keeps its memory bounded at any context.
"""

from dataclasses import dataclass

from pipeline.backends.device.arrays import Array
from pipeline.backends.device.blocks import BlockKernel, Call, Plan
from pipeline.backends.specs import Attention, LatentCacheSpec

# These bound the slice of keys that is scored at once.
MAX_SCORES = 2**25
MIN_KEYS, MAX_KEYS = 128, 4096
MASKED = -1e30  # finite, so that a slice which is wholly masked for a query makes no NaN


@dataclass
class OnlineSoftmaxKernel(BlockKernel):
    """Unlike the other kernels, it applies the attention's own scale, in float32."""

    dtype: str
    attention: Attention

    def computes(self, attention: Attention) -> bool:
        return attention == self.attention

    def attend(self, pool: Array, queries: Array, plan: Plan, sinks: Array | None = None) -> Array:
        results: list[Array] = []
        for call in plan.calls:
            results.append(self._run(pool, self.xp.after(queries, results[-1:]), call, sinks))
        return self.xp.concatenate(results, 0)[plan.places]

    def _run(self, pool: Array, queries: Array, call: Call, sinks: Array | None) -> Array:
        xp, (blocks, count), heads = self.xp, call.queries.shape, queries.shape[1]
        kv_heads = self.attention.cache.kv_heads
        shape = blocks, kv_heads, count, heads // kv_heads, -1
        # A KV head's query heads become more queries, so that one product serves them all.
        folded = _fold(queries[call.queries].reshape(blocks, count, kv_heads, *shape[3:]).swapaxes(1, 2))
        size = max(MIN_KEYS, min(MAX_SCORES // (blocks * count * heads), MAX_KEYS))
        peak: Array = None
        total = output = peak
        for start in range(0, call.keys.shape[1], size):
            slots = xp.after(call.keys[:, start : start + size], [] if output is None else [output])
            keys, values = self._keys_and_values(pool[slots])
            scores = self._scores(folded @ keys.swapaxes(2, 3)).reshape(shape)
            scores = xp.where(call.mask[:, :, :, None, start : start + size], scores, MASKED)

            old_peak, peak = peak, xp.max(scores if peak is None else xp.concatenate([scores, peak], 4))
            weights = xp.exp(scores - peak)
            mixed = xp.cast(_fold(xp.cast(weights, self.dtype)) @ values, "float32").reshape(shape)
            if old_peak is None:
                total, output = weights.sum(-1)[..., None], mixed
            else:
                rescale = xp.exp(old_peak - peak)
                total, output = total * rescale + weights.sum(-1)[..., None], output * rescale + mixed
        if sinks is not None:
            total = total + xp.exp(sinks.reshape(kv_heads, 1, -1, 1) - peak)
        return xp.cast(output / total, self.dtype).swapaxes(1, 2).reshape(blocks * count, heads, -1)

    def _keys_and_values(self, slots: Array) -> tuple[Array, Array]:
        """From gathered slots, two arrays of [blocks, KV heads, keys, size]."""
        cache, rows = self.attention.cache, self.xp.cast(slots, self.dtype).swapaxes(1, 2)
        if isinstance(cache, LatentCacheSpec):
            return rows, rows[..., : cache.rank]
        return rows[:, : cache.kv_heads], rows[:, cache.kv_heads :]

    def _scores(self, products: Array) -> Array:
        wide, scale, cap = self.xp.cast(products, "float32"), self.attention.softmax_scale, self.attention.soft_cap
        return self.xp.tanh(wide * (scale / cap)) * cap if cap else wide * scale


def _fold(x: Array) -> Array:
    """From [blocks, KV heads, queries, group, size] to [blocks, KV heads, queries * group, size]."""
    return x.reshape(*x.shape[:2], -1, x.shape[4])
