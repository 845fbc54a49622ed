import pyarrow as pa
import pyarrow.compute as pc

MOST_LOOSE_BATCHES = 64


class Window:
    """The finished rows of one window. They come in any order, each with all its samples."""

    def __init__(self) -> None:
        self.rows = 0
        self._last_row: int | None = None
        self._merged: list[pa.RecordBatch] = []
        self._loose: list[pa.RecordBatch] = []

    def add(self, flowing: pa.RecordBatch, result: pa.RecordBatch) -> None:
        self.rows += len(pc.unique(flowing["row_index"]))
        for last_row in flowing["row_index"].filter(flowing["ends_window"]).to_pylist():
            self._last_row = last_row
        columns = [flowing["row_index"], flowing["sample_index"], result.to_struct_array()]
        self._loose.append(pa.record_batch(columns, names=["row", "sample", "result"]))
        if len(self._loose) == MOST_LOOSE_BATCHES:  # a batch of one row costs kilobytes
            self._merged, self._loose = [*self._merged, pa.concat_batches(self._loose)], []

    def is_complete(self, first_row: int) -> bool:
        return self._last_row == first_row + self.rows - 1

    def in_input_order(self) -> pa.Table:
        table = pa.Table.from_batches(self._merged + self._loose)
        return pa.Table.from_struct_array(table.sort_by([("row", "ascending"), ("sample", "ascending")])["result"])
