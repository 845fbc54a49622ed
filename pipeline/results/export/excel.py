"""Exports as an Excel workbook. Text stays text, and any value that Excel would round or misread becomes text."""

import math
import re
from collections.abc import Iterable
from contextlib import closing
from datetime import date, time
from decimal import Decimal
from itertools import chain, islice
from typing import IO, Any

import pyarrow as pa
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell
from openpyxl.utils import get_column_letter

from pipeline.errors import Refusal
from pipeline.results.export.cells import as_text, rows_of

MAX_COLUMNS, MAX_CHARACTERS, MAX_DIGITS = 2**14, 2**15 - 1, 15
MEASURED_ROWS, MAX_WIDTH = 100, 60  # a column is as wide as its first cells, in characters
FIRST_YEAR = 1901  # Excel has no dates before 1900, and miscounts that year's days
# What XML cannot hold, and the start of any text that would be read as the escape of such a character.
TO_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4})")
ADVICE = "Export to .jsonl or .csv, or leave columns out with output.keep."


def write_excel(stream: IO[bytes], names: list[str], batches: Iterable[pa.RecordBatch]) -> None:
    if len(names) > MAX_COLUMNS:
        raise Refusal(f"An Excel sheet holds {MAX_COLUMNS:,} columns, and there are {len(names):,}. {ADVICE}")
    book = Workbook(write_only=True)
    sheet = book.create_sheet("answers")
    sheet.freeze_panes = "A2"
    rows = chain.from_iterable(map(rows_of, batches))
    first_rows = [names, *islice(rows, MEASURED_ROWS)]
    for number, column in enumerate(zip(*first_rows, strict=True), 1):
        longest = max(len(as_text(value)) for value in column)
        sheet.column_dimensions[get_column_letter(number)].width = min(longest + 2, MAX_WIDTH)

    def cell(name: str, value: Any) -> Any:
        if _is_held_exactly(value):
            return value
        text = TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", as_text(value))
        if (length := len(text.encode("utf-16-le")) // 2) > MAX_CHARACTERS:
            raise Refusal(
                f"An Excel cell holds {MAX_CHARACTERS:,} characters, and one of {name!r} has {length:,}. {ADVICE}"
            )
        written = WriteOnlyCell(sheet, text)
        written.data_type, written.number_format = "s", "@"  # not a formula or an error, even once it is edited
        return written

    with closing(sheet):
        for row in chain(first_rows, rows):
            sheet.append(list(map(cell, names, row)))
    book.save(stream)


def _is_held_exactly(value: Any) -> bool:
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= MAX_DIGITS
    if isinstance(value, date | time):
        is_naive, has_milliseconds = not getattr(value, "tzinfo", None), getattr(value, "microsecond", 0) % 1000 == 0
        return is_naive and has_milliseconds and getattr(value, "year", FIRST_YEAR) >= FIRST_YEAR
    return value is None or (isinstance(value, float) and math.isfinite(value))
