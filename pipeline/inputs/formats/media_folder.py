"""Reads a folder of media files as a table of paths, with a row for each file or page."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice

import pyarrow as pa
import xxhash

from pipeline.errors import RowError
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.reader import CHUNK_ROWS, Chunk, Reader, is_unicode, replace_surrogates
from pipeline.media.pictures import count_pages

MEDIA_SUFFIX = re.compile(
    "avif|bmp|gif|heic|heif|j2k|jfif|jp2|jpe|jpeg|jpg|pbm|pdf|pgm|png|pnm|ppm|tif|tiff|webp|"
    "aac|ac3|aif|aifc|aiff|amr|ape|au|caf|flac|m4a|m4b|mka|mp2|mp3|oga|ogg|opus|sph|w64|wav|wma|wv|"
    "3g2|3gp|avi|flv|m2ts|m4v|mkv|mov|mp4|mpeg|mpg|mts|mxf|ogv|ts|webm|wmv|y4m",
    re.IGNORECASE,
)
PAGED = (".pdf", ".tif", ".tiff")


def is_media(path: str) -> bool:
    return bool(MEDIA_SUFFIX.fullmatch(path.rpartition(".")[2]))


class MediaReader(Reader):
    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        self._rows = list(islice(((file, page) for file in self.files for page in _pages(file)), limit))
        # From all the names, so that a trial with a limit has the columns of the whole job.
        paged = any(file.path.lower().endswith(PAGED) for file in self.files)
        return pa.schema({"path": pa.string()} | ({"page": pa.int32()} if paged else {})), len(self._rows)

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for start in range(0, rows, CHUNK_ROWS):
            piece = self._rows[start : start + CHUNK_ROWS]
            cells = [{"path": replace_surrogates(file.relative_path), "page": page} for file, page in piece]
            errors = [None if is_unicode(file.relative_path) else "the file's name is not UTF-8" for file, _ in piece]
            yield Chunk(pa.array(cells, pa.struct(list(schema))), errors)

    def fingerprint(self) -> str:
        """A hash of all the files' names, whatever the limit. Their content is checked row by row."""
        names = "".join(f"{file.relative_path}\0" for file in self.files)
        return xxhash.xxh3_128_hexdigest(names.encode(errors="surrogateescape"))


def _pages(file: DataFile) -> list[int | None]:
    """The file's page numbers. A pipe or an unreadable document gets one page, whose row fails later."""
    if not file.path.lower().endswith(PAGED):
        return [None]
    with suppress(OSError, RowError):
        if file.filesystem.isfile(file.path):
            with file.open() as stream:
                return list(range(1, max(count_pages(stream.read()), 1) + 1))
    return [1]
