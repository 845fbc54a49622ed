"""Reads one sheet of an OpenDocument workbook, with the cells that it would have as xlsx.

The libraries for this format give a cell's bare value, or hold every repeated cell, so its XML is read here.
"""

import re
import zipfile
from collections.abc import Iterator
from datetime import datetime, timedelta
from functools import partial
from itertools import chain, repeat
from typing import IO, Any

from pipeline.inputs.formats.workbook import Sheet, WorkbookReader, value_text

MAX_CELLS = 2**24  # a few bytes can repeat a cell, or a space, a million times
MAX_COLUMNS = 2**14  # as in LibreOffice
OFFICE, TABLE, TEXT, STYLE, NUMBER = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}"
    for name in ("office", "table", "text", "style", "datastyle")
)
_NO_NUMBER = re.compile(r"TRUE|FALSE|#N/A|#[A-Z/0]+[!?]|Err:[0-9]+")  # results of formulas that may be saved as one
_DURATION = re.compile(r"(-?)P(?:(\d+)D)?T?(?:(\d+)H)?(?:(\d+)M)?(?:([\d.]+)S)?")

Element = Any  # lxml's


class OdsReader(WorkbookReader):
    def sheets(self, stream: IO[bytes]) -> list[Sheet]:
        archive, book = zipfile.ZipFile(stream), _Book()
        if "styles.xml" in archive.namelist():
            book.read(archive.open("styles.xml"))
        book.read(archive.open("content.xml"))
        return book.sheets


class _Book:
    def __init__(self) -> None:
        self.sheets: list[Sheet] = []
        self._hidden: set[str] = set()  # the styles of hidden sheets
        self._data_styles: dict[str, str] = {}  # as Excel's number formats
        self._cell_styles: dict[str, str] = {}  # their number formats
        self._columns: list[str] = []  # the cell style of each, in the sheet that is being read
        self._rows: list[tuple[list[str], int]] = []  # and that sheet's rows, with how often each is repeated
        self._size = 0

    def read(self, xml: IO[bytes]) -> None:
        from lxml import etree  # here, so that other formats do without it

        handlers = {
            f"{OFFICE}styles": self._add_styles,
            f"{OFFICE}automatic-styles": self._add_styles,
            f"{TABLE}table-column": self._add_column,
            f"{TABLE}table-row": self._add_row,
            f"{TABLE}table": self._add_sheet,
        }
        for _, element in etree.iterparse(xml, tag=list(handlers), resolve_entities=False):
            handlers[element.tag](element)
            element.clear()

    def _add_styles(self, styles: Element) -> None:
        for style in styles.iterchildren(f"{NUMBER}*"):
            positive = style.find(f"{STYLE}map")  # the style for positive numbers, where negative ones differ
            self._data_styles[style.get(f"{STYLE}name")] = (
                _number_format(style)
                if positive is None
                else self._data_styles.get(positive.get(f"{STYLE}apply-style-name"), "")
            )
        for style in styles.iterchildren(f"{STYLE}style"):
            name = style.get(f"{STYLE}name")
            if style.get(f"{STYLE}family") == "table-cell":
                inherited = self._cell_styles.get(style.get(f"{STYLE}parent-style-name"), "")
                self._cell_styles[name] = self._data_styles.get(style.get(f"{STYLE}data-style-name"), inherited)
            elif style.find(f"{STYLE}table-properties[@{TABLE}display='false']") is not None:
                self._hidden.add(name)

    def _add_column(self, column: Element) -> None:
        count = min(_repeats(column, "columns"), MAX_COLUMNS - len(self._columns))
        self._columns += [column.get(f"{TABLE}default-cell-style-name", "")] * count

    def _add_row(self, row: Element) -> None:
        cells: list[str] = []
        at, copies = 0, _repeats(row, "rows")
        for cell in row.iterchildren(f"{TABLE}table-cell", f"{TABLE}covered-table-cell"):
            of_column = self._columns[at] if at < len(self._columns) else ""
            style = cell.get(f"{TABLE}style-name") or row.get(f"{TABLE}default-cell-style-name") or of_column
            text, count = self._text(cell, self._cell_styles.get(style, "")), _repeats(cell, "columns")
            if text:
                self._grow((at + count - len(cells)) * copies)
                cells += [""] * (at - len(cells)) + [text] * count
            at += count
        self._rows.append((cells, copies))

    def _add_sheet(self, table: Element) -> None:
        while self._rows and not self._rows[-1][0]:  # a sheet is filled up with a million empty rows
            self._rows.pop()
        if title := table.get(f"{TABLE}name"):  # a link to another program keeps its values in a table with none
            is_visible = table.get(f"{TABLE}style-name") not in self._hidden
            self.sheets.append(Sheet(title, is_visible, partial(_repeated, self._rows)))
        self._columns, self._rows = [], []

    def _text(self, cell: Element, number_format: str) -> str:
        shown = "\n".join(map(self._inline, cell.iterchildren(f"{TEXT}p", f"{TEXT}h")))
        match "string" if _NO_NUMBER.fullmatch(shown) else cell.get(f"{OFFICE}value-type"):
            case "float" | "currency":
                return value_text(float(cell.get(f"{OFFICE}value")), number_format)
            case "percentage":
                return value_text(float(cell.get(f"{OFFICE}value")), f"{number_format}%")
            case "boolean":
                return value_text(cell.get(f"{OFFICE}boolean-value") == "true")
            case "date":
                return _date_text(cell.get(f"{OFFICE}date-value"), number_format) or shown
            case "time":
                return _time_text(cell.get(f"{OFFICE}time-value"), number_format) or shown
        return cell.get(f"{OFFICE}string-value") or shown

    def _inline(self, element: Element) -> str:
        if element.tag == f"{TEXT}s":
            self._grow(count := max(int(element.get(f"{TEXT}c", 1)), 0))
            return " " * count
        own = {f"{TEXT}tab": "\t", f"{TEXT}line-break": "\n"}.get(element.tag, element.text or "")
        return own + "".join(self._inline(child) + (child.tail or "") for child in element)

    def _grow(self, cells: int) -> None:
        self._size += cells
        if self._size > MAX_CELLS:
            raise OSError(f"it has more than {MAX_CELLS:,} cells. Save the sheet as .xlsx or CSV.")


