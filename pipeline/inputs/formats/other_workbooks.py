"""Reads one sheet of an .xls or .ods workbook. calamine gives each cell's value, but not its number format."""

import re
import zipfile
from collections.abc import Iterator
from datetime import timedelta
from typing import IO, Any
from xml.parsers import expat

from pipeline.inputs.formats.workbook import Sheet, WorkbookReader, value_text

# calamine holds a sheet as a full rectangle, of about 64 bytes a cell. A sheet of .xls cannot be larger than this.
MAX_CELLS = 2**24
_DURATION = re.compile(r"(-?)PT([0-9]{2,7})H([0-9]{2})M([0-9]{2}(?:\.[0-9]+)?)S")  # of a day or more, in an .ods file


class OtherWorkbookReader(WorkbookReader):
    def sheets(self, stream: IO[bytes]) -> list[Sheet]:
        from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

        if zipfile.is_zipfile(stream) and "content.xml" in (archive := zipfile.ZipFile(stream)).namelist():
            parser = expat.ParserCreate()
            parser.StartElementHandler = _Extent().add
            parser.ParseFile(archive.open("content.xml"))
        stream.seek(0)
        workbook = CalamineWorkbook.from_filelike(stream)

        def sheet(name: str, is_visible: bool) -> Sheet:
            return Sheet(name, is_visible, lambda: _cells(workbook.get_sheet_by_name(name, load_merged_cells=False)))

        entries = (entry for entry in workbook.sheets_metadata if entry.typ == SheetTypeEnum.WorkSheet)
        return [sheet(entry.name, entry.visible == SheetVisibleEnum.Visible) for entry in entries]


class _Extent:
    """Counts the cells of an .ods file up to its last values. A few bytes there can repeat one a million times."""

    def __init__(self) -> None:
        self._earlier = self._cells = self._row = self._column = self._width = 0

    def add(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "table:table":
            self._earlier, self._row, self._width = self._cells, 0, 0
        elif tag == "table:table-row":
            self._row, self._column = self._row + int(attributes.get("table:number-rows-repeated", 1)), 0
        elif tag in ("table:table-cell", "table:covered-table-cell"):
            self._column += int(attributes.get("table:number-columns-repeated", 1))
            if any(name.startswith("office:") or name == "table:formula" for name in attributes):
                self._width = max(self._width, self._column)
                self._cells = self._earlier + self._row * self._width
                if self._cells > MAX_CELLS:
                    raise OSError(f"its values span more than {MAX_CELLS:,} cells. Save the sheet as .xlsx or CSV.")


def _cells(sheet: Any) -> Iterator[list[str]]:
    margin = [""] * (sheet.start[1] if sheet.start else 0)  # the empty columns that calamine leaves out
    return (margin + list(map(_text, row)) for row in sheet.iter_rows())


def _text(value: object) -> str:
    if isinstance(value, str) and (parts := _DURATION.fullmatch(value)):
        length = timedelta(hours=int(parts[2]), minutes=int(parts[3]), seconds=float(parts[4]))
        value = -length if parts[1] else length
    return value_text(value)
