"""A dataset after its first pass: one schema, a row count and a hash of its content."""

import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from lzma import LZMAError
from pathlib import Path, PurePosixPath

import pyarrow as pa
import xxhash
from fsspec.implementations.local import LocalFileSystem

from pipeline.errors import BrokenRun, PipelineError, Refusal, first_line
from pipeline.options import DatasetOptions
from pipeline.tables.columnar import ColumnarReader
from pipeline.tables.delimited import DelimitedReader
from pipeline.tables.files import DataFile, find_files
from pipeline.tables.in_memory import STAGING
from pipeline.tables.json_rows import JsonReader
from pipeline.tables.media_folder import MediaReader
from pipeline.tables.reader import Chunk, Reader

READERS: dict[str, Callable[[list[DataFile], DatasetOptions], Reader]] = {
    "csv": DelimitedReader,
    "tsv": DelimitedReader,
    "json": JsonReader,
    "jsonl": JsonReader,
    "parquet": ColumnarReader,
    "arrow": ColumnarReader,
    "media": MediaReader,
}


class Dataset:
    def __init__(self, options: DatasetOptions) -> None:
        self._path = options.path
        with self._failing_as(Refusal):
            self.files = find_files(options)
            self.is_media = self.files[0].format == "media"
            self.folder = _folder_of(self.files[0], options.path or "")  # where relative media paths start
            _check_text_options(options, self.files[0])
            self._reader = READERS[self.files[0].format](self.files, options)
            self._stamps = self._file_stamps()
            self.schema, self.rows = self._reader.scan(options.limit)
            self.fingerprint = self._hash_content()
            if self.is_media:
                self.files = self.files[: max(self.rows, 1)]
        if not self.schema.names:
            raise Refusal(f"dataset={options.path} has no columns.")

    @property
    def name(self) -> str:
        """A name that is safe in a folder's name: DuckDB reads `a=b` there as a column."""
        path = PurePosixPath(self.files[0].path)
        stem = path.name.partition(".")[0] if len(self.files) == 1 else path.parent.name
        if self.is_media and not str(self._path).endswith(path.name):
            stem = PurePosixPath(self.files[0].folder).name
        return "".join(letter if letter.isalnum() or letter in "-_" else "_" for letter in stem)[:48] or "dataset"

    @property
    def text_columns(self) -> list[str]:
        return [field.name for field in self.schema if field.type in (pa.string(), pa.large_string())]

    def chunks(self) -> Iterator[Chunk]:
        with self._failing_as(BrokenRun):
            self._check_unchanged()
            yield from self._reader.read(self.schema, self.rows)
            self._check_unchanged()

    def _file_stamps(self) -> list[object]:
        """None for media, where a file that goes missing fails only its own row."""
        infos = (file.filesystem.info(file.path) for file in self.files if not self.is_media)
        return [(info.get("size"), info.get("mtime")) for info in infos]

    def _check_unchanged(self) -> None:
        if self._file_stamps() != self._stamps:
            raise BrokenRun(f"dataset={self._path} changed while the job was reading it. Run the job again.")

    def _hash_content(self) -> str:
        if isinstance(self._reader, MediaReader):
            return self._reader.fingerprint()
        digest = xxhash.xxh3_128()
        for file in self.files:
            with file.open() as stream:
                while block := stream.read(2**20):
                    digest.update(block)
            digest.update(b"\0end of file\0")
        return digest.hexdigest()

    @contextmanager
    def _failing_as(self, failure: type[PipelineError]) -> Iterator[None]:
        try:
            yield
        except (OSError, EOFError, ValueError, KeyError, zlib.error, LZMAError, pa.ArrowException) as error:
            raise failure(f"Cannot read dataset={self._path}: {first_line(error)}") from None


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


def _check_text_options(options: DatasetOptions, file: DataFile) -> None:
    for key in ("delimiter", "quoted"):
        if getattr(options, key) is not None and file.format not in ("csv", "tsv"):
            raise Refusal(f"dataset.{key} applies to CSV and TSV, and {file.name} is {file.format}.")
    try:
        b" ".decode(options.encoding or "utf-8", "ignore")
    except LookupError:
        raise Refusal(f"dataset.encoding={options.encoding} is not a text encoding. Try utf-8 or cp1252.") from None
