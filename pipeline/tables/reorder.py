import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import BrokenRun

MOST_LOOSE_BATCHES = 64


class Window:
    """The finished samples of one window of rows. They come in any order."""

    def __init__(self, samples_per_row: int) -> None:
        self._samples_per_row = samples_per_row
        self._samples = 0
        self._last_row: int | None = None
        self._merged: list[pa.RecordBatch] = []
        self._loose: list[pa.RecordBatch] = []

    @property
    def rows(self) -> int:
        return self._samples // self._samples_per_row

    def add(self, flowing: pa.RecordBatch, result: pa.RecordBatch) -> None:
        self._samples += len(flowing)
        for last_row in flowing["row_index"].filter(flowing["ends_window"]).to_pylist():
            self._last_row = last_row
        places = pc.add(pc.multiply(flowing["row_index"], self._samples_per_row), flowing["sample_index"])
        self._loose.append(pa.record_batch([places, result.to_struct_array()], names=["place", "result"]))
        if len(self._loose) == MOST_LOOSE_BATCHES:  # a batch of one row costs kilobytes
            self._merged, self._loose = [*self._merged, pa.concat_batches(self._loose)], []

    def is_complete(self, first_row: int) -> bool:
        return self._last_row is not None and first_row + self.rows > self._last_row

    def in_input_order(self) -> pa.Table:
        table = pa.Table.from_batches(self._merged + self._loose).sort_by("place")
        if not np.diff(table["place"].to_numpy()).all():
            raise BrokenRun("A row came through twice. A stage doubled it.")
        return pa.Table.from_struct_array(table["result"])
