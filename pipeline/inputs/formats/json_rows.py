"""JSON Lines, and JSON files that hold an array of objects or a sequence of them."""

import json
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.files import DataFile
from pipeline.inputs.formats.json_types import JsonType
from pipeline.inputs.formats.json_values import JsonValues
from pipeline.inputs.names import ColumnNames
from pipeline.inputs.reader import Chunk, in_chunks, is_unicode
from pipeline.inputs.text_file import TOO_LONG, open_text, opening, read_lines

DEEPEST_VALUE = 100
TOO_DEEP = f"is nested more than {DEEPEST_VALUE} deep"
NOT_TEXT = "is not valid Unicode; check dataset.encoding"

_Record = tuple[dict[str, Any], str | None, str | None]  # the cells, their JSON text and the error


class JsonReader:
    def __init__(self, files: list[DataFile], options: DatasetOptions) -> None:
        self._files = files
        self._encoding = options.encoding
        self._types: dict[str, JsonType] = defaultdict(JsonType)

    def scan(self, limit: int | None) -> tuple[pa.Schema, int]:
        rows, first_error = 0, None
        for cells, _, error in islice(self._records(), 1 if limit == 0 else limit):  # no row, no columns
            rows += 1
            first_error = first_error or error
            for name, cell in cells.items():
                self._types[name].observe(cell)
        if not self._types:
            raise Refusal(
                f"No row can be read: {first_error}." if first_error else f"{self._files[0].shown_path} is empty."
            )
        schema = pa.schema([(name, kind.arrow_type()) for name, kind in self._types.items()])
        return schema, rows if limit != 0 else 0

    def read(self, schema: pa.Schema, rows: int) -> Iterator[Chunk]:
        awkward = {name: kind for name, kind in self._types.items() if not kind.is_plain}
        for file, in_file in self._files_records():
            for records in in_chunks(islice(in_file, rows), lambda record: len(record[1] or "")):
                cells, originals, errors = zip(*records, strict=True)
                for name, kind in awkward.items():
                    for each in cells:
                        each[name] = kind.convert(each.get(name))
                rows -= len(records)
                yield Chunk(pa.array(cells, pa.struct(schema)), list(errors), list(originals), file)
            if not rows:
                return

    def _records(self) -> Iterator[_Record]:
        return chain.from_iterable(records for _, records in self._files_records())

    def _files_records(self) -> Iterator[tuple[DataFile, Iterator[_Record]]]:
        names = ColumnNames()
        for file in self._files:
            start = opening(file, self._encoding)
            first, *others = start.strip().splitlines() or [""]
            if first.startswith("[") and (file.format == "json" or first.strip() == "[" or not others):
                records = self._documents(file)
            elif file.format == "json":
                records = _unless_a_wrapper(file, self._documents(file))
            else:
                records = self._lines(file, start)
            names.begin(file)
            yield file, _lined_up(records, names)

    def _lines(self, file: DataFile, start: str) -> Iterator[_Record]:
        for number, line in read_lines(file, self._encoding, start):
            try:
                fault = _fault(cells := json.loads(line), line) if line else TOO_LONG
            except ValueError as error:
                fault = f"is not valid JSON: {getattr(error, 'msg', error)}" if is_unicode(line or "") else NOT_TEXT
            except RecursionError:
                fault = TOO_DEEP
            yield ({}, None, f"line {number} of {file.shown_path} {fault}") if fault else (cells, line, None)

    def _documents(self, file: DataFile) -> Iterator[_Record]:
        number = 0
        with open_text(file, self._encoding, newline="") as stream:
            try:
                for number, (cells, text) in enumerate(JsonValues(stream), 1):
                    fault = _fault(cells, text)
                    yield ({}, None, f"item {number} of {file.shown_path} {fault}") if fault else (cells, text, None)
            except (ValueError, RecursionError) as error:
                cause = f"the next item {TOO_DEEP}" if isinstance(error, RecursionError) else error
                raise Refusal(
                    f"{file.shown_path} is not valid JSON after item {number}: {cause}.\n"
                    "If it has one object on each line, set dataset.format=jsonl and only the broken lines will fail."
                ) from None


def _lined_up(records: Iterator[_Record], names: ColumnNames) -> Iterator[_Record]:
    @lru_cache(1024)
    def changes(keys: tuple[str, ...]) -> tuple[list[str], dict[str, str | None]] | None:
        lined_up = names.line_up(keys)
        partition = names.partition(lined_up)
        return (lined_up, partition) if partition or tuple(lined_up) != keys else None

    for record in records:
        if not record[2] and (change := changes(tuple(record[0]))):
            cells = dict(zip(change[0], record[0].values(), strict=True)) | change[1]
            record = cells, json.dumps(cells, ensure_ascii=False), None
        yield record


def _unless_a_wrapper(file: DataFile, records: Iterator[_Record]) -> Iterator[_Record]:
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


def _fault(cells: Any, text: str) -> str | None:
    if not isinstance(cells, dict):
        return "is not a JSON object"
    if len(text) > 2 * DEEPEST_VALUE and text.count("[") + text.count("{") > DEEPEST_VALUE and _is_too_deep(cells):
        return TOO_DEEP
    escapes_surrogates = "\\ud" in text or "\\uD" in text
    return None if is_unicode(json.dumps(cells, ensure_ascii=False) if escapes_surrogates else text) else NOT_TEXT


def _is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(DEEPEST_VALUE):
        inner = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in inner if isinstance(each, list | dict)]
    return bool(level)
