"""Reads and writes a job's result folder: the table's parts, the journal, `job.json` and `metrics.json`."""

import json
import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from fsspec.implementations.local import LocalFileSystem

from pipeline.core.file_systems import open_location
from pipeline.errors import BrokenRun, Refusal, first_line
from pipeline.results import parts

FORMAT_VERSION = 1
SWEEP_VERSION = 2  # of a sweep.json in which job number n may not be in folder n
FORMATS = ("parquet", "arrow")
MEDIA_HASHES = "media.hashes"
ROW_HASHES = "rows.hashes"
UPDATE_JOURNAL = "update.journal"
LINES = "data.jsonl"  # the OpenAI response lines
LOG = "prefold.log"
# The subfolders that hold numbered files, and the pattern of their names.
JOURNALS = dict.fromkeys(("journal", UPDATE_JOURNAL), "segment-{:08}.journal")
NUMBERED = {f"data.{format}": f"part-{{:08}}.{format}" for format in FORMATS} | JOURNALS


class Lineage(NamedTuple):
    """What job.json stores for a later job that reads this result as its dataset."""

    name: str  # of the dataset that the first job in the chain read
    step: int  # this job's place in the chain, from 1
    format: str
    prefix: str
    folders: list[tuple[int, str]]  # where relative media paths start, from each `row_index` on


