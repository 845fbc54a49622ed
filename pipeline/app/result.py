"""What a job gives back in Python."""

import os
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.app import frames
from pipeline.app.result_display import SHOWN_ROWS, Display, lines_without_table, shown_rows, summary_of
from pipeline.errors import PipelineError, Refusal
from pipeline.results.export import ExportFile
from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import is_updating, rows_so_far, stored_job, table_format, table_prefix


class Origin(NamedTuple):
    """What a result's folder does not record: which job the call ran, and the pandas index and types of its input."""

    fingerprint: str
    index: Any  # of its dataset, if that came from pandas
    index_columns: list[str]  # the levels of that index that the table has as columns
    categoricals: dict[str, Any]


class Snapshot(NamedTuple):
    """A folder's job.json and its rows, as they were when read."""

    job: dict[str, Any]
    table: pa.Table


@dataclass(frozen=True, repr=False)
class Result:
    """What `pipeline.run` and `pipeline.read` return. The table is read when it is first asked for."""

    path: str | None  # None after a dry run or an estimate
    metrics: dict[str, Any]
    format: str
    is_complete: bool = True
    _origin: Origin | None = field(default=None, compare=False)

    def __repr__(self) -> str:
        return self._display().as_text()

    def _repr_html_(self) -> str:
        return self._display().as_html()

    @property
    def table(self) -> pa.Table:
        return self._snapshot.table

    def to_pandas(self) -> Any:
        """The table as a pandas frame. If the dataset came from pandas, each row has its label from that index."""
        job, table = self._snapshot
        self._check_is_own(job)
        frame = frames.as_pandas(table)
        if not self._origin or self._origin.index is None:
            return frame
        # An answer may have the name of an input column that output.keep has left out.
        rows, inputs = table[_row_index(job)].to_numpy(), frame.columns[: frame.columns.get_loc(_row_index(job))]
        for name in inputs.intersection(list(self._origin.categoricals)):
            frame[name] = self._origin.categoricals[name].take(rows)
        frame.index = self._origin.index.take(rows)
        return frame.drop(columns=inputs.intersection(self._origin.index_columns))

    def to_polars(self) -> Any:
        """The table as a Polars frame."""
        self._check_is_own(self._snapshot.job)
        return frames.as_polars(self.table)

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the rows to a .csv, .xlsx or .jsonl file, with `parsed` flattened and no token ids or timings."""
        ExportFile(os.fspath(file)).write(self._own_folder())

    @property
    def _folder(self) -> ResultFolder:
        if self.path is None:
            raise Refusal("A dry run has no table, and neither does an estimate.")
        return ResultFolder(self.path)

    @cached_property
    def _snapshot(self) -> Snapshot:
        job = stored_job(self._folder)
        if self.is_complete and not is_updating(self._folder):
            return Snapshot(job, self._folder.read_table(self.format))
        return Snapshot(job, pa.concat_tables(list(rows_so_far(self._folder)) or [pa.table({})]))

    def _first_rows(self) -> Snapshot:
        if "_snapshot" in vars(self):
            return Snapshot(self._snapshot.job, self.table.slice(0, SHOWN_ROWS))
        job = stored_job(self._folder)
        pieces = self._folder.batches(self.format) if self.is_complete else rows_so_far(self._folder)
        return Snapshot(job, pa.table(next((piece.slice(0, SHOWN_ROWS) for piece in pieces if len(piece)), {})))

    def _own_folder(self) -> ResultFolder:
        self._check_is_own(stored_job(self._folder))
        return self._folder

    def _check_is_own(self, job: dict[str, Any]) -> None:
        """Refuse a folder that a later job has overwritten, since its rows would get this result's index labels."""
        if self._origin and job["fingerprint"] != self._origin.fingerprint:
            raise Refusal(f"A later job has replaced this result in {self.path}. Use its result, or pipeline.read.")

    def _display(self) -> Display:
        if self.path is None:
            return Display(lines_without_table(self.metrics))
        lines, origin = [summary_of(self.metrics), self.path], self._origin
        try:
            job, table = self._first_rows()
            self._check_is_own(job)
            if not table:
                return Display(lines)
            labels = table[_row_index(job)].to_numpy()
            if origin and origin.index is not None:
                labels = origin.index.take(labels)
            return Display(lines, shown_rows(table, labels.tolist(), origin.index_columns if origin else ()))
        except (PipelineError, pa.ArrowException) as error:
            return Display([*lines, str(error)])


def _row_index(job: dict[str, Any]) -> str:
    """The name of the first added column."""
    return f"{table_prefix(job)}row_index"


def read_result(url: str) -> Result:
    folder = ResultFolder(url)
    job = stored_job(folder)
    metrics = folder.read_json("metrics.json") if job["status"] == "complete" and not is_updating(folder) else None
    progress = {"rows": job["rows_done"], "rows_total": job["rows_total"]}
    path = folder.url if "://" in url else folder.path
    return Result(path, metrics or progress, table_format(job), is_complete=metrics is not None)


def folder_of(result: Result | str | os.PathLike[str]) -> str:
    if isinstance(result, Result):
        return result._own_folder().url
    if not isinstance(result, str | os.PathLike):
        raise Refusal(f"Give each result or folder as an argument of its own, and not a {type(result).__name__}.")
    return os.fspath(result)
