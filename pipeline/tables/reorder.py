"""Collects finished rows, which arrive in any order, into their windows: the runs of input rows sorted together."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.errors import BrokenRun

MAX_LOOSE_BATCHES = 64
DOUBLED = "A row came through twice. A stage doubled it."


def sample_places(rows: pa.Table | pa.RecordBatch, samples_per_row: int) -> NDArray[np.int64]:
    """Each sample's position in input order, which is by row and then by sample."""
    return np.asarray(rows["row_index"].to_numpy() * samples_per_row + rows["sample_index"].to_numpy())


def in_input_order(table: pa.Table, samples_per_row: int) -> pa.Table:
    """The table sorted by row and sample. Raises `BrokenRun` if a sample is there twice."""
    places, order = np.unique(sample_places(table, samples_per_row), return_index=True)
    if len(places) < len(table):
        raise BrokenRun(DOUBLED)
    return table.take(order)


class BatchBuffer:
    """Collects many small batches and merges them as they come, since even a batch of one row costs kilobytes."""

    def __init__(self) -> None:
        self.size = 0  # in rows
        self._merged: list[pa.RecordBatch] = []
        self._loose: list[pa.RecordBatch] = []

    def add(self, batch: pa.RecordBatch) -> None:
        self.size += len(batch)
        self._loose.append(batch)
        if len(self._loose) == MAX_LOOSE_BATCHES:
            self._merged, self._loose = [*self._merged, pa.concat_batches(self._loose)], []

    def table(self) -> pa.Table:
        return pa.Table.from_batches(self._merged + self._loose)


class Window(BatchBuffer):
    """The finished samples of one window of rows, in the order that they came."""

    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number
        self.rows = range(0)  # known once its last row has come


class Windows:
    """Sorts batches into the windows that their rows belong to."""

    def __init__(self, samples_per_row: int) -> None:
        self._samples_per_row = samples_per_row
        self._open: dict[int, Window] = {}

    def add(self, batch: pa.RecordBatch, columns: list[str]) -> Iterator[Window]:
        """Add these columns of the batch, and yield the windows that are now complete."""
        numbers = pc.unique(batch["window"]).to_pylist()
        for number in numbers:
            rows = batch if len(numbers) == 1 else batch.filter(pc.equal(batch["window"], number))
            window = self._open.setdefault(number, Window(number))
            window.add(rows.select(columns))
            for last in rows.select(["row_index", "window_rows"]).filter(rows["window_rows"].is_valid()).to_pylist():
                window.rows = range(last["row_index"] + 1 - last["window_rows"], last["row_index"] + 1)
            if window.rows and window.size >= len(window.rows) * self._samples_per_row:
                yield self._open.pop(number)

    def unfinished(self) -> list[Window]:
        return list(self._open.values())