class ResultFolder:
    """A local or remote folder. Writes are atomic, and a storage failure raises `BrokenRun`."""

    def __init__(self, url: str) -> None:
        self.url = url.rstrip("/") or url
        self._filesystem, self.path = open_location(self.url, "output.path")
        self.local_path = Path(self.path) if isinstance(self._filesystem, LocalFileSystem) else None

    def contains(self, path: str) -> bool:
        """Whether `path` is one of the files that a job here would replace."""
        if path == f"{self.path}/{LINES}":
            return self.has_own_lines()
        is_part = any(path.startswith(f"{self.path}/data.{format}/") for format in FORMATS)
        return is_part or path in (f"{self.path}/job.json", f"{self.path}/metrics.json")

    def exists(self, name: str) -> bool:
        return self.size(name) is not None

    def size(self, name: str) -> int | None:
        with self._failing("read", name), suppress(FileNotFoundError, NotADirectoryError):
            return int(self._filesystem.info(f"{self.path}/{name}")["size"])
        return None

    def has_own_lines(self) -> bool:
        """Whether data.jsonl is ours, and not a dataset of that name. job.json gets its size before it appears."""
        size = (self.read_json("job.json") or {}).get("lines_bytes")
        return size is not None and size == self.size(LINES)

    def read(self, name: str) -> bytes | None:
        with self._failing("read", name), suppress(FileNotFoundError, NotADirectoryError):
            return bytes(self._filesystem.cat_file(f"{self.path}/{name}"))
        return None

    def write(self, name: str, content: bytes | pa.Buffer) -> None:
        with self._failing("write", name):
            if self.local_path:
                with _atomic_write(self.local_path, name) as draft:
                    draft.write(content)
            else:  # one request, which an object store publishes whole and which is safe to repeat
                with suppress(OSError):  # for the stores that have folders
                    self._filesystem.mkdirs(f"{self.path}/{name}".rpartition("/")[0], exist_ok=True)
                self._filesystem.pipe_file(f"{self.path}/{name}", bytes(content))

    @contextmanager
    def writing(self, name: str) -> Iterator[IO[bytes]]:
        """Open a file that is too large to write from memory. It appears when the block ends."""
        with self._failing("write", name):
            if self.local_path:
                with _atomic_write(self.local_path, name) as draft:
                    yield draft
            else:
                with tempfile.NamedTemporaryFile() as copy:
                    yield copy
                    copy.flush()
                    self._filesystem.put_file(copy.name, f"{self.path}/{name}")

    def remove(self, name: str) -> None:
        with self._failing("remove", name), suppress(FileNotFoundError):
            self._filesystem.rm_file(f"{self.path}/{name}")

    def numbered(self, folder: str) -> dict[int, int]:
        """The number and size of each of our files in one of the `NUMBERED` subfolders, in order."""
        numbers = ((_number(folder, name), size) for name, size in self._listing(folder).items())
        return dict(sorted((number, size) for number, size in numbers if number is not None))

    def read_json(self, name: str) -> dict[str, Any] | None:
        if (text := self.read(name)) is None:
            return None
        try:
            content = dict(json.loads(text))
        except (ValueError, TypeError):
            content = {}
        if "format_version" not in content:
            raise Refusal(f"{self.url}/{name} was not written by Prefold. Choose another output.path.")
        self.check_version(content["format_version"], SWEEP_VERSION if name == "sweep.json" else FORMAT_VERSION)
        return content

    def write_json(self, name: str, content: dict[str, Any]) -> None:
        self.write(name, json.dumps({"format_version": FORMAT_VERSION, **content}, indent=2).encode() + b"\n")

    def check_version(self, found: object, latest: int) -> None:
        if found not in range(1, latest + 1):
            raise Refusal(f"{self.url} was written by a later Prefold. Upgrade, or choose another output.path.")

    def write_part(self, number: int, table: pa.Table, format: str) -> None:
        self.write(file_name(f"data.{format}", number), parts.encode(table, format))

    def read_part(self, number: int, format: str, names: list[str] | None) -> tuple[pa.Schema, pa.Table] | None:
        """A part's schema and the named columns (None is all), without holding others. None if missing or damaged."""
        return parts.decode(self.read(file_name(f"data.{format}", number)) or b"", format, names)

    def damaged_part(self, number: int, format: str) -> BrokenRun:
        url = f"{self.url}/{file_name(f'data.{format}', number)}"
        return BrokenRun(f"{url} is missing or has been changed. Run its job again to repair the table.")

    def batches(self, format: str, columns: list[str] | None = None) -> Iterator[pa.RecordBatch]:
        for number in self.numbered(f"data.{format}"):
            name = file_name(f"data.{format}", number)
            with self._failing("read", name), self._filesystem.open(f"{self.path}/{name}", "rb") as stream:
                if format == "parquet":
                    file = pq.ParquetFile(stream)
                    for group in range(file.num_row_groups):  # else a batch spans groups, however large its cells
                        yield from file.iter_batches(4096, [group], columns, use_threads=False)
                else:
                    reader = pa.ipc.open_file(stream)
                    for batch in map(reader.get_batch, range(reader.num_record_batches)):
                        yield batch.select(columns) if columns else batch

    def read_table(self, format: str) -> pa.Table:
        tables = []
        for number in self.numbered(f"data.{format}"):
            if not (part := self.read_part(number, format, None)):
                raise self.damaged_part(number, format)
            tables.append(part[1])
        return pa.concat_tables(tables)

    def check_is_ours(self) -> None:
        """Refuse a folder where a job would replace someone else's file, or mix its parts with theirs."""
        ours = self.read_json("job.json") is not None
        self.read_json("metrics.json")  # refuses a foreign one
        foreign = [name for name in (MEDIA_HASHES, ROW_HASHES, LOG) if not ours and self.exists(name)]
        for folder in NUMBERED:
            for name in self._listing(folder):
                is_named_like_ours = _number(folder, name) is not None
                if (is_named_like_ours and not ours) or (not is_named_like_ours and folder not in JOURNALS):
                    foreign.append(f"{folder}/{name}")
        if foreign:
            advice = "Move it, or choose another output.path."
            raise Refusal(f"{self.url}/{foreign[0]} was not written by Prefold. {advice}")

    def clear(self, but: str | None = None) -> None:
        """Remove the results. job.json stays, so that a folder cleared halfway is still known to be ours."""
        self.remove("metrics.json")
        self.remove_own_lines()
        for folder in NUMBERED:
            if folder != but:
                self.remove_numbered(folder)
        self.remove(MEDIA_HASHES)
        self.remove(ROW_HASHES)

    def remove_numbered(self, folder: str) -> None:
        for number in self.numbered(folder):
            self.remove(file_name(folder, number))

    def remove_own_lines(self) -> None:
        if self.has_own_lines():
            self.remove(LINES)

    def _listing(self, folder: str) -> dict[str, int]:
        start = f"{self.path}/{folder}"
        with self._failing("list", folder):
            files = self._filesystem.find(start, detail=True) if self._filesystem.exists(start) else {}
        sizes = {path.removeprefix(f"{start}/"): info["size"] for path, info in files.items()}
        return {name: size for name, size in sizes.items() if name and not name.rpartition("/")[2].startswith(".")}

    @contextmanager
    def _failing(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise BrokenRun(f"Cannot {verb} {self.url}/{name}: {first_line(error)}") from None


def is_result(filesystem: Any, path: str) -> bool:
    """Whether a job of ours has written to this folder. Other tools write a job.json too."""
    return filesystem.isdir(path) and {"format_version", "identity"} <= _keys_of(filesystem, f"{path}/job.json")


def is_sweep(filesystem: Any, path: str) -> bool:
    return {"format_version", "jobs"} <= _keys_of(filesystem, f"{path}/sweep.json")


def _keys_of(filesystem: Any, path: str) -> set[str]:
    if filesystem.isfile(path):
        with filesystem.open(path, "rb") as stream, suppress(ValueError, TypeError):
            return set(dict(json.loads(stream.read(2**26))))
    return set()


def file_name(folder: str, number: int) -> str:
    return f"{folder}/{NUMBERED[folder].format(number)}"


def _number(folder: str, name: str) -> int | None:
    digits = re.search("[0-9]+", name)
    return int(digits[0]) if digits and NUMBERED[folder].format(int(digits[0])) == name else None


@contextmanager
def _atomic_write(folder: Path, name: str) -> Iterator[IO[bytes]]:
    """Write a temporary file, sync it to disk, and rename it to `name` when the block ends."""
    target = folder / name
    draft = folder / f".{target.name}.tmp"  # outside the data folder, where a reader would trip on it
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with draft.open("wb") as stream:
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
    # The journal's copy of these rows is removed next, so a power cut must not undo the rename.
    with suppress(OSError):
        descriptor = os.open(target.parent, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
