"""Exports as CSV, which is written for spreadsheets, and as JSON Lines, which changes no text."""

import csv
import io
import json
import logging
import re
from collections.abc import Iterable
from typing import IO, Any

import pyarrow as pa

from pipeline.results.export.cells import as_json, as_text, rows_of

FORMULA = re.compile(r"\s*[=+\-@]")
NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")
LOSES_DIGITS = re.compile(r"0[0-9]+|[0-9]{16,}")


def write_json_lines(stream: IO[bytes], names: list[str], batches: Iterable[pa.RecordBatch]) -> None:
    for batch in batches:
        for row in rows_of(batch):
            stream.write(json.dumps(as_json(dict(zip(names, row, strict=True))), ensure_ascii=False).encode() + b"\n")


def write_csv(stream: IO[bytes], names: list[str], batches: Iterable[pa.RecordBatch]) -> None:
    guarded: dict[str, None] = {}  # the columns, in the order that they were met
    at_risk: dict[str, None] = {}

    def cell(name: str, value: Any) -> str:
        text = "" if value is None else as_text(value)
        if not isinstance(value, float) and FORMULA.match(text) and not NUMBER.fullmatch(text):
            guarded[name] = None
            return f"'{text}"
        if LOSES_DIGITS.fullmatch(text):
            at_risk[name] = None
        return text

    # Excel takes a file for UTF-8 only if it has a byte-order mark. Quotes keep a cell whole where it splits at `;`.
    text = io.TextIOWrapper(stream, "utf-8-sig", newline="")
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(map(cell, names, names))
    for batch in batches:
        writer.writerows(map(cell, names, row) for row in rows_of(batch))
    text.detach()

    warn, advice = logging.getLogger("prefold").warning, "An .xlsx or .jsonl export keeps them as they are."
    if guarded:
        warn(f"Note: cells of {', '.join(guarded)} would be formulas, so an apostrophe is put before them. {advice}")
    if at_risk:
        warn(
            f"Note: {', '.join(at_risk)} has cells such as 007, whose digits Excel drops when it opens a CSV. {advice}"
        )
