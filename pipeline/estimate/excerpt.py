"""A bounded subset of the rows that a job has left to do, and a way to run some of its stages on chosen rows."""

import heapq
import random
import time
from collections.abc import Iterable, Sequence
from itertools import tee
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.executor import LocalExecutor
from pipeline.dag.stage import Batches, Operator, Stage
from pipeline.plan.job import Job
from pipeline.tables.columns import with_columns
from pipeline.tables.pieces import WHOLE_ROW

MAX_ROWS = 2**15
MAX_BYTES = 64 * 2**20


class Excerpt(NamedTuple):
    """Blocks of consecutive rows, since neighbours often share a prefix. They are in random order."""

    blocks: list[pa.RecordBatch]
    rows_left: int  # in the whole dataset
    window_rows: int  # the most that the job holds in one window
    read_seconds: float  # for the whole dataset

    def sample(self, count: int) -> pa.Table:
        """Rows at random, so that no pattern in the dataset's order can bias them."""
        rows = pa.Table.from_batches(self.blocks)
        return rows.take(random.Random(0).sample(range(len(rows)), min(count, len(rows))))


def read_excerpt(load: Stage) -> Excerpt:
    """Read the whole dataset once. Each block gets a random key, and those with the highest are kept."""
    kept: list[tuple[float, pa.RecordBatch]] = []
    keys, start = random.Random(0), time.perf_counter()
    rows_left = window_rows = rows = size = 0
    for batch in load.run(iter(())):
        window_rows = max(window_rows, pc.max(batch["window_rows"]).as_py() or 0)
        if block := batch.filter(pc.invert(batch["resumed"])):
            heapq.heappush(kept, (keys.random(), block))
            rows_left, rows, size = rows_left + len(block), rows + len(block), size + block.nbytes
        while (rows > MAX_ROWS or size > MAX_BYTES) and len(kept) > 2:
            _, dropped = heapq.heappop(kept)
            rows, size = rows - len(dropped), size - dropped.nbytes
    blocks = [block for _, block in sorted(kept, reverse=True)]
    return Excerpt(blocks, rows_left, window_rows, time.perf_counter() - start)


class _Given(Stage):
    """Stands in for the node that loads, and yields these rows as one window."""

    buffer = 0

    def __init__(self, job: Job, name: str, rows: pa.RecordBatch) -> None:
        super().__init__(job, name)
        self._rows = rows

    def run(self, batches: Batches) -> Batches:
        count = len(self._rows)
        window = {"window": np.zeros(count, np.int32), "window_rows": [None] * (count - 1) + [count]}
        yield with_columns(self._rows, (), window)


class _Unwritten(Stage):
    """Stands in for the node that writes."""

    def run(self, batches: Batches) -> Batches:
        return batches


class _Watched(Stage):
    """Stands in for a node that gathers pieces, and keeps their columns under the `row_index` of their rows."""

    def __init__(self, gather: Stage, pieces: list[pa.Table]) -> None:
        super().__init__(gather.job, gather.name)
        self._gather, self._pieces = gather, pieces

    def run(self, batches: Batches) -> Batches:
        batches, kept = tee(batches)
        yield from self._gather.run(batches)
        table = pa.Table.from_batches(kept).sort_by("row_index")
        rows = pc.fill_null_forward(pc.struct_field(table[WHOLE_ROW], "row_index"))
        of_rows = {field.name for field in table[WHOLE_ROW].type} - {"sample_index", "error"}
        self._pieces.append(table.drop_columns([*of_rows, WHOLE_ROW]).append_column("row_index", rows))


def run_on(
    rows: pa.RecordBatch, operators: Sequence[Operator], job: Job, pieces: list[pa.Table] | None = None
) -> Iterable[pa.RecordBatch]:
    """What the last of these stages gives for the rows. Nothing is written. Gathered pieces are added to `pieces`."""

    def stand_in(operator: Operator) -> Operator:
        if not operator.inputs:
            return operator._replace(stage=_Given(job, operator.name, rows))
        if operator.stage.planned.plan.gathers and pieces is not None:
            return operator._replace(stage=_Watched(operator.stage, pieces))
        return operator._replace(stage=_Unwritten(job, operator.name)) if operator.stage.writes_result else operator

    with LocalExecutor(list(map(stand_in, operators)), job.metrics.stage_seconds).running() as batches:
        return list(batches)
