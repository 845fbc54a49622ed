"""`dataset.key`: a column with an id for each row, by which a row keeps its sampling noise wherever it moves."""

from collections.abc import Iterable

import numpy as np
import pyarrow as pa
import xxhash
from numpy.typing import NDArray

from pipeline.errors import Refusal
from pipeline.inputs.reader import Chunk
from pipeline.prompts.columns.names import not_a_column
from pipeline.tables.columns import chunk_cells
from pipeline.tables.nulls import is_null


def key_column(name: str, schema: pa.Schema) -> str:
    """The column of this name, or else the only one that differs from it in case or surrounding spaces."""
    alike = [column for column in schema.names if column.strip().casefold() == name.strip().casefold()]
    if name not in alike and len(alike) != 1:
        raise not_a_column("dataset.key", name, schema.names)
    field = schema.field(name if name in alike else alike[0])
    if pa.types.is_nested(field.type):
        raise Refusal(f"dataset.key={name} holds lists or objects. Name a column with a text or a number for each row.")
    return str(field.name)


def key_hashes(chunk: Chunk, column: str, first_row: int) -> NDArray[np.uint64]:
    """A hash of each row's id. A row that could not be read may lack one, and is then known by its place."""
    hashes = np.empty(len(chunk.rows), np.uint64)
    for at, text in enumerate(_ids(chunk, column)):
        if not text.strip() and not chunk.errors[at]:
            raise Refusal(f"dataset.key={column} is empty in row {first_row + at}, counting from 0. Give it an id.")
        hashes[at] = xxhash.xxh3_64_intdigest(text.encode()) if text.strip() else first_row + at
    return hashes


def check_unique(hashes: NDArray[np.uint64], column: str, chunks: Iterable[Chunk]) -> None:
    """Refuse a repeated id. `chunks` are read only to quote it."""
    ordered = np.sort(hashes)
    if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
        value = hashes[np.argmax(np.isin(hashes, repeated))]
        first, second = np.flatnonzero(hashes == value)[:2].tolist()
        ids = enumerate(text for chunk in chunks for text in _ids(chunk, column))
        text = next(text for row, text in ids if row == first)
        raise Refusal(
            f"dataset.key={column} is {text!r:.80} in both row {first} and row {second}, counting from 0. "
            "Give each row its own id."
        )


def _ids(chunk: Chunk, column: str) -> list[str]:
    """The ids as text, so that 7, 7.0 and "7" are one id: a column's type may change with the file's other rows."""
    cells = (row[column] for row in chunk_cells(chunk.rows, None, [column]))
    return [
        "" if is_null(cell) else str(int(cell) if type(cell) is float and cell.is_integer() else cell) for cell in cells
    ]
