"""Writes a job's finished rows, which arrive in any order, to its journal and then to the parts of its table."""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.errors import BrokenRun
from pipeline.results.job_record import JobRecord
from pipeline.results.journal import INPUT_PREFIX
from pipeline.tables.columns import ResultLayout
from pipeline.tables.reorder import BatchBuffer, Window, Windows, in_input_order
from pipeline.tables.repeats import repeated

FLUSH_SECONDS = 2.0
FRAME_BYTES = 16 * 2**20  # writing one copies it several times


class Flusher:
    """Calls `flush` in a thread every few seconds, and once more when it is closed."""

    def __init__(self, flush: Callable[[], None]) -> None:
        self._flush = flush
        self._failure: Exception | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._keep_flushing, name="journal", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
        self.check()
        self._flush()

    def _keep_flushing(self) -> None:
        try:
            while not self._closed.wait(FLUSH_SECONDS):
                self._flush()
        except Exception as error:
            self._failure = error


class ResultWriter:
    """A thread saves new answers to the journal every few seconds. A window with all its rows becomes a part."""

    def __init__(self, record: JobRecord, layout: ResultLayout) -> None:
        self._record = record
        self._layout = layout
        self._windows = Windows(layout.samples)
        self._inputs: dict[int, BatchBuffer] = defaultdict(BatchBuffer)  # each window's input cells, once for a row
        self._written = {span.number for span in record.resume_state.spans if span.stays}
        # The end row of each written part, by its first row.
        self._part_ends = {span.first: span.end for span in record.resume_state.spans if span.stays}
        self.rows_in_parts = self._first_unwritten_row(0)  # every row before this one is in a part

        self._unsaved: dict[int, BatchBuffer] = defaultdict(BatchBuffer)  # for the journal, by window
        self._new_samples = self._saved_samples = 0
        self._adding = threading.Lock()
        self._flusher = Flusher(self._flush)

    def add(self, batch: pa.RecordBatch) -> None:
        self._flusher.check()
        for number in pc.unique(batch["window"]).to_pylist():
            if number in self._written:
                raise BrokenRun("A row came through after its window was written. A stage doubled it.")
            in_window = pc.equal(batch["window"], number)
            if len(new := np.flatnonzero(pc.and_not(in_window, batch["resumed"]))):
                answers = self._journalled(batch, new)
                with self._adding:
                    self._unsaved[number].add(answers)
                    self._new_samples += len(answers)
            is_first = pc.and_(in_window, pc.equal(batch["sample_index"], 0))
            self._inputs[number].add(batch.select(["row_index", "row"]).filter(is_first))
        columns = ["resumed", *self._layout.answer_schema.names]
        for window in self._windows.add(batch.select([*columns, "window", "window_rows"]), columns):
            self._write(window)

    def close(self) -> None:
        self._flusher.close()

    def _journalled(self, batch: pa.RecordBatch, new: NDArray[np.intp]) -> pa.RecordBatch:
        """The answers at these places, with the input's cells beside each row's first sample."""
        answers = batch.select(self._layout.answer_schema.names).take(new)
        firsts = pa.array(new, mask=answers["sample_index"].to_numpy() > 0)
        inputs = pa.RecordBatch.from_struct_array(batch["row"]).select(self._layout.kept)
        names = [*answers.column_names, *(INPUT_PREFIX + name for name in inputs.column_names)]
        return pa.record_batch([*answers.columns, *(column.take(firsts) for column in inputs.columns)], names)

    def _write(self, window: Window) -> None:
        """Write a complete window as a part, with the stored answers of its resumed rows."""
        number, table = window.number, in_input_order(window.table(), self._layout.samples)
        answers, resumed = table.select(self._layout.answer_schema.names), table["resumed"].to_numpy()
        if resumed.any():
            stored = self._record.resume_state.answers(number, np.unique(table["row_index"].to_numpy()[resumed]))
            order = np.where(resumed, len(answers) + np.cumsum(resumed) - 1, np.arange(len(answers)))
            answers = pa.concat_tables([answers, stored]).take(order)
        self._part_ends[window.rows.start] = window.rows.stop
        inputs = self._inputs.pop(number).table().sort_by("row_index")
        rows = [batch["row"] for piece in inputs.to_batches() for _, batch in repeated(piece, self._layout.samples)]
        rows_in_parts = self._first_unwritten_row(self.rows_in_parts)
        self._record.add_part(number, self._layout.arrange(pa.chunked_array(rows), answers), rows_in_parts)
        with self._adding:
            self._unsaved.pop(number, None)
        self._written.add(number)
        self.rows_in_parts = rows_in_parts

    def _first_unwritten_row(self, row: int) -> int:
        while row in self._part_ends:
            row = self._part_ends[row]
        return row

    def _flush(self) -> None:
        with self._adding:
            unsaved, self._unsaved = self._unsaved, defaultdict(BatchBuffer)
            before, self._saved_samples = self._saved_samples, self._new_samples
        if self._saved_samples > before:
            rows_done = self._record.resume_state.rows_resumed + self._saved_samples // self._layout.samples
            self._record.add_answers(self._frames(unsaved.values()), rows_done)

    def _frames(self, windows: Iterable[BatchBuffer]) -> Iterator[pa.Table]:
        for answers in map(BatchBuffer.table, windows):
            step = max(len(answers) * FRAME_BYTES // answers.nbytes, 1)
            for frame in (answers.slice(start, step) for start in range(0, len(answers), step)):
                yield frame.filter(pc.greater_equal(frame["row_index"], self.rows_in_parts))
