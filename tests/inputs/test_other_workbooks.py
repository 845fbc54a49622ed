"""Workbooks of Excel 97 and of LibreOffice."""

import io
import zipfile
from pathlib import Path

import pytest

from pipeline.errors import Refusal
from tests.inputs.saved import read, stored

# One workbook, saved by LibreOffice in both formats. Its table starts at B3, and it has a hidden and an empty sheet.
SAVED = Path(__file__).parent / "workbooks"
VALUES = ["007", "7", "1.5", "0.07", "2026-01-02", "2026-01-02 09:30:00", "09:30:00", "30:00:00", "2", "two\nlines  é"]


@pytest.mark.parametrize("format", ["xls", "ods"])
def test_cells_are_their_values_as_text(format):
    rows, errors = read(SAVED / f"values.{format}")
    assert rows == [{"id": f"r{number}", "v": value} for number, value in enumerate(VALUES)]
    assert not any(errors)
    assert read(SAVED / f"values.{format}", header_row=3)[0] == rows
    assert read(SAVED / f"values.{format}", header_row=0)[0][0] == {"column_0": "", "column_1": "id", "column_2": "v"}
    assert read(SAVED / f"values.{format}", sheet="hid", header_row=0)[0] == [{"column_0": "x"}]


@pytest.mark.parametrize("format", ["xls", "ods"])
def test_a_damaged_workbook_is_refused(format):
    data = (SAVED / f"values.{format}").read_bytes()
    for broken in (b"<table><tr><td>a</table>", *(data[:end] for end in range(100, len(data) // 2, 300))):
        with pytest.raises(Refusal, match=f"is damaged, has a password or is no {format} workbook"):
            read(stored(f"a.{format}", broken))


def test_a_small_file_of_too_many_cells_is_refused():
    cell = '<table:table-cell table:number-columns-repeated="90" office:value-type="float" office:value="1"/>'
    content = (
        f'<table:table><table:table-row table:number-rows-repeated="1000000">{cell}</table:table-row></table:table>'
    )
    with zipfile.ZipFile(sink := io.BytesIO(), "w") as archive:
        archive.writestr("content.xml", content)
    with pytest.raises(Refusal, match="span more than 16,777,216 cells"):
        read(stored("a.ods", sink.getvalue()))
