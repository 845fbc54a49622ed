"""MLA's attention over latent rows, from matrix products. An online softmax keeps its memory bounded at any context."""

from dataclasses import dataclass

from pipeline.backends.device.arrays import Array
from pipeline.backends.device.blocks import BlockKernel, Call, Plan

# These bound the slice of keys that is scored at once.
MAX_SCORES = 2**25
MIN_KEYS, MAX_KEYS = 128, 4096
MASKED = -1e30  # finite, so that a slice which is wholly masked for a query makes no NaN


@dataclass
class MlaKernel(BlockKernel):
    dtype: str
    rank: int
    scale: float

    def attend(self, pool: Array, queries: Array, plan: Plan) -> Array:
        results: list[Array] = []
        for call in plan.calls:
            results.append(self._run(pool, self.xp.after(queries, results[-1:]), call))
        return self.xp.concatenate(results, 0)[plan.places]

    def _run(self, pool: Array, queries: Array, call: Call) -> Array:
        xp, (blocks, count), heads = self.xp, call.queries.shape, queries.shape[1]
        folded = queries[call.queries].reshape(blocks, count * heads, -1)  # every head reads the same rows
        size = max(MIN_KEYS, min(MAX_SCORES // (blocks * count * heads), MAX_KEYS))
        peak: Array = None
        total = output = peak
        for start in range(0, call.keys.shape[1], size):
            slots = xp.after(call.keys[:, start : start + size], [] if output is None else [output])
            rows = xp.cast(pool[slots][:, :, 0], self.dtype)
            scores = xp.cast(folded @ rows.swapaxes(1, 2), "float32").reshape(blocks, count, heads, -1)
            scores = xp.where(call.mask[:, 0, :, None, start : start + size], scores * self.scale, MASKED)
            scores = scores.reshape(blocks, count * heads, -1)

            old_peak, peak = peak, xp.max(scores if peak is None else xp.concatenate([scores, peak], 2))
            weights = xp.exp(scores - peak)
            values = xp.cast(xp.cast(weights, self.dtype) @ rows[:, :, : self.rank], "float32")
            if old_peak is None:
                total, output = weights.sum(-1)[:, :, None], values
            else:
                rescale = xp.exp(old_peak - peak)
                total, output = total * rescale + weights.sum(-1)[:, :, None], output * rescale + values
        return xp.cast(output / total, self.dtype).reshape(blocks * count, heads, -1)
