"""CSV and TSV. Every cell is a string, exactly as typed."""

import csv
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, NamedTuple

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.options import DatasetOptions
from pipeline.tables.files import DataFile
from pipeline.tables.reader import Chunk, in_chunks, is_unicode, mended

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
        for number, cells, error in _parse(file, chain(opening, text), delimiter):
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


def _parse(file: DataFile, lines: Iterator[str], delimiter: str) -> Iterator[tuple[int, list[str], str | None]]:
    """Each record's first line number, cells and fault. Blank lines are no records."""
    last_line = ""

    def remembered() -> Iterator[str]:
        nonlocal last_line
        for last_line in lines:  # noqa: UP028
            yield last_line

    reader = csv.reader(remembered(), delimiter=delimiter, strict=True)
    while True:
        number = reader.line_num + 1
        try:
            if cells := next(reader):
                yield number, cells, None
        except StopIteration:
            return
        except csv.Error as error:
            if reader.line_num > number:  # going on would merge rows without a trace
                raise Refusal(
                    f"A quote opened on line {number} of {file.name} is not closed properly ({error}), "
                    "so the rows after it cannot be told apart. Close it, or double it."
                ) from None
            cells = last_line.rstrip("\r\n").split(delimiter)
            # Many programs write TSV with no quoting at all, so there a stray quote is text.
            yield number, cells, None if delimiter == "\t" else f"is not valid CSV: {error}"


def _delimiter(file: DataFile, header_line: str) -> str:
    unquoted = "".join(header_line.split('"')[::2])
    return "\t" if file.format == "tsv" else max(",;\t|", key=unquoted.count)


def _header(file: DataFile, cells: list[str], error: str | None) -> list[str]:
    if error:
        raise Refusal(f"The header of {file.name} {error}.")
    if not all(is_unicode(cell) and "\0" not in cell for cell in cells):
        raise Refusal(f"The header of {file.name} does not decode as text. Set dataset.encoding.")
    names = [cell or f"column_{index}" for index, cell in enumerate(cells)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise Refusal(f"{file.name} has {count} columns named {name!r}. Rename all but one.")
    return names
