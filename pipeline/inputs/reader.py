"""The base class of every format's reader, and the chunks of rows that readers yield."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import pyarrow as pa

from pipeline.core.compatibility import Behaviour
from pipeline.core.options import DatasetOptions
from pipeline.inputs.data_file import DataFile

CHUNK_ROWS = 256
CHUNK_BYTES = 4 * 2**20

T = TypeVar("T")


@dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a dataset. A row that could not be read keeps its place, and has an error."""

    rows: pa.StructArray
    errors: list[str | None]
    originals: list[str | None] | None = None  # each row as JSON, for when a column's one type alters some cells
    file: DataFile | None = None  # the table that these rows are all from
    folder: str | None = None  # where relative media paths start, if not beside that table

    def take(self, places: list[int]) -> "Chunk":
        originals = self.originals and [self.originals[at] for at in places]
        return replace(
            self, rows=self.rows.take(places), errors=[self.errors[at] for at in places], originals=originals
        )


class Reader(ABC):
    """Reads the files of one format in two passes, `scan` and then `read`."""

    def __init__(self, files: list[DataFile], options: DatasetOptions, behaviour: Behaviour) -> None:
        self.files, self.options, self.behaviour = files, options, behaviour
        self.note: str | None = None  # a warning for the user, which `scan` may set
        self.media_columns: list[str] = []  # the columns that `scan` finds declared as media in the files' metadata

    @abstractmethod
    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        """Find one schema for the first `limit` rows, and count them."""

    @abstractmethod
    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        """Yield the rows that `scan` counted, in the schema that it found."""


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
    """Whether the text has no lone surrogate, which stands for a byte that did not decode."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def replace_surrogates(text: str) -> str:
    return text.encode(errors="replace").decode()
