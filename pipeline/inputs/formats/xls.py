"""Reads one sheet of an Excel 97 workbook, with the cells that it would have as xlsx."""

import io
from collections.abc import Iterator
from functools import partial
from typing import IO, Any

from pipeline.inputs.data_file import OLE
from pipeline.inputs.formats.workbook import Sheet, WorkbookReader, value_text


class XlsReader(WorkbookReader):
    def sheets(self, stream: IO[bytes]) -> list[Sheet]:
        import xlrd

        stream.seek(0)
        if (data := stream.read()).startswith(b"PK"):  # some programs give an xlsx file this suffix
            return super().sheets(stream)
        _check_chains(data)
        book = xlrd.open_workbook(file_contents=data, formatting_info=True, ragged_rows=True, logfile=io.StringIO())
        return [Sheet(each.name, not each.visibility, partial(_cells, each)) for each in book.sheets()]


def _check_chains(data: bytes) -> None:
    """Refuse a chain of short sectors that loops, which xlrd would follow until memory ran out."""
    from xlrd.compdoc import CompDoc

    if data.startswith(OLE):  # the oldest files have no sectors
        container = CompDoc(data, logfile=io.StringIO())
        streams = (entry for entry in container.dirlist if entry.name.lower() in ("workbook", "book"))
        for sector in (stream.first_SID for stream in streams if stream.tot_size < container.min_size_std_stream):
            seen = set()
            while sector >= 0:
                if sector in seen:
                    raise ValueError("its sectors form a loop")
                seen.add(sector)
                sector = container.SSAT[sector]


def _cells(sheet: Any) -> Iterator[list[str]]:
    import xlrd
    from openpyxl.styles.numbers import is_timedelta_format
    from openpyxl.utils.datetime import MAC_EPOCH, WINDOWS_EPOCH, from_excel

    book = sheet.book

    def text(cell: Any) -> str:
        if isinstance(cell.value, str):
            return cell.value
        style = book.format_map[book.xf_list[cell.xf_index].format_key].format_str or ""
        match cell.ctype:
            case xlrd.XL_CELL_ERROR:
                return str(xlrd.error_text_from_code[cell.value])
            case xlrd.XL_CELL_BOOLEAN:
                return value_text(bool(cell.value))
            case xlrd.XL_CELL_DATE:
                epoch = MAC_EPOCH if book.datemode else WINDOWS_EPOCH
                try:
                    return value_text(from_excel(cell.value, epoch, is_timedelta_format(style)), style)
                except (OverflowError, ValueError):  # no calendar has that day
                    return "#VALUE!"
        return value_text(cell.value, style)

    return (list(map(text, row)) for row in sheet.get_rows())
