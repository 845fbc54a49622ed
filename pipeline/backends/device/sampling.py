"""Sampling on the device. It follows the native sampler's rules, so that a seed means the same on every backend."""

from collections.abc import Callable, Sequence
from math import inf

import numpy as np

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.queries import Integers
from pipeline.core.step import SamplingMetadata

BELOW_ONE = 1 - 2**-22
MIN_TEMPERATURE = 1e-30  # devices flush smaller numbers to zero
SOFTMAX = SamplingMetadata(1, 0, 1, 0, 1, 0, [])  # the distribution that a greedy row reports as its processed one

UploadTokens = Callable[[Integers], Array]  # an upload that fills output placeholders


def sample(
    xp: Arrays, logits: Array, rows: Sequence[SamplingMetadata], top: int | None, upload_tokens: UploadTokens
) -> dict[str, Array]:
    """The results, as named columns. `asked_logprobs` and `logits` cover only the rows that need them."""
    finite = abs(logits.sum(-1)[:, None]) < inf
    scores, reported = _penalise_and_mask(xp, logits, rows, upload_tokens), logits
    tokens = xp.argmax(scores)
    if any(row.temperature or row.processed for row in rows):
        scaled, weights, order = _weigh(xp, xp.where(finite, scores, 0.0), rows)
        is_random = _column(xp, [row.temperature for row in rows]) > 0
        tokens = xp.where(is_random, _pick(xp, weights, order, rows), tokens)
        if any(processed := [row.processed for row in rows]):
            kept = (weights if order is None else xp.put(weights, order, weights)) > 0
            reported = xp.where(_column(xp, processed, bool), xp.where(kept, scaled, -inf), logits)

    columns = {"tokens": tokens, "finite": finite}
    if top is not None:
        total = reported.logsumexp(-1)[:, None]
        best = xp.top(xp.where(finite, reported, 0.0), min(top, logits.shape[1])) if top else tokens[:, :0]
        columns["logprobs"] = xp.take(reported, tokens) - total
        columns["top"], columns["top_logprobs"] = best, xp.take(reported, best) - total
    if asked := [token for row in rows for token in row.logprob_tokens]:
        askers = xp.upload(np.repeat(np.arange(len(rows)), [len(row.logprob_tokens) for row in rows]))
        columns["asked_logprobs"] = logits[askers, xp.upload(np.array(asked))] - logits.logsumexp(-1)[askers]
    if with_processor := [index for index, row in enumerate(rows) if row.processor]:
        columns["logits"] = logits[xp.upload(np.array(with_processor))]
    return columns


def _column(xp: Arrays, values: Sequence[float], dtype: type = np.float32) -> Array:
    return xp.upload(np.array(values, dtype)[:, None])


def _penalise_and_mask(
    xp: Arrays, scores: Array, rows: Sequence[SamplingMetadata], upload_tokens: UploadTokens
) -> Array:
    if width := max(len(row.penalised) for row in rows):
        # Short lists are padded with repeats, which get the same penalised value twice.
        tokens = upload_tokens(np.array([np.resize(row.penalised, width) for row in rows], np.int64))
        seen, penalties = xp.take(scores, tokens), _column(xp, [row.repetition_penalty for row in rows])
        scores = xp.put(scores, tokens, xp.where(seen < 0, seen * penalties, seen / penalties))
    if any(row.allowed for row in rows):
        distinct = {mask: index for index, mask in enumerate(dict.fromkeys(row.allowed for row in rows))}
        masks = xp.upload(np.stack([np.frombuffer(mask or b"\1" * scores.shape[1], np.uint8) for mask in distinct]) > 0)
        scores = xp.where(masks[xp.upload(np.array([distinct[row.allowed] for row in rows]))], scores, -inf)
    return scores


def _weigh(xp: Arrays, scores: Array, rows: Sequence[SamplingMetadata]) -> tuple[Array, Array, Array | None]:
    """The scaled scores, their weights, and the weights' order: likeliest first for top-k or top-p, else None."""
    vocabulary, order = scores.shape[1], None
    rows = [row if row.temperature else SOFTMAX for row in rows]
    scaled = (scores - xp.max(scores)) / _column(xp, [max(row.temperature, MIN_TEMPERATURE) for row in rows])
    weights = xp.exp(scaled)
    if any(ranked := [0 < row.top_k < vocabulary or row.top_p < 1 for row in rows]):
        ranks = xp.arange(vocabulary)
        order = xp.where(_column(xp, ranked, bool), xp.argsort(scores), ranks)
        weights = xp.take(weights, order) * (ranks < _column(xp, [row.top_k or vocabulary for row in rows], np.int64))
        sums, top_p = weights.cumsum(-1), _column(xp, [row.top_p if row.top_p < 1 else inf for row in rows])
        weights = weights * ((sums - weights < top_p * sums[:, -1:]) | (ranks == 0))
    if any(min_p := [row.min_p for row in rows]):
        weights = weights * (weights >= _column(xp, min_p))
    return scaled, weights, order


def _pick(xp: Arrays, weights: Array, order: Array | None, rows: Sequence[SamplingMetadata]) -> Array:
    """Sample by inverting the cumulative sum of the weights."""
    # A parallel sum may rise by a rounding error where the weight is zero, and such a token must not be sampled.
    sums = weights.cumsum(-1) * (weights > 0)
    targets = _column(xp, [min(row.uniform, BELOW_ONE) for row in rows]) * xp.max(sums)
    places = xp.argmax(xp.cast(sums > targets, "uint8"))
    return places if order is None else xp.take(order, places)
