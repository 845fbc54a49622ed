"""Shards: runs of a sorted window's rows that go to one worker each. A shard's answers come back in pieces."""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.dag.stage import Batches

MAX_PIECES = 16


def cut(shared: NDArray[np.int64], work: NDArray[np.int64], count: int) -> list[slice]:
    """Divide rows into `count` shards of about equal work, cutting where neighbours share the fewest tokens.

    `shared` has the tokens that each row shares with the one before it, which a cut there would compute again.
    """
    before = np.cumsum(work) - work
    edges = [0]
    for left in range(min(count, len(work)), 1, -1):
        start, done = edges[-1] + 1, before[edges[-1]]
        target = done + (before[-1] + work[-1] - done) / left
        end = min(max(np.searchsorted(before, 2 * target - done), start + 1), len(work) - left + 2)
        edges.append(start + int(np.argmin(shared[start:end] + np.abs(before[start:end] - target))))
    return [slice(*pair) for pair in pairwise([*edges, len(work)])]


def in_pieces(shard: pa.RecordBatch, samples: int, answers: Batches) -> Iterator[pa.RecordBatch | None]:
    """Group a shard's answers into pieces that always hold the same rows, in whatever order those finish.

    Ray retries a dead worker's task and skips as many outputs as it has already had. So this loses and doubles no row.
    """
    rows = np.unique(indexes := shard["row_index"].to_numpy(), return_index=True)[1]
    size = -(-len(rows) // MAX_PIECES)
    piece_of = {row: at // size for at, row in enumerate(indexes[np.sort(rows)].tolist())}
    missing = (np.bincount(list(piece_of.values())) * samples).tolist()
    found: dict[int, list[pa.RecordBatch]] = defaultdict(list)
    sent, last = 0, len(missing) - 1
    for batch in answers:
        # A row that a stage made up or doubled goes with the last piece, for the writer to report.
        pieces = np.array([piece_of.get(row, last) for row in batch["row_index"].to_pylist()])
        pieces[pieces < sent] = last
        for piece, count in zip(*np.unique(pieces, return_counts=True), strict=True):
            found[piece].append(batch.filter(pieces == piece))
            missing[piece] -= count
        while sent < last and missing[sent] <= 0:
            yield pa.concat_batches(found.pop(sent))
            sent += 1
    for piece in range(sent, last + 1):
        yield pa.concat_batches(found[piece]) if found[piece] else None


def pack(rows: pa.RecordBatch | None, **metadata: Any) -> pa.Table:
    """Wrap rows and JSON metadata as a table of one row, so that Ray neither splits them nor converts their types."""
    stream = pa.BufferOutputStream()
    if rows is not None:
        with pa.ipc.new_stream(stream, rows.schema) as writer:
            writer.write_batch(rows)
    return pa.table(
        {"rows": pa.array([stream.getvalue().to_pybytes()], pa.large_binary()), "metadata": [json.dumps(metadata)]}
    )


def unpack(block: pa.Table) -> tuple[pa.RecordBatch | None, dict[str, Any]]:
    ((content,), (metadata,)) = block["rows"].to_pylist(), block["metadata"].to_pylist()  # copies, to free Ray's store
    return pa.ipc.open_stream(content).read_next_batch() if content else None, json.loads(metadata)
