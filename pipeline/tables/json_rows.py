"""JSON Lines, and JSON files that hold an array of objects or a sequence of them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import ijson
import pyarrow as pa

from pipeline.errors import Refusal, first_line
from pipeline.options import DatasetOptions
from pipeline.tables.files import DataFile
from pipeline.tables.json_types import JsonType
from pipeline.tables.reader import Chunk, in_chunks, is_unicode

MOST_COLUMNS = 10_000


class _Record(NamedTuple):
    cells: dict[str, Any]
    text: str | None = None
    error: str | None = None


class JsonReader:
    def __init__(self, files: list[DataFile], options: DatasetOptions) -> None:
        self._files = files
        self._encoding = options.encoding
        self._types: dict[str, JsonType] = defaultdict(JsonType)

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        rows, first_error = 0, None
        for record in islice(self._records(), 1 if limit == 0 else limit):  # no row, no columns
            rows += 1
            first_error = first_error or record.error
            for name, cell in record.cells.items():
                self._types[name].observe(cell)
            if len(self._types) > MOST_COLUMNS:
                raise Refusal(f"The rows have more than {MOST_COLUMNS} different keys. Each key is a column.")
        if not self._types:
            raise Refusal(f"No row can be read: {first_error}." if first_error else f"{self._files[0].name} is empty.")
        schema = pa.schema([(name, kind.arrow_type()) for name, kind in self._types.items()])
        return schema, rows if limit != 0 else 0

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        for records in in_chunks(islice(self._records(), rows), lambda record: len(record.text or "")):
            cells = [{name: self._types[name].convert(cell) for name, cell in each.cells.items()} for each in records]
            errors, originals = [record.error for record in records], [record.text for record in records]
            yield Chunk(pa.array(cells, pa.struct(schema)), errors, originals)

    def _records(self) -> Iterator[_Record]:
        for file in self._files:
            with file.open_text(self._encoding, newline="\n") as text:
                opening = text.read(4096).lstrip()
            with file.open_text(self._encoding, newline="\n") as text:
                if opening.startswith("[") and (file.format == "json" or opening.splitlines()[0].strip() == "["):
                    yield from _documents(file, text, in_array=True)
                elif opening and file.format == "json":
                    yield from _unless_a_wrapper(file, _documents(file, text, in_array=False))
                else:
                    lines = ((number, line) for number, line in enumerate(text, 1) if line.strip())
                    yield from (_record(line, f"line {number} of {file.name}") for number, line in lines)


class _AsUtf8:
    """ijson reads UTF-8 only."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text

    def read(self, size: int) -> bytes:
        return self._text.read(size // 4).encode(errors="surrogateescape")


def _documents(file: DataFile, text: IO[str], in_array: bool) -> Iterator[_Record]:
    number = 0
    try:
        # Its own floats would refuse integers past 64 bits.
        values = ijson.items(_AsUtf8(text), "item" if in_array else "", multiple_values=not in_array)
        for number, value in enumerate(values, 1):
            yield _record(json.dumps(value, default=Decimal.__float__), f"item {number} of {file.name}")
    except (ijson.JSONError, ValueError, RecursionError) as error:
        raise Refusal(
            f"{file.name} is not valid JSON after item {number}: {first_line(error)}\n"
            "If it has one object on each line, set dataset.format=jsonl and only the broken lines will fail."
        ) from None


def _unless_a_wrapper(file: DataFile, records: Iterator[_Record]) -> Iterator[_Record]:
    first = list(islice(records, 2))
    if len(first) == 1:
        for key, cell in first[0].cells.items():
            if key != "messages" and isinstance(cell, list | dict):
                raise Refusal(
                    f"{file.name} is a single object, and {key!r} in it may be the rows or a column. Save the rows as "
                    "an array of objects (in pandas, orient='records'). If it is one row, put it in [ ]."
                )
    yield from chain(first, records)


def _record(text: str, place: str) -> _Record:
    try:
        cells = json.loads(text)
        escapes_surrogates = "\\ud" in text or "\\uD" in text
        if not is_unicode(json.dumps(cells, ensure_ascii=False) if escapes_surrogates else text):
            return _Record({}, error=f"{place} is not valid Unicode; check dataset.encoding")
    except (ValueError, RecursionError) as error:
        return _Record({}, error=f"{place} is not valid JSON: {getattr(error, 'msg', error)}")
    if not isinstance(cells, dict):
        return _Record({}, error=f"{place} is not a JSON object")
    return _Record(cells, text)
