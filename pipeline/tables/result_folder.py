"""A job's folder: the parts of its table, `job.json` and `metrics.json`. Files appear whole or not at all."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import BrokenRun, Refusal, first_line
from pipeline.tables.files import open_location

FORMAT_VERSION = 1
FORMATS = ("parquet", "arrow")
_PART = re.compile(r"part-\d{8}\.(parquet|arrow)")


class ResultFolder:
    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or url
        self._filesystem, self._path = open_location(self.url, "output.path")

    def data_url(self, format: str) -> str:
        return f"{self.url}/data.{format}"

    def contains(self, path: str) -> bool:
        """Whether `path` is one of the files that a job here would replace."""
        return path in (f"{self._path}/job.json", f"{self._path}/metrics.json") or path.startswith(
            tuple(f"{self._path}/data.{format}/" for format in FORMATS)
        )

    def exists(self, name: str) -> bool:
        return bool(self._filesystem.exists(f"{self._path}/{name}"))

    def read_json(self, name: str) -> dict[str, Any] | None:
        if not self.exists(name):
            return None
        try:
            content = dict(json.loads(self._filesystem.cat_file(f"{self._path}/{name}")))
        except (ValueError, TypeError, OSError):
            content = {}
        if "format_version" not in content:
            raise Refusal(f"{self.url}/{name} was not written by Prefold. Choose another output.path.")
        if content["format_version"] not in range(1, FORMAT_VERSION + 1):
            raise Refusal(f"{self.url} was written by a later Prefold. Upgrade, or choose another output.path.")
        return content

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        with self.creating(name) as stream:
            stream.write(json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2).encode() + b"\n")

    def write_part(self, number: int, table: pa.Table, format: str) -> None:
        with self.creating(f"data.{format}/part-{number:08}.{format}") as stream:
            if format == "parquet":
                pq.write_table(table, stream, compression="zstd", row_group_size=2**16)
            else:
                with pa.ipc.new_file(stream, table.schema) as writer:
                    writer.write_table(table, max_chunksize=2**16)

    def batches(self, format: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        for path in self._data_files(format):
            with self._filesystem.open(path, "rb") as stream:
                if format == "parquet":
                    yield from pq.ParquetFile(stream).iter_batches(4096, columns=columns, use_threads=False)
                else:
                    reader = pa.ipc.open_file(stream)
                    for batch in map(reader.get_batch, range(reader.num_record_batches)):
                        yield batch.select(columns) if columns else batch

    def read_table(self, format: str) -> pa.Table:
        tables = []
        for path in self._data_files(format):
            with self._filesystem.open(path, "rb") as stream:
                tables.append(
                    pq.ParquetFile(stream).read() if format == "parquet" else pa.ipc.open_file(stream).read_all()
                )
        return pa.concat_tables(tables)

    def count_parts(self, format: str) -> int:
        return len(self._data_files(format))

    def clear(self) -> None:
        """Remove an earlier job's results, and nothing else."""
        ours = self.read_json("job.json") is not None
        self.read_json("metrics.json")
        files = [path for format in FORMATS for path in self._data_files(format)]
        for path in files:
            if not ours or not _PART.fullmatch(path.rpartition("/")[2]):
                raise Refusal(f"{path} was not written by Prefold. Move it, or choose another output.path.")
        # job.json stays, so that a folder cleared halfway is still known to be ours.
        for path in [f"{self._path}/metrics.json"] * self.exists("metrics.json") + files:
            self._filesystem.rm_file(path)

    @contextmanager
    def creating(self, name: str) -> Iterator[IO[bytes]]:
        target = f"{self._path}/{name}"
        local = isinstance(self._filesystem, LocalFileSystem)
        # Outside the data folder, where a reader would trip on it. Object stores publish a file when it closes.
        draft = f"{self._path}/.{name.rpartition('/')[2]}.tmp" if local else target
        try:
            self._filesystem.makedirs(target.rpartition("/")[0], exist_ok=True)
            with self._filesystem.open(draft, "wb") as stream:
                yield stream
                if local:
                    stream.flush()
                    os.fsync(stream.fileno())
            if local:
                self._filesystem.mv(draft, target)
        except OSError as error:
            raise BrokenRun(f"Cannot write {self.url}/{name}: {first_line(error)}") from None

    def _data_files(self, format: str) -> list[str]:
        paths = self._filesystem.find(f"{self._path}/data.{format}") if self.exists(f"data.{format}") else []
        return sorted(path for path in paths if not path.rpartition("/")[2].startswith("."))
