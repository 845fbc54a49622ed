"""Workbooks of Excel 97 and of LibreOffice."""

import io
import zipfile
from pathlib import Path

import pytest

from pipeline.errors import Refusal
from pipeline.inputs.formats import ods as ods_module
from tests.inputs.saved import read, stored

# One workbook, saved by LibreOffice in three formats. Its table starts at B3, and it has a hidden and an empty sheet.
SAVED = Path(__file__).parent / "workbooks"
NAMESPACES = ("OFFICE", "TABLE", "STYLE", "NUMBER")


@pytest.mark.parametrize("format", ["xls", "ods"])
@pytest.mark.parametrize("options", [{}, {"header_row": 3}, {"header_row": 0}, {"sheet": "hid", "header_row": 0}])
def test_cells_are_those_of_the_same_sheet_as_xlsx(format, options):
    assert read(SAVED / f"values.{format}", **options) == read(SAVED / "values.xlsx", **options)


@pytest.mark.parametrize("format", ["xls", "ods"])
def test_cells_keep_their_formats_and_errors(format):
    cells = [row["v"] for row in read(SAVED / f"values.{format}")[0]]
    assert cells[:4] == ["007", "007", "1.50", "7%"]
    assert {"#DIV/0!", "#N/A", "2026-01-02", "30:00:00", "PT30H00M00S", "  noted"} < set(cells)


def test_an_xlsx_file_that_is_named_xls():
    assert read(stored("a.xls", (SAVED / "values.xlsx").read_bytes())) == read(SAVED / "values.xlsx")


def test_an_xls_file_that_holds_a_zip_archive():
    """Its theme is one, which lies in scattered sectors."""
    end_of_archive = (SAVED / "values.xlsx").read_bytes()[-100:]
    data = (SAVED / "values.xls").read_bytes() + end_of_archive.ljust(512, b"\0")
    assert read(stored("a.xls", data)) == read(SAVED / "values.xls")


def test_an_xls_file_whose_sectors_loop_is_refused():
    data = bytearray((SAVED / "values.xls").read_bytes())
    data[56:60] = (2**20).to_bytes(4, "little")  # every stream below this size is in short sectors
    table = 512 * (1 + int.from_bytes(data[60:64], "little"))
    data[table : table + 512] = bytes(512)  # and each of those is followed by the first
    with pytest.raises(Refusal, match="sectors form a loop"):
        read(stored("a.xls", bytes(data)))


def ods(table, styles=""):
    spaces = " ".join(f'xmlns:{name.lower()}="{getattr(ods_module, name)[1:-1]}"' for name in NAMESPACES)
    content = f'<office:automatic-styles>{styles}</office:automatic-styles><table:table table:name="a">{table}'
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("content.xml", f"<office:document {spaces}>{content}</table:table></office:document>")
    return stored("a.ods", sink.getvalue())


def test_a_cell_has_the_style_of_its_column():
    styles = (
        '<number:number-style style:name="n"><number:number number:min-integer-digits="3"/></number:number-style>'
        '<style:style style:name="padded" style:family="table-cell" style:data-style-name="n"/>'
    )
    columns = '<table:table-column/><table:table-column table:default-cell-style-name="padded"/>'
    cell = '<table:table-cell office:value-type="float" office:value="7"/>'
    rows, _ = read(ods(f"{columns}<table:table-row>{cell * 2}</table:table-row>", styles), header_row=0)
    assert rows == [{"column_0": "7", "column_1": "007"}]


@pytest.mark.parametrize("format", ["xls", "ods"])
def test_a_damaged_workbook_is_refused(format):
    data = (SAVED / f"values.{format}").read_bytes()
    for broken in (b"<table><tr><td>a</table>", *(data[:end] for end in range(100, len(data) // 2, 300))):
        with pytest.raises(Refusal, match=f"is damaged, has a password or is no {format} workbook"):
            read(stored(f"a.{format}", broken))


def test_a_small_file_of_too_many_cells_is_refused():
    cell = '<table:table-cell table:number-columns-repeated="90" office:value-type="float" office:value="1"/>'
    with pytest.raises(Refusal, match="more than 16,777,216 cells"):
        read(ods(f'<table:table-row table:number-rows-repeated="1000000">{cell}</table:table-row>'))
