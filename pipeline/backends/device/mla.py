"""Attention over latent rows, from matrix products. Keys come a piece at a time, so memory ignores the context."""

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.blocks import Call, Plan
from pipeline.backends.protocol import Attention

MOST_SCORES = 2**25
FEWEST_KEYS, MOST_KEYS = 128, 4096
HIDDEN = -1e30  # finite, so that a piece which is wholly hidden from a query makes no NaN


def attend_latent(xp: Arrays, pool: Array, queries: Array, plan: Plan, attention: Attention, dtype: str) -> Array:
    results: list[Array] = []
    for call in plan.calls:
        results.append(_run(xp, pool, xp.after(queries, results[-1:]), call, attention, dtype))
    return xp.concatenate(results, 0)[plan.places]


def _run(xp: Arrays, pool: Array, queries: Array, call: Call, attention: Attention, dtype: str) -> Array:
    (blocks, count), heads = call.queries.shape, attention.heads
    folded = queries[call.queries].reshape(blocks, count * heads, -1)  # every head reads the same rows
    size = max(FEWEST_KEYS, min(MOST_SCORES // (blocks * count * heads), MOST_KEYS))
    peak: Array = None
    total = mixed = peak
    for start in range(0, call.keys.shape[1], size):
        slots = xp.after(call.keys[:, start : start + size], [] if mixed is None else [mixed])
        rows = xp.cast(pool[slots][:, :, 0], dtype)
        scores = xp.cast(folded @ rows.swapaxes(1, 2), "float32").reshape(blocks, count, heads, -1)
        scores = xp.where(call.mask[:, 0, :, None, start : start + size], scores * attention.softmax_scale, HIDDEN)
        scores = scores.reshape(blocks, count * heads, -1)

        earlier, peak = peak, xp.max(scores if peak is None else xp.concatenate([scores, peak], 2))
        weights = xp.exp(scores - peak)
        values = xp.cast(xp.cast(weights, dtype) @ rows[:, :, : attention.latent], "float32")
        if earlier is None:
            total, mixed = weights.sum(-1)[:, :, None], values
        else:
            fading = xp.exp(earlier - peak)
            total, mixed = total * fading + weights.sum(-1)[:, :, None], mixed * fading + values
    return xp.cast(mixed / total, dtype).reshape(blocks * count, heads, -1)
