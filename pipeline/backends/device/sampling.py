"""Sampling on the device. It follows the native sampler's rules, so that a seed means the same on every backend."""

from collections.abc import Sequence
from math import inf
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.queries import Integers
from pipeline.backends.draws import Draws, any_has, new_numpy_masks
from pipeline.backends.specs import LogitTransform
from pipeline.core.step import Biases, SamplingMetadata

LOGITS_BYTES = 128 * 2**20  # the most logits held at once, in float32
BELOW_ONE = 1 - 2**-22
MIN_TEMPERATURE = 1e-30  # devices flush smaller numbers to zero
SOFTMAX = SamplingMetadata(1, 0, 1, 0, 1)  # the distribution that a greedy row reports as its processed one

Columns = dict[str, NDArray[Any]]


class SamplingKernel(Protocol):
    """A way to sample from logits on the device."""

    def most_rows(self, vocabulary_size: int) -> int:
        """How many rows of logits to compute and sample at a time."""

    def new_masks(self, shape: tuple[int, int]) -> Any:
        """As `NewMasks`, in the memory that it uploads from."""

    def sample(
        self, logits: Array, transform: LogitTransform | None, draws: Draws, top: int | None, last_tokens: Array
    ) -> dict[str, Array]:
        """Named arrays to download, to which those of later rows are joined. `tokens` starts with their column."""

    def read(self, columns: Columns, top: int | None) -> Columns:
        """Those arrays, on the host, as `StockSampling` names and shapes them."""


class StockSampling:
    """A `SamplingKernel` made of torch's or MLX's own operations. Top-k and top-p sort the vocabulary."""

    def __init__(self, xp: Arrays) -> None:
        self._xp = xp

    def most_rows(self, vocabulary_size: int) -> int:
        return max(1, LOGITS_BYTES // (4 * vocabulary_size))

    def new_masks(self, shape: tuple[int, int]) -> Any:
        return new_numpy_masks(shape)

    def sample(
        self, logits: Array, transform: LogitTransform | None, draws: Draws, top: int | None, last_tokens: Array
    ) -> dict[str, Array]:
        return _sample(self._xp, transformed(self._xp, logits, transform), draws, top, last_tokens)

    def read(self, columns: Columns, top: int | None) -> Columns:
        return columns


def upload_tokens(xp: Arrays, tokens: Integers, last_tokens: Array) -> Array:
    """Output placeholders are filled from the last step's samples, which never leave the device for this."""
    is_placeholder = tokens < 0
    if not is_placeholder.any():
        return xp.upload(tokens)
    sampled = last_tokens.reshape(-1)[xp.upload(np.where(is_placeholder, ~tokens, 0))]
    return xp.where(xp.upload(is_placeholder), sampled, xp.upload(tokens))


def transformed(xp: Arrays, logits: Array, transform: LogitTransform | None) -> Array:
    """The model's true logits, in float32."""
    logits = xp.cast(logits, "float32")
    if transform and transform.soft_cap:
        return xp.tanh(logits * (transform.scale / transform.soft_cap)) * transform.soft_cap
    return logits * transform.scale if transform else logits


def _sample(xp: Arrays, logits: Array, draws: Draws, top: int | None, last_tokens: Array) -> dict[str, Array]:
    """The results, as named columns. `asked_logprobs` covers only the rows that ask."""
    rows = draws.rows
    finite = abs(logits.sum(-1)[:, None]) < inf
    scores, reported = _edited(xp, logits, draws, last_tokens), logits
    tokens = xp.argmax(scores)
    if any(row.temperature or row.processed for row in rows):
        scaled, weights, order = _weigh(xp, xp.where(finite, scores, 0.0), rows)
        is_random = _column(xp, [row.temperature for row in rows]) > 0
        tokens = xp.where(is_random, _pick(xp, weights, order, draws.uniforms), tokens)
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
    return columns


def _column(xp: Arrays, values: Sequence[float], dtype: type = np.float32) -> Array:
    return xp.upload(np.array(values, dtype)[:, None])


def _edited(xp: Arrays, scores: Array, draws: Draws, last_tokens: Array) -> Array:
    """The logits after their repetition penalties, biases and masks."""
    rows = draws.rows
    if width := max(len(row.penalised) for row in rows):
        # Short lists are padded with repeats, which get the same penalised value twice.
        tokens = upload_tokens(xp, np.array([np.resize(row.penalised, width) for row in rows], np.int64), last_tokens)
        seen, penalties = xp.take(scores, tokens), _column(xp, [row.repetition_penalty for row in rows])
        scores = xp.put(scores, tokens, xp.where(seen < 0, seen * penalties, seen / penalties))
    if any_has(rows, "biases"):
        summed = [_summed(row.biases) for row in rows]
        width = max(len(biased) for biased, _ in summed)
        tokens, values = (
            xp.upload(np.array([np.resize(part, width) for part in parts])) for parts in zip(*summed, strict=True)
        )
        scores = xp.put(scores, tokens, xp.take(scores, tokens) + values)
    if draws.masks is not None:
        bits = xp.upload(draws.masks.view(np.uint8))[:, :, None] & xp.upload(1 << np.arange(8, dtype=np.uint8))
        scores = xp.where(bits.reshape(len(rows), -1)[:, : scores.shape[1]] > 0, scores, -inf)
    return scores


def _summed(biases: Biases | None) -> tuple[NDArray[Any], NDArray[np.float32]]:
    """A row's distinct biased tokens, and what is added to each."""
    tokens, places = np.unique(np.array(biases.tokens if biases else [0], np.int64), return_inverse=True)
    return tokens, np.bincount(places, biases.values if biases else [0]).astype(np.float32)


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


def _pick(xp: Arrays, weights: Array, order: Array | None, uniforms: NDArray[np.float64]) -> Array:
    """Sample by inverting the cumulative sum of the weights."""
    # A parallel sum may rise by a rounding error where the weight is zero, and such a token must not be sampled.
    sums = weights.cumsum(-1) * (weights > 0)
    targets = _column(xp, uniforms.clip(max=BELOW_ONE).tolist()) * xp.max(sums)
    places = xp.argmax(xp.cast(sums > targets, "uint8"))
    return places if order is None else xp.take(order, places)
