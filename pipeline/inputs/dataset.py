"""A job's dataset: finds its files, scans them once for a schema and a row count, and then streams the rows."""

import json
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath

import xxhash
from fsspec.implementations.local import LocalFileSystem

from pipeline.core.compatibility import Behaviour
from pipeline.core.file_systems import open_location
from pipeline.core.options import DatasetOptions
from pipeline.errors import BrokenRun, PipelineError, Refusal, first_line
from pipeline.inputs.data_file import READ_ERRORS, DataFile
from pipeline.inputs.file_versions import FileVersions
from pipeline.inputs.files import file_notes, find_files, has_documents, would_find
from pipeline.inputs.formats.documents import DocumentReader, document_kind
from pipeline.inputs.formats.job_result import find_result, with_lineage
from pipeline.inputs.formats.media_folder import MediaReader
from pipeline.inputs.formats.registry import FORMATS
from pipeline.inputs.in_memory import STAGING
from pipeline.inputs.keys import key_column
from pipeline.inputs.reader import Chunk
from pipeline.results.folder import Lineage, ResultFolder

FORMATS_OF_FILES = ("media", "documents")  # each row is a whole file


class Dataset:
    """A scanned dataset. It may be another job's result folder, which makes this job the next in a chain."""

    lineage: Lineage | None  # set when it is a result folder
    _is_outline = False

    def __init__(self, options: DatasetOptions) -> None:
        self._options, self._path = options, options.path or ""
        self.behaviour = Behaviour()  # of the job that reads it
        self._folders: list[tuple[int, str]] | None = None  # each `folder_of`, with its first row
        with self._failing_as(Refusal):
            self.lineage, parts = find_result(options) or (None, [])
            self.files, left_out = (parts, []) if self.lineage else find_files(options)
            self.is_media = self.files[0].format == "media"
            self._is_of_files = self.files[0].format in FORMATS_OF_FILES
            self.folder = self.lineage.folders[0][1] if self.lineage else _folder_of(self.files[0], self._path)
            _check_options(options, self.files[0])
        self._scan()
        notes = file_notes(options.with_media(self.media_columns), self.files, left_out, self.schema.names)
        self.notes = list(filter(None, [*notes, self._reader.note]))  # for the user
        # PDFs, or documents beside images. A job that cannot take them as media reads their text.
        has_text = any(document_kind(file.path) for file in self.files) or has_documents(left_out)
        self.may_be_documents = self.is_media and not options.format and has_text
        if self._is_of_files:
            self._folders = [(0, self.folder)]
        if self.is_media:
            self.files = self.files[: max(self.rows, 1)]
        self._job_number = self.lineage.step + 1 if self.lineage else 1  # this job's place in its chain
        self._first_name = self.lineage.name if self.lineage else _name_of(self.files, self._path)
        # The start of the default result folder's name.
        self.name = f"{self._first_name}-step{self._job_number}" if self.lineage else self._first_name
        # The default `output.prefix`, which keeps the new columns apart from those of earlier jobs in the chain.
        self.prefix = f"step{self._job_number}_" if self.lineage else None

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content. It does not depend on the limit, the location, file times or the compression."""
        digest = xxhash.xxh3_128(f"{self.files[0].format} {self._job_number}\0".encode())
        with self._failing_as(Refusal):
            if isinstance(self._reader, MediaReader | DocumentReader):
                return self._reader.fingerprint()
            for file in self.files:
                with file.open() as stream:
                    while block := stream.read(2**20):
                        digest.update(block)
                digest.update(b"\0end of file\0" + (json.dumps(file.partition).encode() if file.partition else b""))
        return digest.hexdigest()

    def chunks(self) -> Iterator[Chunk]:
        """Read the rows in order. It breaks off if a file has changed since the scan."""
        if self._is_outline:
            return
        folders, row = [(0, self.folder)], 0
        with self._failing_as(BrokenRun):
            chunks = self._reader.read(self.schema, self.rows)
            for chunk in self._versions.verified(with_lineage(chunks, self.lineage) if self.lineage else chunks):
                if (folder := self.folder_of(chunk)) != folders[-1][1]:
                    folders.append((row, folder))
                row += len(chunk.rows)
                yield chunk
        self._folders = folders

    def as_of(self, behaviour_version: int) -> "Dataset":
        """The dataset as an earlier release read it. The files are scanned again only if that may differ."""
        dataset = copy(self)
        dataset.behaviour = Behaviour(behaviour_version)
        if self.behaviour.relevant:
            dataset._scan()
        return dataset

    def outline(self) -> "Dataset":
        """A copy without rows or file systems, for a worker that plans the same job and cannot reach the files."""
        outline = copy(self)
        outline.fingerprint, outline._is_outline = self.fingerprint, True
        outline.files = [replace(file, filesystem=None) for file in self.files[: 1 if self._is_of_files else None]]
        del outline._reader, outline._versions
        return outline

    def folder_of(self, chunk: Chunk) -> str:
        """The folder that a chunk's relative media paths start from. By default it is that of the chunk's file."""
        if chunk.folder or chunk.file is None or self._path.startswith(STAGING):
            return chunk.folder or self.folder
        return _folder_of(replace(chunk.file, folder=chunk.file.path.rpartition("/")[0] or "/"), self._path)

    def result_lineage(self, format: str, prefix: str) -> Lineage:
        """The lineage to store with this job's result."""
        if self._folders is None:
            deque(self.chunks(), maxlen=0)  # reading all the rows finds them
        return Lineage(self._first_name, self._job_number, format, prefix, self._folders or [])

    def check_apart_from(self, result: ResultFolder, names: list[str]) -> None:
        """Refuse a result folder if writing the files `names` there would replace the dataset, or add to it."""
        advice = "Choose another output.path."
        if any(result.contains(file.path) for file in self.files):
            raise Refusal(f"The result would replace the dataset in {result.url}. {advice}")
        with self._failing_as(Refusal):
            if would_find(self._options, self.files, result.path, names):
                raise Refusal(
                    f"A result in {result.url} would become part of the dataset, so the job could not resume. {advice}"
                )

    def check_apart_from_export(self, folder: str, name: str) -> None:
        with self._failing_as(Refusal):
            filesystem, path = open_location(self._path, "dataset")
            # A folder's files are found by their format, and an export's might become the commonest one.
            is_inside = not (self.lineage or self._is_of_files) and f"{folder}/".startswith(f"{path}/")
            is_found = not filesystem.exists(path) and would_find(self._options, self.files, folder, [name])
        if is_inside or is_found or any(file.path == f"{folder}/{name}" for file in self.files):
            raise Refusal("output.export would replace the dataset, or become part of it. Choose another file.")

    def _scan(self) -> None:
        self._reader = FORMATS[self.files[0].format].reader(self.files, self._options, self.behaviour)
        with self._failing_as(Refusal):
            self._versions = FileVersions([] if self._is_of_files else self.files)  # those are checked row by row
            self.schema, self.rows = self._reader.scan(self._options.limit)
        self.media_columns = self._reader.media_columns
        if not self.schema.names:
            raise Refusal(f"dataset={self._path} is empty: it has no columns.")
        self.key = self._options.key and key_column(self._options.key, self.schema)

    @contextmanager
    def _failing_as(self, failure: type[PipelineError]) -> Iterator[None]:
        try:
            yield
        except READ_ERRORS as error:
            raise failure(f"Cannot read dataset={self._path}: {first_line(error)}") from None


def _name_of(files: list[DataFile], url: str) -> str:
    """The dataset's name, made safe for a folder name: DuckDB reads `a=b` there as a column."""
    path = PurePosixPath(files[0].path)
    stem = path.name.partition(".")[0] if len(files) == 1 else path.parent.name
    if files[0].format in FORMATS_OF_FILES and not url.endswith(path.name):
        stem = PurePosixPath(files[0].folder).name
    return "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in stem)[:48] or "dataset"


def _folder_of(file: DataFile, url: str) -> str:
    """The file's folder as a path or URL that can be opened without the dataset's file system object."""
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
    for key in dict.fromkeys(key for format in FORMATS.values() for key in format.options):
        formats = [name for name, format in FORMATS.items() if key in format.options]
        if getattr(options, key) is not None and file.format not in formats:
            raise Refusal(
                f"dataset.{key} applies to {', '.join(formats)}, and {file.name} is read as {file.format}. "
                "Leave it out, or set dataset.format."
            )
    try:
        b" ".decode(options.encoding or "utf-8", "ignore")
    except LookupError:
        raise Refusal(f"dataset.encoding={options.encoding} is not a text encoding. Try utf-8 or cp1252.") from None
