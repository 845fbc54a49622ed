"""Reads one sheet of an xlsx workbook. Every cell is a string, as its author would type it."""

import re
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime, time, timedelta
from decimal import Decimal
from functools import partial
from itertools import chain, islice
from typing import IO, Any, NamedTuple

from pipeline.errors import Refusal, first_line
from pipeline.inputs.compression import check_expansion
from pipeline.inputs.data_file import OLE, DataFile
from pipeline.inputs.parsing.grid import GridReader
from pipeline.inputs.parsing.header import SAMPLE_ROWS, Grid, RawRow, split_header

MAX_ROWS = 2**20  # as in Excel
_ESCAPED_CONTROL = re.compile("_x(00[01][0-9A-F])_")
_LITERALS = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]')  # the parts of a number format that are not placeholders

warnings.filterwarnings("ignore", module="openpyxl")  # about styles and extensions that it would not save again


class Sheet(NamedTuple):
    title: str
    is_visible: bool
    cells: Callable[[], Iterable[list[str]]]  # row by row, from the sheet's first row and column


class WorkbookReader(GridReader):
    def read_grid(self, file: DataFile) -> Grid:
        rows = self._rows(file)
        sample = list(islice(rows, SAMPLE_ROWS))
        width = max((len(cells) for _, cells, _ in sample), default=0)
        padded = ((number, cells + [""] * (width - len(cells)), None) for number, cells, _ in chain(sample, rows))
        return split_header(file, padded, self.options.header_row)

    def sheets(self, stream: IO[bytes]) -> list[Sheet]:
        import openpyxl  # its import takes a fifth of a second

        workbook = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
        return [Sheet(each.title, each.sheet_state == "visible", partial(_cells, each)) for each in workbook.worksheets]

    def _rows(self, file: DataFile) -> Iterator[RawRow]:
        with file.open_seekable() as stream:
            try:
                if not (start := stream.read(len(OLE))):
                    raise OSError("it is empty.")
                if start != OLE and zipfile.is_zipfile(stream):  # Excel keeps a zipped theme inside an .xls file
                    members = zipfile.ZipFile(stream).infolist()
                    check_expansion(stream.seek(0, 2), sum(member.file_size for member in members))
                sheet = _choose_sheet(file, self.sheets(stream), self.options.sheet)
                yield from (row for row in _rows_of(sheet) if row[0] >= (self.options.header_row or 0))
            except (Refusal, OSError):
                raise
            except Exception as error:  # the libraries let damage surface as any exception
                cause = first_line(error)
                raise OSError(f"it is damaged, has a password or is no {file.format} workbook ({cause})") from None


def _choose_sheet(file: DataFile, sheets: list[Sheet], name: str | None) -> Sheet:
    if name:
        found = [sheet for sheet in sheets if sheet.title.strip().casefold() == name.strip().casefold()]
        found = [sheet for sheet in found if sheet.title == name] or found
    else:
        filled = [sheet for sheet in sheets if any(_rows_of(sheet))]
        found = [sheet for sheet in filled if sheet.is_visible] or filled or sheets[:1]
    if len(found) == 1:
        return found[0]
    problem = "has several sheets with data" if found else f"has no sheet {name!r}"
    titles = ", ".join(repr(sheet.title) for sheet in found or sheets)
    raise Refusal(f"{file.shown_path} {problem}. Set dataset.sheet to one of {titles}.")


def _rows_of(sheet: Sheet) -> Iterator[RawRow]:
    for number, cells in enumerate(sheet.cells(), 1):
        if number > MAX_ROWS:
            raise OSError(f"it has more than {MAX_ROWS:,} rows.")
        while cells and not cells[-1]:
            cells.pop()
        if any(map(str.strip, cells)):
            yield number, cells, None


def _cells(sheet: Any) -> Iterator[list[str]]:
    sheet.reset_dimensions()  # some programs understate the dimensions, which would cut rows off
    for row in sheet.iter_rows():
        yield [value_text(cell.value, "" if cell.data_type == "s" else cell.number_format or "") for cell in row]


def value_text(value: object, number_format: str = "") -> str:
    match value:
        case None:
            return ""
        case str():
            return _ESCAPED_CONTROL.sub(lambda match: chr(int(match[1], 16)), value)
        case bool():
            return str(value).upper()
        case int() | float():
            return _number_text(value, number_format)
        case datetime() if value.time() == time() and "h" not in _LITERALS.sub("", number_format).lower():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' if value.days < 0 else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _number_text(value: float, style: str) -> str:
    """The number with the padding zeros and the percent sign of its format, but never rounded to that format."""
    number = Decimal(value if isinstance(value, int) else f"{value:.15g}")  # Excel shows no more digits
    style = _LITERALS.sub("", style).partition(";")[0]
    whole, _, fraction = f"{abs(number.scaleb(2) if '%' in style else number):f}".partition(".")
    digits = re.sub("[^0#?.eE/]", "", style)  # an exponent or a fraction has zeros that are not the number's
    if zeros := re.fullmatch(r"[#?]*(0[0#?]*)?(?:\.(0*)[#?]*)?", digits):
        whole, fraction = whole.zfill(len(zeros[1] or "")), fraction.ljust(len(zeros[2] or ""), "0")
    return ("-" if number < 0 else "") + whole + (fraction and f".{fraction}") + ("%" if "%" in style else "")
