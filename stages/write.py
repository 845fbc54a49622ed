from collections import defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import BrokenRun
from pipeline.tables.columns import ResultLayout
from pipeline.tables.reorder import Window

FIRST_ROWS = 100


class Write(Stage):
    """Puts each finished window back in input order, as one part of the result table."""

    needs = ("row", "row_index", "sample_index", "error", "window", "ends_window")
    writes_result = True

    def plan(self, schema: pa.Schema) -> pa.Schema:
        schema = super().plan(schema)
        self._layout = ResultLayout(schema, self.job.options.output)
        self._windows: dict[int, Window] = defaultdict(lambda: Window(self.job.options.sampling.n))
        self._next_window = self._rows_written = self._first_rows_failed = 0
        return schema

    def run(self, batches: Batches) -> Batches:
        try:
            for batch in batches:
                self._collect(batch)
                while self._windows[self._next_window].is_complete(first_row=self._rows_written):
                    self._write_next()
                self._give_up_if_hopeless(batch)
                yield batch
        finally:  # keeps the finished rows of a run that breaks off
            while any(window.rows for window in self._windows.values()):
                self._write_next()
        if self._rows_written != self.job.dataset.rows:
            raise BrokenRun(f"{self._rows_written} of {self.job.dataset.rows} rows came through. A stage lost some.")
        if not self._next_window:
            self.job.record.add_part(self._layout.schema.empty_table(), rows=0)

    def _collect(self, batch: pa.RecordBatch) -> None:
        self.job.metrics.count(batch)
        for number in pc.unique(batch["window"]).to_pylist():
            if number < self._next_window:
                raise BrokenRun("A row came through after its window was written. A stage doubled it.")
            rows = batch.filter(pc.equal(batch["window"], number))
            self._windows[number].add(rows, self._layout.arrange(rows))

    def _write_next(self) -> None:
        window = self._windows.pop(self._next_window, None)
        if window and window.rows:
            try:
                self.job.record.add_part(window.in_input_order(), window.rows)
            except BrokenRun:
                self._windows.clear()  # later parts would hide the gap
                raise
            self._rows_written += window.rows
        self._next_window += 1

    def _give_up_if_hopeless(self, batch: pa.RecordBatch) -> None:
        failed = batch.filter(pc.and_(pc.less(batch["row_index"], FIRST_ROWS), pc.is_valid(batch["error"])))
        self._first_rows_failed += len(failed)
        if self._first_rows_failed == FIRST_ROWS * self.job.options.sampling.n and self.job.dataset.rows > FIRST_ROWS:
            raise BrokenRun(f"The first {FIRST_ROWS} rows all failed. One of them says: {failed['error'][0]}")
