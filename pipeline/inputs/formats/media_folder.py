"""Media files as a table, with a row for each file or page."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa
import xxhash

from pipeline.core.options import DatasetOptions
from pipeline.errors import RowError
from pipeline.inputs.files import DataFile
from pipeline.inputs.reader import CHUNK_ROWS, Chunk, is_unicode, mended
from pipeline.media.pictures import count_pages

PAGED = (".pdf", ".tif", ".tiff")


class MediaReader:
    def __init__(self, files: list[DataFile], options: DatasetOptions) -> None:
        self._files = files
        self._rows: list[tuple[DataFile, int | None]] = []

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        for file in self._files:
            if limit is not None and len(self._rows) >= limit:
                break
            self._rows += [(file, page) for page in _pages(file)]
        self._rows = self._rows[:limit]
        # From all the names, so that a trial with a limit has the columns of the whole job.
        paged = any(file.path.lower().endswith(PAGED) for file in self._files)
        return pa.schema({"path": pa.string()} | ({"page": pa.int32()} if paged else {})), len(self._rows)

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for start in range(0, rows, CHUNK_ROWS):
            piece = self._rows[start : start + CHUNK_ROWS]
            cells: list[dict[str, Any]] = [{"path": mended(file.relative_path), "page": page} for file, page in piece]
            errors = [None if is_unicode(file.relative_path) else "the file's name is not UTF-8" for file, _ in piece]
            yield Chunk(pa.array(cells, pa.struct(list(schema))), errors)

    def fingerprint(self) -> str:
        """Of all the names, whatever the limit. The content is checked row by row."""
        digest = xxhash.xxh3_128()
        for file in self._files:
            digest.update(file.relative_path.encode(errors="surrogateescape") + b"\0")
        return digest.hexdigest()


def _pages(file: DataFile) -> list[int | None]:
    if not file.path.lower().endswith(PAGED):
        return [None]
    try:
        return list(range(1, max(count_pages(b"".join(_blocks(file))), 1) + 1))
    except RowError:
        return [1]


def _blocks(file: DataFile) -> Iterator[bytes]:
    """Nothing for a pipe or an unreadable file, which fails later in its own row."""
    with suppress(OSError):
        if file.filesystem.isfile(file.path):
            with file.open() as stream:
                yield from iter(lambda: stream.read(2**20), b"")
