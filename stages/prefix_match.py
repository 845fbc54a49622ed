import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.dag.stage import Batches, Stage
from pipeline.media.item import from_cell


class PrefixMatch(Stage):
    """Sorts each window by token ids and media, which is depth-first order of the prompts' trie."""

    needs = ("input_ids", "window_rows")
    buffer = 1  # a batch here is a whole window

    def run(self, batches: Batches) -> Batches:
        pending: list[pa.RecordBatch] = []
        for batch in batches:
            start = 0
            for last in pc.indices_nonzero(batch["window_rows"].is_valid()).to_pylist():
                window, pending = pa.concat_batches([*pending, batch.slice(start, last + 1 - start)]), []
                yield self._ordered(window)
                start = last + 1
            pending.append(batch.slice(start))
        if any(pending):  # only when an earlier stage has reordered the rows
            yield self._ordered(pa.concat_batches(pending))

    def _ordered(self, window: pa.RecordBatch) -> pa.RecordBatch:
        prompts = window["input_ids"]
        tokens, offsets = prompts.values.to_numpy(), prompts.offsets.to_numpy()
        if "media" in window.schema.names:
            tokens = _keyed(tokens, offsets, window["media"])
        # As byte strings, which Arrow can sort. Any order of the tokens keeps prefixes together.
        buffers = [None, pa.py_buffer(offsets * tokens.itemsize), pa.py_buffer(tokens)]
        order = pc.sort_indices(pa.Array.from_buffers(pa.large_binary(), len(prompts), buffers))
        self.job.metrics.prefill_tokens_optimal += _trie_size(tokens, offsets, order.to_pylist())
        return window.take(order) if self.job.options.prefix_match.enabled else window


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


def _trie_size(tokens: NDArray[np.int32], offsets: NDArray[np.int64], order: list[int]) -> int:
    nodes, previous = 0, tokens[:0]
    for index in order:
        prompt = tokens[offsets[index] : offsets[index + 1]]
        overlap = min(len(prompt), len(previous))
        differences = np.flatnonzero(prompt[:overlap] != previous[:overlap])
        nodes += len(prompt) - (int(differences[0]) if len(differences) else overlap)
        previous = prompt
    return nodes
