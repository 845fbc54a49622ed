"""A dataset after its first pass: one schema, a row count and a hash of its content."""

import json
import logging
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path, PurePosixPath

import pyarrow as pa
import xxhash
from fsspec.implementations.local import LocalFileSystem

from pipeline.core.compatibility import LATEST_VERSION, Behaviour
from pipeline.core.options import DatasetOptions
from pipeline.errors import BrokenRun, PipelineError, Refusal, first_line
from pipeline.inputs.file_notes import left_out_notes, partition_notes
from pipeline.inputs.file_versions import Stamps
from pipeline.inputs.files import READ_ERRORS, DataFile, find_files, would_find
from pipeline.inputs.formats.columnar import ColumnarReader
from pipeline.inputs.formats.delimited import read_delimited
from pipeline.inputs.formats.earlier_result import Lineage, ResultReader, find_result
from pipeline.inputs.formats.grid import GridReader
from pipeline.inputs.formats.json_rows import JsonReader
from pipeline.inputs.formats.media_folder import MediaReader
from pipeline.inputs.formats.plain_text import read_plain_text
from pipeline.inputs.formats.workbook import read_workbook
from pipeline.inputs.in_memory import STAGING
from pipeline.inputs.reader import Chunk, Reader

READERS: dict[str, Callable[[list[DataFile], DatasetOptions], Reader]] = {
    "csv": partial(GridReader, read_delimited),
    "tsv": partial(GridReader, read_delimited),
    "text": partial(GridReader, read_plain_text),
    "xlsx": partial(GridReader, read_workbook),
    "json": JsonReader,
    "jsonl": JsonReader,
    "media": MediaReader,
}
APPLIES_TO = {
    "delimiter": ("csv", "tsv"),
    "quoted": ("csv", "tsv"),
    "encoding": ("csv", "tsv", "json", "jsonl", "text"),
    "header_row": ("csv", "tsv", "xlsx"),
    "sheet": ("xlsx",),
}


