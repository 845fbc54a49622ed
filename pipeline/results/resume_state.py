"""What earlier runs of a job have left: parts that stay, parts to write again, and the journal's rows."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.results.folder import ResultFolder, file_name
from pipeline.results.parts import as_stored
from pipeline.tables.columns import ResultLayout

Rows = NDArray[np.int64]


class Span(NamedTuple):
    """The rows of one part."""

    number: int
    first: int
    end: int
    on_disk: bool
    stays: bool


class Earlier:
    """Of a job that starts from nothing, until `recover` is called."""

    def __init__(self, folder: ResultFolder, layout: ResultLayout) -> None:
        self.spans: list[Span] = []  # they cover the first rows without a gap
        self.rows_resumed = 0
        self.rows_failed = 0  # among those
        self._folder = folder
        self._layout = layout
        self._samples = layout.samples
        self._retry = False
        self._journal = layout.answer_schema.empty_table()
        self._journal_rows: Rows = np.empty(0, np.int64)
        self._failed: Rows = np.empty(0, np.int64)  # in the parts

    @property
    def end(self) -> int:
        """One past the last row that is done."""
        return max(self.spans[-1].end if self.spans else 0, int(self._journal_rows.max(initial=-1)) + 1)

    @property
    def rows_in_parts(self) -> int:
        return sum(span.end - span.first for span in self.spans if span.on_disk)

    def recover(self, frames: Iterable[pa.Table], retry_failed: bool) -> None:
        self._retry = retry_failed
        self._read_parts()
        self._read_journal(frames)
        redone = self._failed if retry_failed else np.intersect1d(self._failed, self._journal_rows)
        self.spans = [span._replace(stays=span.stays and not _within(redone, span).size) for span in self.spans]

        still_failed = np.setdiff1d(self._failed, self._journal_rows)
        in_parts = self.rows_in_parts - len(self._failed)
        self.rows_failed = len(_failed_rows(self._journal)) + (0 if retry_failed else len(still_failed))
        self.rows_resumed = in_parts + len(self._journal_rows) + (0 if retry_failed else len(still_failed))

    def is_resumed(self, rows: Rows) -> NDArray[np.bool_]:
        in_part = self._in_parts(rows) & ~(self._retry & _among(rows, self._failed))
        return in_part | _among(rows, self._journal_rows)

    def has_answer(self, rows: Rows) -> NDArray[np.bool_]:
        """Whether each is done, and without an error."""
        answered = np.setdiff1d(self._journal_rows, _failed_rows(self._journal))
        return (self._in_parts(rows) & ~_among(rows, self._failed)) | _among(rows, answered)

    def answers(self, number: int, rows: Rows) -> pa.Table:
        """Those of these resumed rows of one part, in order."""
        tables = [_of_rows(self._journal, rows)]
        if (stored := np.setdiff1d(rows, self._journal_rows)).size:
            layout = self._layout
            if not (part := self._folder.read_columns(number, layout.format, layout.answer_names)):
                raise self._folder.damage(file_name(f"data.{layout.format}", number))
            tables.append(_of_rows(layout.answers_in_part(part[1]), stored))
        return pa.concat_tables(tables).sort_by([("row_index", "ascending"), ("sample_index", "ascending")])

    def _read_parts(self) -> None:
        """A part with other columns, as when a higher limit finds a new key, is written again with its answers."""
        layout, failed = self._layout, [self._failed]
        schema, columns = (
            as_stored(layout.schema, layout.format),
            [layout.prefix + name for name in ("row_index", "error")],
        )
        for number in self._folder.numbered(f"data.{layout.format}"):
            its_schema, table = self._folder.read_columns(number, layout.format, columns) or (None, None)
            if not table or table.schema.names != columns:
                continue
            table = table.rename_columns(["row_index", "error"])
            first, end = table["row_index"][0].as_py(), table["row_index"][-1].as_py() + 1
            if len(table) == (end - first) * self._samples and self._bridge_to(number, first):
                self.spans.append(Span(number, first, end, on_disk=True, stays=its_schema == schema))
                failed.append(_failed_rows(table))
        self._failed = np.concatenate(failed)

    def _bridge_to(self, number: int, first: int) -> bool:
        """Share the rows before a part among the numbers that are missing there. False if they do not fit."""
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
            tables.append(self._layout.conformed(frame.filter(~self._in_parts(rows) | _among(rows, self._failed))))
        table = pa.concat_tables(tables)

        # The last answer for each sample counts, and a row counts only with all its samples.
        places = table["row_index"].to_numpy() * self._samples + table["sample_index"].to_numpy()
        table = table.take(len(places) - 1 - np.unique(places[::-1], return_index=True)[1])
        rows, counts = np.unique(table["row_index"].to_numpy(), return_counts=True)
        failed = _failed_rows(table)
        unwanted = failed if self._retry else np.intersect1d(failed, self._failed)
        self._journal_rows = np.setdiff1d(rows[counts == self._samples], unwanted)
        self._journal = _of_rows(table, self._journal_rows)

    def _in_parts(self, rows: Rows) -> NDArray[np.bool_]:
        on_disk = np.array([*(span.on_disk for span in self.spans), False])
        return np.asarray(on_disk[np.searchsorted([span.end for span in self.spans], rows, side="right")])


def _among(rows: Rows, ordered: Rows) -> NDArray[np.bool_]:
    return np.asarray(np.searchsorted(ordered, rows, "right") > np.searchsorted(ordered, rows))


def _within(ordered: Rows, span: Span) -> Rows:
    return ordered[slice(*np.searchsorted(ordered, [span.first, span.end]))]


def _of_rows(table: pa.Table, ordered: Rows) -> pa.Table:
    return table.filter(_among(table["row_index"].to_numpy(), ordered))


def _failed_rows(table: pa.Table) -> Rows:
    return np.unique(table["row_index"].filter(pc.is_valid(table["error"])).to_numpy())
