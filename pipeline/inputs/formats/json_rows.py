"""Reads JSON Lines, and JSON files that hold an array of objects or a sequence of them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa

from pipeline.errors import Refusal
from pipeline.inputs.column_names import ColumnNames
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.parsing import text_file
from pipeline.inputs.parsing.json_types import JsonType
from pipeline.inputs.parsing.text_file import TOO_LONG, open_text, read_lines, read_start
from pipeline.inputs.reader import Chunk, Reader, in_chunks, is_unicode

DEEPEST_VALUE = 100
TOO_DEEP = f"is nested more than {DEEPEST_VALUE} deep"
NOT_TEXT = "is not valid Unicode; check dataset.encoding"

_Record = tuple[dict[str, Any], str | None, str | None]  # the cells, their JSON text and the error
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_LOOKAHEAD = 16  # a token this near the end of the buffer, such as a number, may continue in the next block
_decode = json.JSONDecoder().raw_decode


class JsonReader(Reader):
    """Infers each column's type from all the rows, and keeps each row's own JSON text for the prompt."""

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        self._types: dict[str, JsonType] = defaultdict(JsonType)
        rows, first_error = 0, None
        records = chain.from_iterable(in_file for _, in_file in self._records_by_file())
        for cells, _, error in islice(records, 1 if limit == 0 else limit):  # the columns take at least one row
            rows += 1
            first_error = first_error or error
            for name, cell in cells.items():
                self._types[name].observe(cell)
        if not self._types:
            raise Refusal(
                f"No row can be read: {first_error}." if first_error else f"{self.files[0].shown_path} is empty."
            )
        schema = pa.schema([(name, kind.arrow_type()) for name, kind in self._types.items()])
        return schema, rows if limit != 0 else 0

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        to_convert = {name: kind for name, kind in self._types.items() if not kind.is_plain}
        for file, in_file in self._records_by_file():
            for records in in_chunks(islice(in_file, rows), lambda record: len(record[1] or "")):
                cells, originals, errors = zip(*records, strict=True)
                for name, kind in to_convert.items():
                    for row in cells:
                        row[name] = kind.convert(row.get(name))
                rows -= len(records)
                yield Chunk(pa.array(cells, pa.struct(schema)), list(errors), list(originals), file)
            if not rows:
                return

    def _records_by_file(self) -> Iterator[tuple[DataFile, Iterator[_Record]]]:
        names = ColumnNames()
        for file in self.files:
            start = read_start(file, self.options.encoding)
            first, *others = start.strip().splitlines() or [""]
            if first.startswith("[") and (file.format == "json" or first.strip() == "[" or not others):
                records = self._documents(file)
            elif file.format == "json":
                records = _refuse_wrapper(file, self._documents(file))
            else:
                records = self._lines(file, start)
            names.begin_file(file)
            yield file, _with_dataset_names(records, names)

    def _lines(self, file: DataFile, start: str) -> Iterator[_Record]:
        for number, line in read_lines(file, self.options.encoding, start):
            try:
                problem = _problem(cells := json.loads(line), line) if line else TOO_LONG
            except ValueError as error:
                problem = f"is not valid JSON: {getattr(error, 'msg', error)}" if is_unicode(line or "") else NOT_TEXT
            except RecursionError:
                problem = TOO_DEEP
            yield ({}, None, f"line {number} of {file.shown_path} {problem}") if problem else (cells, line, None)

    def _documents(self, file: DataFile) -> Iterator[_Record]:
        number = 0
        with open_text(file, self.options.encoding, newline="") as stream:
            try:
                for number, (cells, text) in enumerate(_JsonValues(stream), 1):
                    if problem := _problem(cells, text):
                        yield {}, None, f"item {number} of {file.shown_path} {problem}"
                    else:
                        yield cells, text, None
            except (ValueError, RecursionError) as error:
                cause = f"the next item {TOO_DEEP}" if isinstance(error, RecursionError) else error
                raise Refusal(
                    f"{file.shown_path} is not valid JSON after item {number}: {cause}.\n"
                    "If it has one object on each line, set dataset.format=jsonl and only the broken lines will fail."
                ) from None


def _with_dataset_names(records: Iterator[_Record], names: ColumnNames) -> Iterator[_Record]:
    """Rename each record's keys to the dataset's column names, and add the partition's columns."""

    @lru_cache(1024)
    def changes(keys: tuple[str, ...]) -> tuple[list[str], dict[str, str | None]] | None:
        resolved = names.resolve(keys)
        partition = names.partition(resolved)
        return (resolved, partition) if partition or tuple(resolved) != keys else None

    for record in records:
        if not record[2] and (change := changes(tuple(record[0]))):
            cells = dict(zip(change[0], record[0].values(), strict=True)) | change[1]
            record = cells, json.dumps(cells, ensure_ascii=False), None
        yield record


