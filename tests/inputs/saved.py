"""Tables as files, and back."""

import csv
import io
import json
import logging

import fsspec
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.options import DatasetOptions
from pipeline.inputs.dataset import Dataset


def stored(name, content):
    fsspec.filesystem("memory").pipe_file(f"/tests/{name}", content.encode() if isinstance(content, str) else content)
    return f"memory://tests/{name}"


def read(path, **options):
    dataset = Dataset(DatasetOptions(str(path), **options))
    for note in dataset.notes:
        logging.getLogger("prefold").warning(note)
    chunks = list(dataset.chunks())
    rows = [row for chunk in chunks for row in chunk.rows.to_pylist()]
    assert len(rows) == dataset.rows
    return rows, [error for chunk in chunks for error in chunk.errors]


def delimited(rows, delimiter=",", **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter=delimiter, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def parquet(table):
    pq.write_table(table, sink := io.BytesIO())
    return sink.getvalue()


def arrow(table, new_writer):
    with new_writer(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def zstd(data):
    """In two frames, as parallel compressors and `cat` make it."""
    return b"".join(pa.compress(part, "zstd", asbytes=True) for part in (data[:5], data[5:]))


def workbook(**sheets):
    """Each sheet is a list of rows. A tuple is a cell's value and number format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for number, row in enumerate(rows, 1):
            for column, value in enumerate(row, 1):
                cell = sheet.cell(number, column, value[0] if isinstance(value, tuple) else value)
                if isinstance(value, tuple):
                    cell.number_format = value[1]
                elif isinstance(value, str) and value.startswith("="):
                    cell.data_type = "s"
    book.save(sink := io.BytesIO())
    return sink.getvalue()
