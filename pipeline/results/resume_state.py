"""Works out, from a result folder's parts and journal, which rows a resumed job need not compute again."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.results.folder import ResultFolder
from pipeline.results.journal import last_answers
from pipeline.results.parts import as_stored
from pipeline.tables.columns import ResultLayout

Rows = NDArray[np.int64]


class Span(NamedTuple):
    """The range of input rows that belongs in one part."""

    number: int
    first: int
    end: int
    on_disk: bool  # the part exists and is undamaged
    stays: bool  # and it need not be written again


class ResumeState:
    """The rows that earlier runs finished. It is empty until `recover` is called."""

    def __init__(self, folder: ResultFolder, layout: ResultLayout) -> None:
        self.spans: list[Span] = []  # they cover the first rows without a gap
        self.rows_resumed = 0
        self.rows_failed = 0  # among the resumed rows
        self._folder = folder
        self._layout = layout
        self._retry = False
        self._journal = layout.answer_schema.empty_table()
        self._journal_rows: Rows = np.empty(0, np.int64)
        self._failed: Rows = np.empty(0, np.int64)  # the rows that have an error in the parts

    @property
    def end(self) -> int:
        """One past the last row that is done."""
        return max(self.spans[-1].end if self.spans else 0, int(self._journal_rows.max(initial=-1)) + 1)

    @property
    def rows_in_parts(self) -> int:
        return sum(span.end - span.first for span in self.spans if span.on_disk)

    def recover(self, frames: Iterable[pa.Table], retry_failed: bool) -> None:
        """Read the parts and the journal's frames. With `retry_failed`, failed rows count as not finished."""
        self._retry = retry_failed
        self._read_parts()
        self._read_journal(frames)
        redone = self._failed if retry_failed else np.intersect1d(self._failed, self._journal_rows)
        rewritten = set(self._span_indexes(redone).tolist())
        self.spans = [span._replace(stays=span.stays and at not in rewritten) for at, span in enumerate(self.spans)]
        still_failed = 0 if retry_failed else len(np.setdiff1d(self._failed, self._journal_rows))
        self.rows_failed = len(_failed_rows(self._journal)) + still_failed
        self.rows_resumed = self.rows_in_parts - len(self._failed) + len(self._journal_rows) + still_failed

    def is_resumed(self, rows: Rows) -> NDArray[np.bool_]:
        in_part = self._in_parts(rows) & ~_is_in(rows, self._failed) if self._retry else self._in_parts(rows)
        return in_part | _is_in(rows, self._journal_rows)

    def has_answer(self, rows: Rows) -> NDArray[np.bool_]:
        """Whether each row is finished without an error."""
        answered = np.setdiff1d(self._journal_rows, _failed_rows(self._journal))
        return (self._in_parts(rows) & ~_is_in(rows, self._failed)) | _is_in(rows, answered)

    def answers(self, number: int, rows: Rows) -> pa.Table:
        """The stored answers, in order, of some resumed rows that belong in part `number`."""
        tables = [_select_rows(self._journal, rows)]
        if (stored := np.setdiff1d(rows, self._journal_rows)).size:
            layout = self._layout
            if not (part := self._folder.read_part(number, layout.format, layout.answer_names)):
                raise self._folder.damaged_part(number, layout.format)
            # Before an update, the input may have had a column with the name of one of today's answers.
            schema, table = part
            inputs = schema.names[: schema.get_field_index(layout.answer_names[0])]
            table = table.drop_columns([name for name in inputs if name in table.column_names])
            tables.append(_select_rows(layout.answers_in(table), stored))
        return pa.concat_tables(tables).sort_by([("row_index", "ascending"), ("sample_index", "ascending")])

    def all_answers(self, rows: Rows) -> Iterator[pa.Table]:
        """The stored answers of any resumed rows, which are sorted, a part at a time."""
        numbers = [*(span.number for span in self.spans), -1]  # the rows after the last part are all in the journal
        groups = np.split(rows, np.searchsorted(rows, [span.end for span in self.spans]))
        return (self.answers(number, group) for number, group in zip(numbers, groups, strict=True) if len(group))

    def _read_parts(self) -> None:
        """Find each part's span. One with other columns, as when a higher limit finds a new key, is written again."""
        layout, failed = self._layout, [self._failed]
        schema = as_stored(layout.schema, layout.format)
        columns = [layout.prefix + name for name in ("row_index", "error")]
        for number in self._folder.numbered(f"data.{layout.format}"):
            stored_schema, table = self._folder.read_part(number, layout.format, columns) or (None, None)
            if not table or table.schema.names != columns:
                continue
            table = table.rename_columns(["row_index", "error"])
            first, end = table["row_index"][0].as_py(), table["row_index"][-1].as_py() + 1
            if layout.has_all_rows(table["row_index"], end - first) and self._add_missing_spans(number, first):
                self.spans.append(Span(number, first, end, on_disk=True, stays=stored_schema == schema))
                failed.append(_failed_rows(table))
        self._failed = np.concatenate(failed)

    def _add_missing_spans(self, number: int, first: int) -> bool:
        """Divide the rows before a part among the parts that are missing there. Returns False if they do not fit."""
        last_number, start = (self.spans[-1].number, self.spans[-1].end) if self.spans else (-1, 0)
        missing, rows = number - last_number - 1, first - start
        if rows < missing or (rows and not missing):
            return False
        for at in range(missing):
            edges = start + rows * at // missing, start + rows * (at + 1) // missing
            self.spans.append(Span(last_number + 1 + at, *edges, on_disk=False, stays=False))
        return True

    def _read_journal(self, frames: Iterable[pa.Table]) -> None:
        tables = [self._journal]
        for frame in frames:  # filtered one by one, since a journal may hold much that is in parts
            rows = frame["row_index"].to_numpy()
            tables.append(self._layout.conformed(frame.filter(~self._in_parts(rows) | _is_in(rows, self._failed))))
        table = last_answers(pa.concat_tables(tables), self._layout.samples)
        failed = _failed_rows(table)
        unwanted = failed if self._retry else np.intersect1d(failed, self._failed)
        self._journal_rows = np.setdiff1d(table["row_index"].to_numpy(), unwanted)
        self._journal = _select_rows(table, self._journal_rows)

    def _in_parts(self, rows: Rows) -> NDArray[np.bool_]:
        return np.array([*(span.on_disk for span in self.spans), False])[self._span_indexes(rows)]

    def _span_indexes(self, rows: Rows) -> NDArray[np.intp]:
        return np.searchsorted([span.end for span in self.spans], rows, side="right")


def _is_in(rows: Rows, sorted_rows: Rows) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(sorted_rows, rows, "right") > np.searchsorted(sorted_rows, rows))


def _select_rows(table: pa.Table, sorted_rows: Rows) -> pa.Table:
    return table.filter(_is_in(table["row_index"].to_numpy(), sorted_rows))


def _failed_rows(table: pa.Table) -> Rows:
    return np.unique(table["row_index"].filter(pc.is_valid(table["error"])).to_numpy())