class Dataset:
    lineage: Lineage | None  # of a result folder

    def __init__(self, options: DatasetOptions, behaviour_version: int = LATEST_VERSION) -> None:
        self._options, self._path = options, options.path
        self.behaviour = Behaviour(behaviour_version)  # of the job that reads it
        self._folders: list[tuple[int, str]] | None = None
        with self._failing_as(Refusal):
            self.lineage, parts = find_result(options) or (None, [])
            self.files, left_out = (parts, []) if self.lineage else find_files(options)
            self.is_media = self.files[0].format == "media"
            self.folder = self.lineage.folders[0][1] if self.lineage else _folder_of(self.files[0], options.path or "")
            _check_options(options, self.files[0])
        self._scan()
        notes = list(left_out_notes(self.with_media_columns(options), self.files, left_out, self.schema.names))
        notes += partition_notes(self.files)
        if isinstance(self._reader, GridReader | ColumnarReader) and self._reader.note:
            notes.append(self._reader.note)
        if self.is_media:
            self.files = self.files[: max(self.rows, 1)]
        for note in notes:
            logging.getLogger("prefold").warning(note)

    @property
    def step(self) -> int:
        """The place of a job on this dataset in a chain of jobs."""
        return self.lineage.step + 1 if self.lineage else 1

    @property
    def prefix(self) -> str | None:
        """What keeps that job's columns apart from the earlier jobs'."""
        return f"step{self.step}_" if self.lineage else None

    @property
    def name(self) -> str:
        return f"{self.first_name}-step{self.step}" if self.lineage else self.first_name

    @property
    def first_name(self) -> str:
        """Of the chain's first dataset. It is safe in a folder's name: DuckDB reads `a=b` there as a column."""
        if self.lineage:
            return self.lineage.name
        path = PurePosixPath(self.files[0].path)
        stem = path.name.partition(".")[0] if len(self.files) == 1 else path.parent.name
        if self.is_media and not str(self._path).endswith(path.name):
            stem = PurePosixPath(self.files[0].folder).name
        return "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in stem)[:48] or "dataset"

    @property
    def text_columns(self) -> list[str]:
        return [field.name for field in self.schema if field.type in (pa.string(), pa.large_string())]

    @cached_property
    def fingerprint(self) -> str:
        """The same whatever the limit, the place, the modification time and the compression."""
        if isinstance(self._reader, MediaReader):
            return self._reader.fingerprint()
        digest = xxhash.xxh3_128(f"{self.files[0].format} {self.step}\0".encode())
        with self._failing_as(Refusal):
            for file in self.files:
                with file.open() as stream:
                    while block := stream.read(2**20):
                        digest.update(block)
                digest.update(b"\0end of file\0" + (json.dumps(file.partition).encode() if file.partition else b""))
        return digest.hexdigest()

    def chunks(self) -> Iterator[Chunk]:
        folders, row = [(0, self.folder)], 0
        with self._failing_as(BrokenRun):
            for chunk in self._stamps.vouched(self._reader.read(self.schema, self.rows)):
                if (folder := self.folder_of(chunk)) != folders[-1][1]:
                    folders.append((row, folder))
                row += len(chunk.rows)
                yield chunk
        self._folders = folders

    def as_of(self, behaviour_version: int) -> "Dataset":
        """The dataset as an earlier release read it. The files are scanned again only if that makes a difference."""
        earlier = copy(self)
        earlier.behaviour = Behaviour(behaviour_version)
        if self.behaviour.relevant:
            earlier._scan()
        return earlier

    def with_media_columns(self, options: DatasetOptions) -> DatasetOptions:
        """The options, as if they named the columns that the files declare to be media."""
        media = tuple(dict.fromkeys([*(options.media or ()), *self.media_columns]))
        return replace(options, media=media) if self.media_columns else options

    def outline(self) -> "Dataset":
        """All but the rows, for a process that plans the same job and cannot reach the files."""
        outline = _Outline.__new__(_Outline)
        kept = {key: value for key, value in vars(self).items() if key not in ("_reader", "_stamps")}
        files = [replace(file, filesystem=None) for file in self.files[: 1 if self.is_media else None]]
        vars(outline).update(kept, fingerprint=self.fingerprint, files=files)
        return outline

    def folder_of(self, chunk: Chunk) -> str:
        """Where its relative media paths start: at the folder of its own table."""
        if chunk.folder or chunk.file is None or str(self._path).startswith(STAGING):
            return chunk.folder or self.folder
        return _folder_of(replace(chunk.file, folder=chunk.file.path.rpartition("/")[0] or "/"), self._path or "")

    def folders(self) -> list[tuple[int, str]]:
        """Each `folder_of`, with the row from which it holds."""
        if self._folders is None:
            deque(self.chunks(), maxlen=0)
        return self._folders or []

    def would_read(self, result: str, names: list[str]) -> bool:
        """Whether the next run would take files of these names, in a result folder at this path, for the dataset."""
        with self._failing_as(Refusal):
            return would_find(self._options, self.files, result, names)

    def _scan(self) -> None:
        with self._failing_as(Refusal):
            self._reader = reader = self._new_reader()
            self._stamps = Stamps([] if self.is_media else self.files)  # a media file fails only its own row
            self.schema, self.rows = reader.scan(self._options.limit)
        self.media_columns = reader.media_columns if isinstance(reader, ColumnarReader) else []
        if not self.schema.names:
            raise Refusal(f"dataset={self._path} is empty: it has no columns.")

    def _new_reader(self) -> Reader:
        if self.lineage:
            return ResultReader(self.lineage, self.files, self._options, self.behaviour)
        if self.files[0].format in ("parquet", "arrow"):
            return ColumnarReader(self.files, self._options, self.behaviour)
        return READERS[self.files[0].format](self.files, self._options)

    @contextmanager
    def _failing_as(self, failure: type[PipelineError]) -> Iterator[None]:
        try:
            yield
        except READ_ERRORS as error:
            raise failure(f"Cannot read dataset={self._path}: {first_line(error)}") from None


class _Outline(Dataset):
    def chunks(self) -> Iterator[Chunk]:
        return iter(())


def _folder_of(file: DataFile, url: str) -> str:
    if url.startswith(STAGING):
        return str(Path.cwd())
    if isinstance(file.filesystem, LocalFileSystem):
        return file.folder
    inner, chained, outer = url.partition("::")  # as in zip://photos::s3://bucket/all.zip
    if "://" not in inner:  # a wrapper such as simplecache::, which media can do without
        return _folder_of(file, outer)
    protocol = inner.partition("://")[0]
    return (file.folder if "://" in file.folder else f"{protocol}://{file.folder}") + chained + outer


def _check_options(options: DatasetOptions, file: DataFile) -> None:
    for key, formats in APPLIES_TO.items():
        if getattr(options, key) is not None and file.format not in formats:
            raise Refusal(
                f"dataset.{key} applies to {', '.join(formats)}, and {file.name} is read as {file.format}. "
                "Leave it out, or set dataset.format."
            )
    try:
        b" ".decode(options.encoding or "utf-8", "ignore")
    except LookupError:
        raise Refusal(f"dataset.encoding={options.encoding} is not a text encoding. Try utf-8 or cp1252.") from None
