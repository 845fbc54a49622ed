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


class SamplingTensors:
    """The sampling metadata of some rows, on the device. A tensor is None if no row needs it."""

    def __init__(
        self, xp: Arrays, rows: Sequence[SamplingMetadata], vocabulary: int, upload_tokens: Callable[[Integers], Array]
    ) -> None:
        def column(values: Sequence[float], dtype: type = np.float32, needed: bool = True) -> Array:
            return xp.upload(np.array(values, dtype)[:, None]) if needed else None

        self._xp, self.count = xp, len(rows)
        self._seen = self._masks = self._temperatures = self._logprob_rows = None
        if width := max(len(row.penalised) for row in rows):
            # Short lists are padded with repeats, which get the same penalised value twice.
            self._seen = upload_tokens(np.array([np.resize(row.penalised, width) for row in rows], np.int64))
            self._penalties = column([row.repetition_penalty for row in rows])
        if any(row.allowed for row in rows):
            distinct = {mask: index for index, mask in enumerate(dict.fromkeys(row.allowed for row in rows))}
            masks = [np.frombuffer(mask or b"\1" * vocabulary, np.uint8) for mask in distinct]
            self._masks = xp.upload(np.stack(masks) > 0)
            self._mask_indexes = xp.upload(np.array([distinct[row.allowed] for row in rows]))
        if any(row.temperature or row.processed for row in rows):
            shaping = [row if row.temperature else SOFTMAX for row in rows]
            ranked = [0 < row.top_k < vocabulary or row.top_p < 1 for row in shaping]
            self._temperatures = column([max(row.temperature, MIN_TEMPERATURE) for row in shaping])
            self._is_ranked = column(ranked, bool, any(ranked))
            self._top_k = column([row.top_k or vocabulary for row in shaping], np.int64, any(ranked))
            self._top_p = column([row.top_p if row.top_p < 1 else inf for row in shaping], needed=any(ranked))
            self._min_p = column([row.min_p for row in shaping], needed=any(row.min_p for row in shaping))
            self._uniforms = column([min(row.uniform, BELOW_ONE) for row in rows])
            self._is_random = column([row.temperature for row in rows]) > 0
            self._is_processed = column([row.processed for row in rows], bool, any(row.processed for row in rows))
        if asked := [token for row in rows for token in row.logprob_tokens]:
            self._logprob_rows = xp.upload(np.repeat(np.arange(len(rows)), [len(row.logprob_tokens) for row in rows]))
            self._logprob_tokens = xp.upload(np.array(asked))
        with_processor = [index for index, row in enumerate(rows) if row.processor]
        self._host_rows = xp.upload(np.array(with_processor)) if with_processor else None

    def sample(self, logits: Array, top: int | None) -> dict[str, Array]:
        """The results, as named columns. `asked_logprobs` and `logits` cover only the rows that need them."""
        xp, scores, reported = self._xp, logits, logits
        finite = abs(logits.sum(-1)[:, None]) < inf
        if self._seen is not None:
            seen = xp.take(logits, self._seen)
            scores = xp.put(logits, self._seen, xp.where(seen < 0, seen * self._penalties, seen / self._penalties))
        if self._masks is not None:
            scores = xp.where(self._masks[self._mask_indexes], scores, -inf)

        tokens = xp.argmax(scores)
        if self._temperatures is not None:
            scaled, weights, order = self._weigh(xp.where(finite, scores, 0.0))
            tokens = xp.where(self._is_random, self._pick(weights, order), tokens)
            if self._is_processed is not None:
                kept = (weights if order is None else xp.put(weights, order, weights)) > 0
                reported = xp.where(self._is_processed, xp.where(kept, scaled, -inf), logits)

        columns = {"tokens": tokens, "finite": finite}
        if top is not None:
            total = xp.logsumexp(reported)
            best = xp.top(xp.where(finite, reported, 0.0), min(top, logits.shape[1])) if top else tokens[:, :0]
            columns["logprobs"] = xp.take(reported, tokens) - total
            columns["top"], columns["top_logprobs"] = best, xp.take(reported, best) - total
        if (rows := self._logprob_rows) is not None:
            columns["asked_logprobs"] = logits[rows, self._logprob_tokens] - xp.logsumexp(logits).reshape(-1)[rows]
        if self._host_rows is not None:
            columns["logits"] = logits[self._host_rows]
        return columns

    def _weigh(self, scores: Array) -> tuple[Array, Array, Array | None]:
        """The scaled scores, their weights, and the weights' order: likeliest first for top-k or top-p, else None."""
        xp, order = self._xp, None
        scaled = (scores - xp.max(scores)) / self._temperatures
        weights = xp.exp(scaled)
        if self._is_ranked is not None:
            ranks = xp.arange(scores.shape[1])
            order = xp.where(self._is_ranked, xp.argsort(scores), ranks)
            weights = xp.take(weights, order) * (ranks < self._top_k)
            sums = weights.cumsum(-1)
            weights = weights * ((sums - weights < self._top_p * sums[:, -1:]) | (ranks == 0))
        if self._min_p is not None:
            weights = weights * (weights >= self._min_p)
        return scaled, weights, order

    def _pick(self, weights: Array, order: Array | None) -> Array:
        """Sample by inverting the cumulative sum of the weights."""
        xp = self._xp
        # A parallel sum may rise by a rounding error where the weight is zero, and such a token must not be sampled.
        sums = weights.cumsum(-1) * (weights > 0)
        places = xp.argmax(xp.cast(sums > self._uniforms * xp.max(sums), "uint8"))
        return places if order is None else xp.take(order, places)
