"""Sampling in Triton, by the native sampler's rules, with no sort and no float32 copy of the logits.

One upload holds every row's settings. A scan, spread over the GPU however few the rows are, reads the logits once. Then
a program for each row reads again only the words that can matter. Sums have a fixed order, so a run repeats.
"""

from array import array
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any

import numpy as np
import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.device.sampling import BELOW_ONE, MIN_TEMPERATURE, SOFTMAX, Columns
from pipeline.backends.draws import Draws, any_has, are_alike
from pipeline.backends.specs import LogitTransform
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.kernels import sampling_scores as layout
from pipeline.backends.torch.kernels.sampling_pick import FIRST_TOP, IS_FINITE, LOGPROB, NUM_TOP, pick
from pipeline.backends.torch.kernels.sampling_scores import Inputs, Sizes, scan, scatter_edits
from pipeline.core.masks import mask_words
from pipeline.core.step import SamplingMetadata

MOST_LOGITS = 2**28  # held at once: 1,024 rows of the largest vocabularies
CHUNK_GROUPS, SCAN_WARPS = 512, 8
TILE_GROUPS, PICK_WARPS = 512, 8
# A fused multiply-add in only one of the places that compute a score would make it differ from itself.
OPTIONS = {"enable_fp_fusion": False, "num_stages": 1}

