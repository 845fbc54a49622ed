"""What a job gives back in Python."""

import os
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.results.export import ExportFile
from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import rows_so_far, stored_job, table_format


@dataclass(frozen=True)
class Result:
    """What `pipeline.run` and `pipeline.read` return. The table is read when it is first asked for."""

    path: str | None  # None after a dry run
    metrics: dict[str, Any]
    format: str
    is_complete: bool = True

    @cached_property
    def table(self) -> pa.Table:
        if self.is_complete:
            return self._folder.read_table(self.format)
        return pa.concat_tables(list(rows_so_far(self._folder)) or [pa.table({})])

    def export(self, file: str | os.PathLike[str]) -> None:
        """Write the rows to a .csv, .xlsx or .jsonl file, with `parsed` flattened and no token ids or timings."""
        ExportFile(os.fspath(file)).write(self._folder)

    @property
    def _folder(self) -> ResultFolder:
        if self.path is None:
            raise Refusal("A dry run has no table.")
        return ResultFolder(self.path)


def read_result(url: str) -> Result:
    folder = ResultFolder(url)
    job = stored_job(folder)
    metrics = folder.read_json("metrics.json") if job["status"] == "complete" else None
    progress = {"rows": job["rows_done"], "rows_total": job["rows_total"]}
    path = folder.url if "://" in url else folder.path
    return Result(path, metrics or progress, table_format(job), is_complete=metrics is not None)
