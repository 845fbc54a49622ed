"""Exports hold the table's cells, and a spreadsheet takes none of them for anything else."""

import csv
import io
import json
from datetime import UTC, date, datetime
from decimal import Decimal
from pathlib import Path

import openpyxl
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl.utils.escape import unescape

from pipeline import export as command
from pipeline.errors import BrokenRun, Refusal
from pipeline.results.export.cells import flattened
from pipeline.results.export.excel import write_excel
from pipeline.results.export.text import write_csv, write_json_lines
from tests.support.jobs import break_after

ROWS = [{"id": "007", "text": "café"}, {"id": "=1+1", "text": "two\nlines"}, {"id": "-5", "text": None}]
TRICKY = ["=1+1", " @SUM(A1)", "#N/A", "007", "_x0041_", "a\r\nb", "\x1b[0m", "TRUE", "1e5", "2026-01-02", "🪐"]


def written(write, table):
    write(stream := io.BytesIO(), table.column_names, table.to_batches())
    return io.BytesIO(stream.getvalue())


def excel_cells(file):
    return list(openpyxl.load_workbook(file).active.rows)


def csv_rows(file):
    return list(csv.reader(io.TextIOWrapper(file, "utf-8-sig", newline="")))


READERS = {
    "csv": lambda path: list(csv.DictReader(io.StringIO(path.read_text("utf-8-sig")))),
    "jsonl": lambda path: list(map(json.loads, path.read_bytes().splitlines())),
    "xlsx": lambda path: [
        {name.value: cell.value for name, cell in zip(excel_cells(path)[0], row, strict=True)}
        for row in excel_cells(path)[1:]
    ],
}


@pytest.mark.parametrize("ending", READERS)
def test_the_option_the_method_and_the_command_write_the_same_rows(run, tmp_path, capsys, ending):
    files = [tmp_path / f"{name}.{ending}" for name in ("new/option", "method", "command")]
    result = run(ROWS, f"output.export={files[0]}")
    result.export(files[1])
    assert command.main([result.path, str(files[2])]) == 0
    assert capsys.readouterr().out.startswith("Wrote 3 rows to")
    rows, *others = map(READERS[ending], files)
    assert others == [rows, rows]
    left_out = {"generated_tokens", "queue_seconds", "prefill_seconds", "decode_seconds"}
    assert list(rows[0]) == [name for name in result.table.column_names if name not in left_out]
    assert [row["id"] for row in rows] == ["007", "'=1+1" if ending == "csv" else "=1+1", "-5"]
    assert [row["text"] or None for row in rows] == [row["text"] for row in ROWS]


def test_a_finished_job_is_exported_without_running_again(run, tmp_path):
    first = run(ROWS)
    again = run(ROWS, f"output.path={first.path}", f"output.export={tmp_path}/late.jsonl")
    assert again.metrics["run_seconds"] == first.metrics["run_seconds"]
    assert len(READERS["jsonl"](tmp_path / "late.jsonl")) == len(ROWS)


def test_the_command_exports_a_stopped_job(run, tmp_path, monkeypatch, capsys):
    break_after(monkeypatch, 2)
    with pytest.raises(BrokenRun):
        run([{"text": f"row {n}"} for n in range(9)], f"output.path={tmp_path}/job", "scheduler.max_running=1")
    assert command.main([f"{tmp_path}/job", f"{tmp_path}/so-far.jsonl"]) == 0
    assert "not finished: its dataset has 9" in capsys.readouterr().out
    rows = READERS["jsonl"](tmp_path / "so-far.jsonl")
    assert 2 <= len(rows) < 9 and all(row["text"] == f"row {row['row_index']}" for row in rows)


def test_parsed_is_flattened_and_the_inputs_own_columns_stay():
    seconds, parsed = pa.array([1.0, 2.0], pa.float32()), [{"a": {"b": 1}, "c": [2]}, None]
    inputs = {"video_decode_seconds": seconds, "unparsed": parsed}
    added = {
        "my_row_index": [0, 1],
        "my_parsed": parsed,
        "my_decode_seconds": seconds,
        "my_num_generated_tokens": [1, 2],
    }
    table = flattened(pa.table(inputs | added))
    assert table.column_names == [*inputs, "my_row_index", "my_parsed.a.b", "my_parsed.c", "my_num_generated_tokens"]
    assert table["my_parsed.a.b"].to_pylist() == [1, None]
    with pytest.raises(Refusal, match=r"named 'parsed\.c'"):
        flattened(pa.table({"parsed.c": [1, 2], "row_index": [0, 1], "parsed": parsed}))


