import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.dag.stage import Batches, Stage
from pipeline.media.item import from_cell
from pipeline.plan.job import Job
from pipeline.tables.columns import scratch, with_columns
from pipeline.tables.reorder import Window, Windows

SHARED = scratch("shared_tokens", pa.int64())  # with the row before


class PrefixMatch(Stage):
    """Sorts each window by token ids and media, which is depth-first order of the prompts' trie.

    With `sort` off, rows pass at once, and the trie is only measured.
    """

    buffer = 1  # a batch here is a whole window

    def __init__(self, job: Job, name: str, sort: bool = True) -> None:
        super().__init__(job, name)
        self._sort = sort

    def plan(self, schema: pa.Schema) -> pa.Schema:
        step = self.step
        names = ["input_ids", *["media"] * step.has_media, *["history_tokens"] * bool(step.follows)]
        names += ["adapter"] * bool(step.adapters)
        self.needs = [step.column(name) for name in names]
        self.adds = step.fields([SHARED] * self._sort)
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        windows = Windows(self.samples)
        for batch in batches:
            for window in windows.add(batch, batch.schema.names if self._sort else list(self.needs)):
                ordered = self._ordered(window)
                if self._sort:
                    yield ordered
            if not self._sort:
                yield batch
        rest = [*map(self._ordered, windows.unfinished())]  # a worker of a cluster has only part of a window
        yield from rest if self._sort else ()

    def _ordered(self, whole: Window) -> pa.RecordBatch:
        step, window = self.step, pa.concat_batches(whole.table().to_batches())
        prompts = window[step.column("input_ids")]
        tokens, offsets = prompts.values.to_numpy(), prompts.offsets.to_numpy()
        if step.has_media:
            tokens = _keyed(tokens, offsets, window[step.column("media")])
        if step.adapters:
            tokens = _by_adapter(tokens, offsets, window[step.column("adapter")])
        # As byte strings, which Arrow can sort. Any order of the tokens keeps prefixes together.
        buffers = [None, pa.py_buffer(offsets * tokens.itemsize), pa.py_buffer(tokens)]
        order = pc.sort_indices(pa.Array.from_buffers(pa.large_binary(), len(prompts), buffers))
        shared = _shared_lengths(tokens, offsets, order.to_pylist())
        # An earlier step has counted a follow-up's history.
        known = window[step.column("history_tokens")].to_numpy() if step.follows else 0
        self.job.metrics.add(prefill_tokens_optimal=int((np.diff(offsets) - np.maximum(shared, known)).clip(0).sum()))
        is_sorted = self._sort and self.job.options.prefix_match.enabled
        window = with_columns(window, self.adds, step.values({SHARED.name: shared * is_sorted}))
        return window.take(order) if is_sorted else window


def _keyed(tokens: NDArray[np.int32], offsets: NDArray[np.int64], media: pa.Array) -> NDArray[np.int32]:
    """Placeholders become 31 bits of their item's key. That is enough to sort by; the cache uses them all."""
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
    """For each prompt, with the one before it in `order`."""
    shared, previous = np.zeros(len(order), np.int64), tokens[:0]
    for index in order:
        prompt = tokens[offsets[index] : offsets[index + 1]]
        overlap = min(len(prompt), len(previous))
        differences = np.flatnonzero(prompt[:overlap] != previous[:overlap])
        shared[index], previous = differences[0] if len(differences) else overlap, prompt
    return shared