def _repeats(element: Element, what: str) -> int:
    return max(int(element.get(f"{TABLE}number-{what}-repeated", 1)), 1)


def _repeated(rows: list[tuple[list[str], int]]) -> Iterator[list[str]]:
    return chain.from_iterable(repeat(cells, copies) for cells, copies in rows)


def _number_format(style: Element) -> str:
    """A data style in Excel's notation, as far as `value_text` heeds it."""
    if style.get(f"{NUMBER}truncate-on-overflow") == "false":
        return "[h]"
    if (number := style.find(f"{NUMBER}number")) is None:
        return "" if style.find(f"{NUMBER}hours") is None else "h"
    whole = number.get(f"{NUMBER}min-integer-digits", 0)
    fraction = number.get(f"{NUMBER}min-decimal-places") or number.get(f"{NUMBER}decimal-places", 0)
    return ".".join("0" * min(int(zeros), 255) for zeros in (whole, fraction))


def _date_text(value: str, number_format: str) -> str | None:
    try:
        return value_text(datetime.fromisoformat(value), number_format)
    except ValueError:  # a year past 9999
        return None


def _time_text(value: str, number_format: str) -> str | None:
    if not (parts := _DURATION.fullmatch(value)):
        return None
    days, hours, minutes, seconds = (float(part or 0) for part in parts.groups()[1:])
    length = timedelta(days, round(seconds, 3), minutes=minutes, hours=hours) * (-1 if parts[1] else 1)
    return value_text(length if length.days or number_format == "[h]" else (datetime.min + length).time())
