"""Collects finished rows, which arrive in any order, into their windows: the runs of input rows sorted together."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import BrokenRun

MAX_LOOSE_BATCHES = 64


class BatchBuffer:
    """Collects many small batches and merges them as they come, since even a batch of one row costs kilobytes."""

    def __init__(self) -> None:
        self._merged: list[pa.RecordBatch] = []
        self._loose: list[pa.RecordBatch] = []

    def __bool__(self) -> bool:
        return bool(self._merged or self._loose)

    def add(self, batch: pa.RecordBatch) -> None:
        self._loose.append(batch)
        if len(self._loose) == MAX_LOOSE_BATCHES:
            self._merged, self._loose = [*self._merged, pa.concat_batches(self._loose)], []

    def table(self) -> pa.Table:
        return pa.Table.from_batches(self._merged + self._loose)


class Window:
    """The finished samples of one window of rows. They come in any order."""

    def __init__(self, samples_per_row: int) -> None:
        self.rows: range | None = None  # known once its last row has come
        self._samples_per_row = samples_per_row
        self._samples = 0
        self._batches = BatchBuffer()

    @property
    def is_complete(self) -> bool:
        return self.rows is not None and self._samples >= len(self.rows) * self._samples_per_row

    def add(self, batch: pa.RecordBatch, columns: list[str]) -> None:
        self._samples += len(batch)
        for last in batch.select(["row_index", "window_rows"]).filter(pc.is_valid(batch["window_rows"])).to_pylist():
            self.rows = range(last["row_index"] + 1 - last["window_rows"], last["row_index"] + 1)
        self._batches.add(batch.select(columns))

    def table(self) -> pa.Table:
        return self._batches.table()

    def in_input_order(self) -> pa.Table:
        table = self.table()
        places = table["row_index"].to_numpy() * self._samples_per_row + table["sample_index"].to_numpy()
        order = np.argsort(places)
        if not np.diff(places[order]).all():
            raise BrokenRun("A row came through twice. A stage doubled it.")
        return table.take(order)


class Windows:
    """Sorts batches into the windows that their rows belong to."""

    def __init__(self, samples_per_row: int) -> None:
        self._open: dict[int, Window] = defaultdict(lambda: Window(samples_per_row))

    def add(self, batch: pa.RecordBatch, columns: list[str]) -> Iterator[Window]:
        """Add these columns of the batch, and yield the windows that are now complete."""
        numbers = pc.unique(batch["window"]).to_pylist()
        for number in numbers:
            rows = batch if len(numbers) == 1 else batch.filter(pc.equal(batch["window"], number))
            self._open[number].add(rows, columns)
            if self._open[number].is_complete:
                yield self._open.pop(number)

    def unfinished(self) -> list[Window]:
        return list(self._open.values())
