"""One file of a dataset, on a local or remote file system."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any

import pyarrow as pa

from pipeline.errors import first_line
from pipeline.inputs import compression
from pipeline.quoting import printable

READ_ERRORS = (OSError, ValueError, KeyError, pa.ArrowException, *compression.ERRORS)
WORKBOOKS = ("xlsx", "xls", "ods")  # formats
OLE = b"\xd0\xcf\x11\xe0"  # how .xls and .doc files begin, and newer Office files that have a password


@dataclass(frozen=True)
class DataFile:
    """Where a file is, and the format that it is read as."""

    filesystem: Any  # fsspec's
    path: str
    format: str
    partition: dict[str, str | None]  # the columns from Hive-style folders in its path, such as `year=2026`
    folder: str  # the dataset's folder, on the same file system

    @property
    def relative_path(self) -> str:
        return self.path.removeprefix(self.folder).lstrip("/")

    @property
    def shown_path(self) -> str:
        """The relative path as it appears in messages and in the error column."""
        return shown_name(self.relative_path)

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """Open the content, decompressed. A failure to read it becomes an `OSError` that names the file."""
        opener = partial(self.filesystem.open, self.path, "rb")
        try:
            with opener() if self.format in ("media", *WORKBOOKS) else compression.decompressed(opener) as stream:
                yield stream
        except READ_ERRORS as error:
            raise OSError(f"{self.shown_path}: {first_line(error)}") from error

    @contextmanager
    def open_seekable(self) -> Iterator[IO[bytes]]:
        """Like `open`, but a stream that cannot seek is first copied to a temporary file."""
        with self.open() as stream:
            if stream.seekable():
                yield stream
                return
            with tempfile.TemporaryFile() as copy:
                shutil.copyfileobj(stream, copy)
                copy.seek(0)
                yield copy


def shown_name(name: str) -> str:
    """A file name for messages, with escapes for control characters and for bytes that are not UTF-8."""
    return printable(escape_bad_bytes(name), keep="")


def escape_bad_bytes(name: str) -> str:
    """Spell a name's non-UTF-8 bytes as escapes. Python keeps them as lone surrogates, which Arrow cannot hold."""
    return name.encode(errors="surrogateescape").decode(errors="backslashreplace")