_settings_of = attrgetter("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "processed")


class TritonSampling:
    """A `SamplingKernel`. Nothing but the vocabulary and the logits' type is compiled in, so its trial compiles it."""

    def __init__(self, xp: TorchArrays, vocabulary_size: int) -> None:
        self._xp = xp
        words = mask_words(vocabulary_size)
        chunk, tile = (min(groups, triton.next_power_of_2(4 * words)) for groups in (CHUNK_GROUPS, TILE_GROUPS))
        chunks = triton.cdiv(4 * words, chunk)
        self._sizes = Sizes(vocabulary_size, words, chunk, chunks, triton.next_power_of_2(chunks), tile)

    def most_rows(self, vocabulary_size: int) -> int:
        return MOST_LOGITS // vocabulary_size

    def new_masks(self, shape: tuple[int, int]) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, pin_memory=self._xp.device.type == "cuda")

    def sample(
        self,
        logits: Tensor,
        transform: LogitTransform | None,
        draws: Draws,
        top: int | None,
        last_tokens: Tensor | None,
    ) -> dict[str, Tensor]:
        sizes, rows, transform = self._sizes, len(logits), transform or LogitTransform()
        host_table, (penalised, biases, asked) = _table(draws, sizes.vocabulary)
        table = self._xp.upload(host_table)

        def new(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return table.new_empty(shape, dtype=dtype)

        inputs = Inputs(
            logits.contiguous(),
            table,
            table if draws.masks is None else draws.masks.to(table.device, non_blocking=True, copy=True),
            new(rows, sizes.words, dtype=torch.int32) if penalised else table,
            new(rows, sizes.words, dtype=torch.int32) if biases else table,
            new(max(biases, 1), 32),
        )
        if penalised or biases:
            last = table if last_tokens is None else last_tokens.int()
            scatter_edits[rows,](inputs, last, last.stride(0), sizes, **OPTIONS)

        wanted = min(top or 0, sizes.vocabulary) if top is not None or asked else -1
        maxima = new(rows, sizes.words)
        findings = (
            new(rows, layout.STATISTICS.value, sizes.chunks),
            maxima,
            maxima if wanted < 0 else new(*maxima.shape),
        )
        scalars = float(transform.scale), float(transform.soft_cap or 0), int(draws.masks is not None), wanted
        results, logprobs = new(rows, FIRST_TOP.value + 2 * max(wanted, 0), dtype=torch.int32), new(max(asked, 1))
        words = new(rows, sizes.words, dtype=torch.int32)
        scan[rows, sizes.chunks](inputs, *scalars, *findings, sizes, num_warps=SCAN_WARPS, **OPTIONS)
        pick[rows,](inputs, *scalars, *findings, words, results, logprobs, sizes, num_warps=PICK_WARPS, **OPTIONS)
        return {"tokens": results, "asked_logprobs": logprobs} if asked else {"tokens": results}

    def read(self, columns: Columns, top: int | None) -> Columns:
        results = columns["tokens"]
        columns |= {"tokens": results[:, :1], "finite": results[:, IS_FINITE.value, None] != 0}
        if top is None:
            return columns
        tokens, logprobs = np.hsplit(results[:, FIRST_TOP.value :], 2)
        is_stored = np.arange(tokens.shape[1]) < results[:, NUM_TOP.value, None]
        logprobs = np.where(is_stored, logprobs.view(np.float32), -np.inf)
        order = np.argsort(-logprobs, kind="stable")  # equal ones were stored in the order of their tokens
        return columns | {
            "logprobs": results[:, LOGPROB.value].view(np.float32),
            "top": np.take_along_axis(tokens, order, 1),
            "top_logprobs": np.take_along_axis(logprobs, order, 1),
        }


def _table(draws: Draws, vocabulary_size: int) -> tuple[NDArray[np.int32], tuple[int, int, int]]:
    """`Inputs.table`, and how many penalised tokens, biases and asked tokens it lists."""
    rows = draws.rows
    distinct = rows[:1] if are_alike(rows) else rows
    lines = np.zeros((layout.LINES, len(rows) + 1), np.int32)
    lines[:, :-1] = _settings(tuple(map(_settings_of, distinct)), vocabulary_size)
    lines.view(np.float32)[layout.UNIFORM.value, :-1] = np.minimum(draws.uniforms, BELOW_ONE)

    lists, end = [], lines.size
    for line, field, listed in _LISTS:
        lines[line], values = end, lines[0, :0]
        if any_has(distinct, field):
            lengths, values = listed(rows)
            lines[line, 1:] += np.cumsum(lengths)
        lists.append(values)
        end += len(values)
    return np.concatenate([lines.ravel(), *lists]), (len(lists[0]), len(lists[1]) // 2, len(lists[2]))


@lru_cache(1)
def _settings(rows: tuple[tuple[float, ...], ...], vocabulary_size: int) -> NDArray[np.int32]:
    """The table's column for each of these settings, without its noise and its lists. Most steps repeat the last's."""
    settings = np.fromiter(chain.from_iterable(rows), np.float64).reshape(len(rows), -1).T
    is_random, lines = settings[0] > 0, np.zeros((layout.LINES, len(rows)), np.int32)
    temperature, top_k, top_p, min_p = np.where(is_random, settings[:4], np.array(SOFTMAX[:4])[:, None])
    floats = lines.view(np.float32)
    floats[layout.TEMPERATURE.value] = temperature.clip(MIN_TEMPERATURE, 1 / MIN_TEMPERATURE)
    floats[layout.TOP_K.value] = np.where(top_k < vocabulary_size, top_k, 0)
    floats[layout.TOP_P.value], floats[layout.MIN_P.value], floats[layout.PENALTY.value] = top_p, min_p, settings[4]
    lines[layout.IS_RANDOM.value], lines[layout.IS_PROCESSED.value] = is_random, settings[5]
    return lines


def _joined(lists: Sequence[Sequence[int]]) -> tuple[list[int], NDArray[np.int32]]:
    """Their lengths, and all their entries."""
    arrays = (items if isinstance(items, array) else array("i", items) for items in lists)
    return [*map(len, lists)], np.frombuffer(b"".join(arrays), np.int32)


def _biases(rows: list[SamplingMetadata]) -> tuple[list[int], NDArray[np.int32]]:
    lengths, tokens = _joined([row.biases.tokens if row.biases else () for row in rows])
    values = np.frombuffer(b"".join(row.biases.values for row in rows if row.biases)).astype(np.float32)
    return [2 * length for length in lengths], np.stack([tokens, values.view(np.int32)], 1).ravel()


_LISTS: list[tuple[int, str, Callable[[list[SamplingMetadata]], tuple[Any, NDArray[np.int32]]]]] = [
    (layout.PENALISED.value, "penalised", lambda rows: _joined([row.penalised for row in rows])),
    (layout.BIASES.value, "biases", _biases),
    (layout.ASKED.value, "logprob_tokens", lambda rows: _joined([row.logprob_tokens for row in rows])),
]
