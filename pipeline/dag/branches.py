"""Fan-out and fan-in of streams of batches.

Batches are pulled, never pushed. A join pulls only from the branch that is behind, so no branch can block another, and
a branch gets ahead only by what it buffers itself, such as a window that it sorts.
"""

import threading
from collections import deque
from collections.abc import Sequence
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Batches
from pipeline.errors import BrokenRun
from pipeline.tables.columns import with_columns
from pipeline.tables.reorder import DOUBLED, sample_places
from pipeline.tables.repeats import repeated

Place = tuple[pa.RecordBatch, int]  # a batch, and the index of a row in it


def fork(batches: Batches, readers: int) -> list[Batches]:
    """Like `itertools.tee`, but safe for threads, and a batch is let go as soon as all have read it."""
    unread: list[deque[pa.RecordBatch | BaseException | None]] = [deque() for _ in range(readers)]
    pulling = threading.Lock()

    def pull() -> pa.RecordBatch | BaseException | None:
        try:
            return next(batches, None)
        except BaseException as error:  # every reader must raise it, and not mistake it for the end
            return error

    def read(mine: deque[pa.RecordBatch | BaseException | None]) -> Batches:
        while True:
            if not mine:
                with pulling:
                    if not mine:
                        item = pull()
                        for queue in unread:
                            queue.append(item)
            if isinstance(item := mine.popleft(), BaseException):
                raise item
            if item is None:
                return
            yield item

    return [batches] if readers == 1 else [read(queue) for queue in unread]


def join(branches: Sequence[Batches], samples: Sequence[int]) -> Batches:
    """Join by row and sample. A branch with one sample for each row is repeated for every sample of the others."""
    most = max(samples)
    branches = [
        branch if count == most else _repeated(branch, most) for branch, count in zip(branches, samples, strict=True)
    ]
    waiting: list[dict[int, Place]] = [{} for _ in branches]
    delivered = dict.fromkeys(range(len(branches)), 0)
    while delivered:
        side = min(delivered, key=delivered.__getitem__)
        if (batch := next(branches[side], None)) is None:
            del delivered[side]
            continue
        delivered[side] += len(batch)
        keys = sample_places(batch, most).tolist()
        expected = len(waiting[side]) + len(keys)
        waiting[side].update((key, (batch, index)) for index, key in enumerate(keys))
        if len(waiting[side]) != expected:
            raise BrokenRun(DOUBLED)
        whole = [key for key in keys if all(key in rows for rows in waiting)]
        yield _merged([_gathered([rows.pop(key) for key in whole]) for rows in waiting]) if whole else batch[:0]


def _repeated(branch: Batches, times: int) -> Batches:
    for rows in branch:
        for start, batch in repeated(rows, times):
            yield with_columns(batch, (), {"sample_index": np.arange(start, start + len(batch)) % times})


def _gathered(places: list[Place]) -> pa.RecordBatch:
    runs = (list(run) for _, run in groupby(places, lambda place: id(place[0])))
    return pa.concat_batches([run[0][0].take([index for _, index in run]) for run in runs])


def _merged(sides: list[pa.RecordBatch]) -> pa.RecordBatch:
    """The columns of all the branches. A shared column was added before the fork, so only `error` can differ."""
    fields = {field.name: field for side in sides for field in side.schema}
    columns = {name: side[name] for side in reversed(sides) for name in side.schema.names}
    columns["error"] = pc.coalesce(*(side["error"] for side in sides))
    return pa.RecordBatch.from_arrays([columns[name] for name in fields], schema=pa.schema(fields.values()))
