"""What every format's reader offers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol, TypeVar

import pyarrow as pa

from pipeline.inputs.files import DataFile

CHUNK_ROWS = 256
CHUNK_BYTES = 4 * 2**20

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    rows: pa.StructArray
    errors: list[str | None]
    # Each row as JSON, where one Arrow type for a column cannot keep what every cell was.
    originals: list[str | None] | None = None
    file: DataFile | None = None  # the table that these rows are all from
    folder: str | None = None  # where relative media paths start, if not beside that table


class Reader(Protocol):
    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        """The first pass: one schema for the first `limit` rows, and their number."""

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]: ...


def in_chunks(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += size_of(item)
        if len(chunk) == CHUNK_ROWS or size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk


def is_unicode(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def mended(text: str) -> str:
    return text.encode(errors="replace").decode()
