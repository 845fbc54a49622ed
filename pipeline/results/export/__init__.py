"""Writes a result's rows to one file for other programs: CSV, Excel or JSON Lines."""

import os
import pkgutil
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import PurePosixPath
from typing import IO

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.results.export.cells import flattened
from pipeline.results.folder import LINES, ResultFolder
from pipeline.results.rows_so_far import rows_so_far, stored_job

Writer = Callable[[IO[bytes], list[str], Iterable[pa.RecordBatch]], None]
WRITERS = {".csv": "text:write_csv", ".jsonl": "text:write_json_lines", ".xlsx": "excel:write_excel"}
EXCEL_ROWS = 2**20 - 1  # below the header
BATCH_ROWS = 256  # converted to Python values at a time


class ExportFile:
    """A file to export to. It appears whole or not at all, and replaces any file of its name."""

    def __init__(self, url: str) -> None:
        parent, slash, self.name = url.rpartition("/")
        self.url, self._ending = url, PurePosixPath(self.name).suffix.lower()
        if self._ending not in WRITERS:
            raise Refusal(f"Cannot export to {url}. The file's name must end in one of {', '.join(WRITERS)}.")
        self.folder = ResultFolder(parent + slash or ".")
        self.path = f"{self.folder.path.rstrip('/')}/{self.name}"

    def check(self, result: ResultFolder, rows: int) -> None:
        """Refuse what is known to fail before any row is read."""
        if self.path == f"{result.path}/{LINES}" or result.contains(self.path):
            raise Refusal(f"Cannot export to {self.url}, which the job itself may write. Choose another name.")
        if self._ending == ".xlsx" and rows > EXCEL_ROWS:
            raise Refusal(f"An Excel sheet holds {EXCEL_ROWS:,} rows, and there are {rows:,}. Use .csv or .jsonl.")

    def write(self, result: ResultFolder) -> int:
        """Export the rows that have finished, and return their number."""
        job, count = stored_job(result), 0
        self.check(result, job["rows_done"])
        if self._may_be_dataset(job["config"]["dataset"]["path"] or "", job.get("lineage", {}).get("folders", [])):
            raise Refusal(f"Exporting to {self.url} would replace the job's dataset. Choose another name.")
        tables = map(flattened, rows_so_far(result))
        if (first := next(tables, None)) is None:
            raise Refusal(f"No row of {result.url} has finished yet.")

        def batches() -> Iterator[pa.RecordBatch]:
            nonlocal count
            for table in chain([first], tables):
                count += len(table)
                self.check(result, count)
                yield from table.to_batches(BATCH_ROWS)

        write: Writer = pkgutil.resolve_name(f"{__name__}.{WRITERS[self._ending]}")
        with self.folder.writing(self.name) as stream:
            write(stream, first.column_names, batches())
        return count

    def _may_be_dataset(self, path: str, folders: list[tuple[int, str]]) -> bool:
        """Whether this file may be the job's dataset, whose path may be relative to another working directory."""
        local = os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 (Path's raises for an unknown user)
        found = {local, *(f"{folder}/{PurePosixPath(path).name}" for _, folder in folders)}
        return path == self.url or not found.isdisjoint({self.path, os.path.realpath(self.path)})
