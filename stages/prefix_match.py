"""The node that sorts rows so that prompts with a common prefix run together, and the cache can share it."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.dag.stage import Batches, Stage
from pipeline.media.item import from_cell
from pipeline.plan.job import Job
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.tables.columns import scratch_field, with_columns
from pipeline.tables.reorder import Window, Windows
from pipeline.tasks.task import TaskConfig

SHARED = scratch_field("shared_tokens", pa.int64())  # tokens in common with the previous row


class PrefixMatch(Stage):
    """Sorts each window by token ids and media, which is depth-first order of the prompts' trie.

    With `sort` off, rows pass at once, and the trie is only measured.
    """

    buffer = 1  # a batch here is a whole window

    def __init__(self, job: Job, name: str, sort: bool = True) -> None:
        super().__init__(job, name)
        self._sort = sort

    def plan(self, upstream: Upstream) -> StagePlan:
        return StagePlan(upstream.task_config(self.name).fields([SHARED] if self._sort else []))

    def run(self, batches: Batches) -> Batches:
        config, windows = self.planned.upstream.task_config(self.name), Windows(self.planned.samples)
        measured = [config.column(name) for name in ("input_ids", "media", "history_tokens", "adapter")]
        for batch in batches:
            kept = [name for name in batch.schema.names if self._sort or name in measured]
            for window in windows.add(batch, kept):
                ordered = self._ordered(window, config)
                if self._sort:
                    yield ordered
            if not self._sort:
                yield batch
        rest = [self._ordered(window, config) for window in windows.unfinished()]  # a worker has only part of a window
        yield from rest if self._sort else ()

    def _ordered(self, whole: Window, config: TaskConfig) -> pa.RecordBatch:
        """Sort a window, and count the tokens that a perfect cache would have to compute for it."""
        window = pa.concat_batches(whole.table().to_batches())
        prompts = window[config.column("input_ids")]
        tokens, offsets = prompts.values.to_numpy(), prompts.offsets.to_numpy()
        if config.has_media:
            tokens = _by_media(tokens, offsets, window[config.column("media")])
        if config.adapters:
            tokens = _by_adapter(tokens, offsets, window[config.column("adapter")])
        # As byte strings, which Arrow can sort. Any order of the tokens keeps prefixes together.
        buffers = [None, pa.py_buffer(offsets * tokens.itemsize), pa.py_buffer(tokens)]
        order = pc.sort_indices(pa.Array.from_buffers(pa.large_binary(), len(prompts), buffers))
        shared = _shared_lengths(tokens, offsets, order.to_pylist())
        if config.checkpoint.architecture.is_bidirectional:  # every token depends on the whole text
            shared[shared < np.diff(offsets)] = 0
        # An earlier task has counted a follow-up's history.
        known = window[config.column("history_tokens")].to_numpy() if config.follows else 0
        self.job.metrics.add(prefill_tokens_optimal=int((np.diff(offsets) - np.maximum(shared, known)).clip(0).sum()))
        is_sorted = self._sort and self.job.options.prefix_match.enabled
        values = config.values({SHARED.name: shared if is_sorted else np.zeros_like(shared)})
        window = with_columns(window, self.planned.plan.adds, values)
        return window.take(order) if is_sorted else window


def _by_media(tokens: NDArray[np.int32], offsets: NDArray[np.int64], media: pa.Array) -> NDArray[np.int32]:
    """The tokens as sort keys, with each media placeholder replaced by 31 bits of its item's cache key."""
    keys = tokens.copy()
    for offset, row in zip(offsets, media, strict=False):
        for item, runs in from_cell(row.as_py()):
            for start, length in runs:
                keys[offset + start : offset + start + length] = ~(item.key % 2**31)
            # The bytes that sort first are the file's, so that the pages of a document run together.
            keys[offset + runs[0][0]] = ~(item.key % 2**15 << 16 | int(item.digest[:4], 16))
    return keys


def _by_adapter(tokens: NDArray[np.int32], offsets: NDArray[np.int64], folders: pa.Array) -> NDArray[np.int32]:
    """Rows of different adapters share nothing, so each pair of an adapter and a first token gets a key of its own."""
    keys, pairs = tokens.copy(), dict[tuple[str, int], int]()
    for offset, folder in zip(offsets, folders.to_pylist(), strict=False):
        if folder:
            keys[offset] = ~pairs.setdefault((folder, int(tokens[offset])), len(pairs))
    return keys


def _shared_lengths(tokens: NDArray[np.int32], offsets: NDArray[np.int64], order: list[int]) -> NDArray[np.int64]:
    """How many tokens each prompt shares with the one before it in `order`."""
    shared, previous = np.zeros(len(order), np.int64), tokens[:0]
    for index in order:
        prompt = tokens[offsets[index] : offsets[index + 1]]
        overlap = min(len(prompt), len(previous))
        differences = np.flatnonzero(prompt[:overlap] != previous[:overlap])
        shared[index], previous = differences[0] if len(differences) else overlap, prompt
    return shared