@settings(max_examples=25)
@given(st.lists(st.text(min_size=1), max_size=8))
def test_text_stays_text(texts):
    texts = [*TRICKY, *texts]
    table = pa.table({"=name": texts})
    cells = [row[0] for row in excel_cells(written(write_excel, table))]
    assert [unescape(cell.value) for cell in cells] == ["=name", *texts]
    assert {cell.data_type for cell in cells} == {"s"}
    assert [json.loads(line)["=name"] for line in written(write_json_lines, table)] == texts
    for text, (cell,) in zip(["=name", *texts], csv_rows(written(write_csv, table)), strict=True):
        assert cell in (text, f"'{text}") and not cell.lstrip().startswith(("=", "@"))


def test_a_csv_has_a_byte_order_mark_and_says_what_excel_will_do_to_it(caplog):
    file = written(write_csv, pa.table({"code": ["007"], "note": ["- a point"], "sum": [-1e-9], "signed": ["-5"]}))
    assert file.getvalue().startswith(b"\xef\xbb\xbf")
    assert csv_rows(file)[1] == ["007", "'- a point", "-1e-09", "-5"]
    assert "cells of note would be formulas" in caplog.text and "Note: code has cells such as 007" in caplog.text


@pytest.mark.parametrize(
    ("cells", "in_excel", "in_json"),
    [
        (pa.array([0.1], pa.float32()), 0.1, 0.1),
        (pa.array([float("-inf")], pa.float32()), "-Infinity", "-Infinity"),
        ([2**53 + 1], "9007199254740993", 2**53 + 1),
        ([True], True, True),
        ([Decimal("1.50")], 1.5, "1.50"),
        ([date(2026, 1, 2)], datetime(2026, 1, 2), "2026-01-02"),
        ([date(1850, 1, 2)], "1850-01-02", "1850-01-02"),
        ([datetime(2026, 1, 2, tzinfo=UTC)], "2026-01-02T00:00:00+00:00", "2026-01-02T00:00:00+00:00"),
        (pa.array([3_000_000], pa.date32()), "10183-09-21", "10183-09-21"),
        ([b"\x00\xff"], "AP8=", "AP8="),
        ([[{"é": float("nan")}]], '[{"é": "NaN"}]', [{"é": "NaN"}]),
    ],
)
def test_other_types(cells, in_excel, in_json):
    table = pa.table({"cell": cells})
    assert excel_cells(written(write_excel, table))[1][0].value == in_excel
    assert json.load(written(write_json_lines, table)) == {"cell": in_json}


def test_a_cell_too_long_for_excel_is_refused_and_nothing_is_lost(run, tmp_path):
    file, rows = tmp_path / "out" / "answers.xlsx", [{"text": "hi", "page": "🪐" * 2**14}]
    file.parent.mkdir()
    file.write_text("older")
    with pytest.raises(BrokenRun, match=r"job is complete.*one of 'page' has 32,768"):
        run(rows, "prompt.template={{ text }}", f"output.export={file}")
    assert [path.read_text() for path in file.parent.iterdir()] == ["older"]
    assert len(excel_cells(written(write_excel, pa.table({"page": ["a" * (2**15 - 1)]})))[1][0].value) == 2**15 - 1


def test_what_cannot_be_exported_is_refused_before_any_row_runs(run, write_rows, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    dataset, job = write_rows(ROWS, "data/rows.jsonl"), tmp_path / "job"
    monkeypatch.setattr("pipeline.results.export.EXCEL_ROWS", 5)
    for source, file, message in [
        (dataset, tmp_path / "answers.xls", "must end in"),
        (dataset, tmp_path / "answers.xlsx", "holds 5 rows, and there are 6"),
        (dataset, dataset, "replace the dataset"),
        (dataset.parent, dataset.with_name("answers.csv"), "become part of it"),
        (dataset.with_name("*.jsonl"), dataset.with_name("answers.jsonl"), "become part of it"),
        (dataset, job / "data.jsonl", "the job itself may write"),
    ]:
        with pytest.raises(Refusal, match=message):
            run(source, f"output.path={job}", f"output.export={file}", "sampling.n=2", "sampling.temperature=1")
    assert not job.exists()


def test_the_command_spares_the_dataset_and_refuses_a_damaged_table(run, write_rows, tmp_path, monkeypatch, capsys):
    dataset = write_rows(ROWS)
    monkeypatch.chdir(tmp_path)
    result = run(dataset.name)
    monkeypatch.chdir(result.path)
    assert command.main([".", str(dataset)]) == 2
    next(Path("data.parquet").iterdir()).unlink()
    assert command.main([".", "answers.csv"]) == 1
    errors = capsys.readouterr().err
    assert "would replace the job's dataset" in errors and "missing or has been changed" in errors


def test_a_workbooks_columns_are_as_wide_as_their_cells_up_to_a_limit(run, tmp_path):
    run([{"id": "007", "title": "a" * 20, "text": "b" * 200}], f"output.export={tmp_path}/a.xlsx")
    columns = openpyxl.load_workbook(tmp_path / "a.xlsx").active.column_dimensions
    assert [columns[letter].width for letter in "ABC"] == [5, 22, 60]
