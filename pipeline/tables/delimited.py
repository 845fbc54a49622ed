"""CSV and TSV. Every cell is a string, exactly as typed."""

import csv
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.options import DatasetOptions
from pipeline.tables.files import DataFile
from pipeline.tables.reader import Chunk, in_chunks, is_unicode, mended, refuse_repeated_columns

LONGEST_CELL = 64 * 2**20
csv.field_size_limit(max(csv.field_size_limit(), LONGEST_CELL))


class _Record(NamedTuple):
    cells: dict[str, str]
    error: str | None = None


class DelimitedReader:
    def __init__(self, files: list[DataFile], options: DatasetOptions) -> None:
        self._files = files
        self._options = options
        self._columns: dict[str, None] = {}

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        records = self._records()
        first = list(islice(records, 1))  # reads a header even when the limit is 0
        rows = sum(1 for _ in islice(chain(first, records), limit))
        return pa.schema([(name, pa.string()) for name in self._columns]), rows

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for records in in_chunks(islice(self._records(), rows), lambda record: sum(map(len, record.cells.values()))):
            cells, errors = zip(*records, strict=True)
            yield Chunk(pa.array(cells, pa.struct(schema)), list(errors))

    def _records(self) -> Iterator[_Record]:
        for file in self._files:
            with file.open_text(self._options.encoding, newline="") as text:
                yield from self._records_in(file, text)

    def _records_in(self, file: DataFile, text: IO[str]) -> Iterator[_Record]:
        opening = []
        for line in text:
            opening.append(line)
            if line.strip():
                break
        else:
            raise Refusal(f"{file.name} is empty.")
        delimiter = self._options.delimiter or _delimiter(file, opening[-1])
        header = None
        for number, cells, error in _parse(file, chain(opening, text), delimiter, self._options.quoted):
            if header is None:
                if any(map(str.strip, cells)):
                    header = _header(file, cells, error)
                    self._columns.update(dict.fromkeys(header))
                continue
            if not error and (len(cells) < len(header) or any(cells[len(header) :])):
                error = f"has {len(cells)} cells where the header has {len(header)}"
            if not all(map(is_unicode, cells)):
                cells, error = list(map(mended, cells)), "has bytes that do not decode; set dataset.encoding"
            yield _Record(dict(zip(header, cells, strict=False)), error and f"line {number} of {file.name} {error}")


def _parse(
    file: DataFile, lines: Iterator[str], delimiter: str, quoted: bool | None
) -> Iterator[tuple[int, list[str], str | None]]:
    """Each record's first line number, cells and fault. Blank lines are no records."""
    taken: list[str] = []
    # Many programs write TSV with no quoting at all, so there a quote may be text.
    maybe_unquoted = delimiter == "\t" and quoted is None

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    quoting: Any = csv.QUOTE_NONE if quoted is False else csv.QUOTE_MINIMAL
    reader = csv.reader(remembered(), delimiter=delimiter, strict=True, quoting=quoting)
    while True:
        number, fault = reader.line_num + 1, None
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if len(taken) > 1:  # going on would merge rows without a trace
                raise Refusal(
                    f"A quote opened on line {number} of {file.name} is not closed properly ({error}), "
                    "so the rows after it cannot be told apart. If quotes are plain text, set dataset.quoted=false."
                ) from None
            cells = taken[0].rstrip("\r\n").split(delimiter)
            fault = None if maybe_unquoted else f"is not valid CSV: {error}"
        if maybe_unquoted and len(taken) > 1 and all(line.count("\t") == len(cells) - 1 for line in taken):
            raise Refusal(
                f"Lines {number} to {reader.line_num} of {file.name} are one row with a quoted cell, or a row each. "
                "Set dataset.quoted=true for the first, or dataset.quoted=false for the second."
            )
        if cells:
            yield number, cells, fault


def _delimiter(file: DataFile, header_line: str) -> str:
    unquoted = "".join(header_line.split('"')[::2])
    return "\t" if file.format == "tsv" else max(",;\t|", key=unquoted.count)


def _header(file: DataFile, cells: list[str], error: str | None) -> list[str]:
    if error:
        raise Refusal(f"The header of {file.name} {error}.")
    if not all(is_unicode(cell) and "\0" not in cell for cell in cells):
        raise Refusal(f"The header of {file.name} does not decode as text. Set dataset.encoding.")
    names = [cell or f"column_{index}" for index, cell in enumerate(cells)]
    refuse_repeated_columns(file.name, names)
    return names
