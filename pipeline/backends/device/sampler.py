"""From logits to tokens on the device, by the native sampler's rules, so that a seed means the same everywhere."""

from collections.abc import Callable, Sequence
from math import inf

import numpy as np

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.queries import Integers
from pipeline.core.step import SamplingMetadata

BELOW_ONE = 1 - 2**-22
LEAST_TEMPERATURE = 1e-30  # devices flush smaller numbers to zero
SOFTMAX = SamplingMetadata(1, 0, 1, 0, 1, 0, [])  # what a greedy draw reports as its distribution


def sample(
    xp: Arrays,
    logits: Array,
    draws: Sequence[SamplingMetadata],
    top: int | None,
    upload_tokens: Callable[[Integers], Array],
) -> dict[str, Array]:
    """Named columns: some with a row for each draw, and the last two only for the draws that need them."""
    columns = _choose(xp, logits, draws, top, upload_tokens)
    if read := [token for draw in draws for token in draw.logprob_tokens]:
        rows = xp.upload(np.repeat(np.arange(len(draws)), [len(draw.logprob_tokens) for draw in draws]))
        columns["read"] = logits[rows, xp.upload(np.array(read))] - xp.logsumexp(logits).reshape(-1)[rows]
    if for_host := [row for row, draw in enumerate(draws) if draw.processor]:
        columns["logits"] = logits[xp.upload(np.array(for_host))]
    return columns


def _choose(
    xp: Arrays,
    logits: Array,
    draws: Sequence[SamplingMetadata],
    top: int | None,
    upload_tokens: Callable[[Integers], Array],
) -> dict[str, Array]:
    finite = abs(logits.sum(-1)[:, None]) < inf
    scores = logits
    if width := max(len(draw.penalised) for draw in draws):
        seen = np.zeros((len(draws), width), np.int64)
        for row, draw in zip(seen, draws, strict=True):
            row[:] = np.resize(draw.penalised, width)  # a repeat is written twice with one value
        scores = _penalise(xp, logits, upload_tokens(seen), _column(xp, [draw.repetition_penalty for draw in draws]))

    if any(draw.allowed for draw in draws):
        scores = xp.where(_allowed(xp, [draw.allowed for draw in draws], logits.shape[1]), scores, -inf)

    tokens, shown = xp.argmax(scores), logits
    if any(draw.temperature or draw.processed for draw in draws):
        scaled, weights, order = _weigh(xp, xp.where(finite, scores, 0.0), draws)
        drawn = _draw(xp, weights, order, draws)
        tokens = xp.where(_column(xp, [draw.temperature for draw in draws]) > 0, drawn, tokens)
        if any(processed := [draw.processed for draw in draws]):
            kept = (weights if order is None else xp.put(weights, order, weights)) > 0
            shown = xp.where(xp.upload(np.array(processed)[:, None]), xp.where(kept, scaled, -inf), logits)
    columns = {"tokens": tokens, "finite": finite}
    if top is not None:
        total = xp.logsumexp(shown)
        best = xp.top(xp.where(finite, shown, 0.0), min(top, shown.shape[1])) if top else tokens[:, :0]
        columns |= {
            "logprobs": xp.take(shown, tokens) - total,
            "top": best,
            "top_logprobs": xp.take(shown, best) - total,
        }
    return columns


def _column(xp: Arrays, values: list[float]) -> Array:
    return xp.upload(np.array(values, np.float32)[:, None])


def _allowed(xp: Arrays, masks: list[bytes], vocabulary: int) -> Array:
    distinct = {mask: index for index, mask in enumerate(dict.fromkeys(masks))}
    table = np.stack([np.frombuffer(mask or b"\1" * vocabulary, np.uint8) for mask in distinct]) > 0
    return xp.upload(table)[xp.upload(np.array([distinct[mask] for mask in masks]))]


def _penalise(xp: Arrays, logits: Array, seen: Array, penalties: Array) -> Array:
    values = xp.take(logits, seen)
    return xp.put(logits, seen, xp.where(values < 0, values * penalties, values / penalties))


def _weigh(xp: Arrays, scores: Array, draws: Sequence[SamplingMetadata]) -> tuple[Array, Array, Array | None]:
    """The scaled scores, their weights, and the weights' order: likeliest first under top-k or top-p, else by token."""
    vocabulary = scores.shape[1]
    draws = [draw if draw.temperature else SOFTMAX for draw in draws]
    temperatures = _column(xp, [max(draw.temperature, LEAST_TEMPERATURE) for draw in draws])
    scaled = (scores - xp.max(scores)) / temperatures
    weights = xp.exp(scaled)

    order = None
    if any(ranked := [0 < draw.top_k < vocabulary or draw.top_p < 1 for draw in draws]):
        ranks = xp.arange(vocabulary)
        order = xp.where(xp.upload(np.array(ranked)[:, None]), xp.argsort(scores), ranks)
        top_k = xp.upload(np.array([[draw.top_k or vocabulary] for draw in draws]))
        weights = xp.take(weights, order) * (ranks < top_k)
        sums = weights.cumsum(-1)
        top_p = _column(xp, [draw.top_p if draw.top_p < 1 else inf for draw in draws])
        weights = weights * ((sums - weights < top_p * sums[:, -1:]) | (ranks == 0))
    if any(draw.min_p for draw in draws):
        weights = weights * (weights >= _column(xp, [draw.min_p for draw in draws]))
    return scaled, weights, order


def _draw(xp: Arrays, weights: Array, order: Array | None, draws: Sequence[SamplingMetadata]) -> Array:
    """Invert the running sum of the weights."""
    # A parallel sum may rise by a rounding where the weight is zero, and such a token must not be drawn.
    sums = weights.cumsum(-1) * (weights > 0)
    targets = _column(xp, [min(draw.uniform, BELOW_ONE) for draw in draws]) * xp.max(sums)
    places = xp.argmax(xp.cast(sums > targets, "uint8"))
    return places if order is None else xp.take(order, places)