def _refuse_wrapper(file: DataFile, records: Iterator[_Record]) -> Iterator[_Record]:
    """Pass the records on, unless the file is one object that may wrap the rows, as in `{"data": [...]}`."""
    first = list(islice(records, 2))
    if len(first) == 1:
        for key, cell in first[0][0].items():
            if key != "messages" and isinstance(cell, list | dict):
                raise Refusal(
                    f"{file.shown_path} is a single object, and {key!r} in it may be the rows or a column. "
                    "Save the rows as an array of objects (in pandas, orient='records'). "
                    "If it is one row, put it in [ ]."
                )
    yield from chain(first, records)


def _problem(cells: Any, text: str) -> str | None:
    if not isinstance(cells, dict):
        return "is not a JSON object"
    if len(text) > 2 * DEEPEST_VALUE and text.count("[") + text.count("{") > DEEPEST_VALUE and _is_too_deep(cells):
        return TOO_DEEP
    escapes_surrogates = "\\ud" in text or "\\uD" in text
    return None if is_unicode(json.dumps(cells, ensure_ascii=False) if escapes_surrogates else text) else NOT_TEXT


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_VALUE):
        inner = chain.from_iterable(item.values() if isinstance(item, dict) else item for item in level)
        level = [item for item in inner if isinstance(item, list | dict)]
    return bool(level)


class _JsonValues:
    """Streams the items of an array, or a sequence of values, each with its text. Broken JSON raises `ValueError`.

    ijson does not fit: it refuses NaN, alters lone surrogates, gives up at a damaged byte, and drops an item's text.
    """

    def __init__(self, text: IO[str]) -> None:
        self._text, self._buffer, self._at = text, "", 0

    def __iter__(self) -> Iterator[tuple[Any, str]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
                continue
            while not self._take("]"):
                yield self._value()
                if not self._take(",") and self._peek() != "]":
                    raise ValueError("Expecting ',' or ']'")

    def _value(self) -> tuple[Any, str]:
        self._peek()
        while True:
            try:
                value, end = _decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos + _LOOKAHEAD > len(self._buffer)
                if not (is_cut and self._read_more()):
                    raise ValueError(error.msg) from None
                continue
            if end + _LOOKAHEAD < len(self._buffer) or not self._read_more():
                start, self._at = self._at, end
                return value, self._buffer[start:end]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        if found:
            self._at += 1
        return found

    def _peek(self) -> str:
        """Skip whitespace, and return the next character. It is empty at the end of the file."""
        while True:
            self._at = _SPACE.match(self._buffer, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._buffer) or not self._read_more():
                return self._buffer[self._at : self._at + 1]

    def _read_more(self) -> bool:
        held = len(self._buffer) - self._at
        if held > text_file.LONGEST_LINE:
            raise ValueError(f"the next item {TOO_LONG}")
        if more := self._text.read(min(max(held, 2**16), text_file.LONGEST_LINE + 1 - held)):
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)
