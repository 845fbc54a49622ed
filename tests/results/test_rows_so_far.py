"""`pipeline.read` gives the finished rows of any folder, as the final table will have them."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pytest

import pipeline
from pipeline.errors import BrokenRun, Refusal
from pipeline.results import writer
from pipeline.results.folder import ResultFolder
from pipeline.results.job_record import JobRecord
from tests.support.jobs import snapshot

ROWS = [{"id": f"{i:03}", "text": None if i % 17 == 3 else f"passage {i * 7 % 5}, question {i}"} for i in range(60)]
WINDOWS = "prefix_match.window_size=12KiB", "scheduler.max_running=4"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept"


@pytest.fixture
def again(run, folder):
    return lambda rows, *overrides: run(rows, f"output.path={folder}", *WINDOWS, *overrides)


def rows_like(final, partial, prefix=""):
    return final.filter(pc.is_in(final[f"{prefix}row_index"], partial[f"{prefix}row_index"])).to_pylist()


@pytest.mark.parametrize(
    ("count", "options", "prefix"),
    [
        (5, [], ""),
        (40, ["sampling.n=3", "sampling.temperature=1"], ""),
        (40, ["output.format=arrow", "output.prefix=my_", "output.keep=[id]"], "my_"),
        (5, ["output.keep=[]"], ""),
    ],
)
def test_a_stopped_job_has_the_rows_of_its_parts_and_its_journal(
    again, stop_after, folder, caplog, count, options, prefix
):
    stop_after(count, ROWS, *options)
    before, partial = snapshot(folder), pipeline.read(folder)
    table = partial.table
    assert snapshot(folder) == before
    final = again(ROWS, *options)
    assert not partial.is_complete and partial.metrics["rows_total"] == len(ROWS)
    assert len(pc.unique(table[f"{prefix}row_index"])) == final.metrics["rows_resumed"] > 0
    assert table.column_names == final.table.column_names
    assert table.to_pylist() == rows_like(final.table, table, prefix)
    assert "earlier Prefold" not in caplog.text

    read = pipeline.read(folder)
    assert (read.is_complete, read.path, read.metrics["rows"]) == (True, final.path, len(ROWS))
    assert read.table == final.table


def test_a_job_that_writes_parts_while_it_is_read_hides_no_row(again, stop_after, folder, monkeypatch):
    stop_after(5, ROWS)
    rows, read = len(pipeline.read(folder).table), ResultFolder.read

    def finish_first(self, name):
        if name.startswith("journal/"):
            monkeypatch.setattr(ResultFolder, "read", read)
            again(ROWS)
        return read(self, name)

    monkeypatch.setattr(ResultFolder, "read", finish_first)
    assert rows < len(ROWS) == len(pipeline.read(folder).table)


def test_a_running_job_is_read_under_its_lock(again, folder, monkeypatch):
    seen, add = [], JobRecord.add_answers

    def add_and_read(*arguments):
        add(*arguments)
        seen.append(pipeline.read(folder).table)

    monkeypatch.setattr(writer, "FLUSH_SECONDS", 0.001)
    monkeypatch.setattr(writer, "FRAME_BYTES", 1)
    monkeypatch.setattr(JobRecord, "add_answers", add_and_read)
    final = again(ROWS).table
    assert sorted(map(len, seen)) == list(map(len, seen))
    assert any(0 < len(table) < len(ROWS) for table in seen)
    assert all(table.to_pylist() == rows_like(final, table) for table in seen if table)


def test_a_retried_row_replaces_its_failure(again, monkeypatch):
    def fail(*_):
        raise BrokenRun("the disk is full")

    rows = [{"text": "long " * 80 if number % 10 == 0 else "short"} for number in range(30)]
    failed = again(rows, "prefix_match.window_size=1MiB", "cache.device_size=64KiB")
    monkeypatch.setattr(JobRecord, "add_part", fail)
    with pytest.raises(BrokenRun, match="full"):
        again(rows, "output.retry_failed=true")
    table = pipeline.read(failed.path).table
    assert table["row_index"].to_pylist() == list(range(30))
    assert (failed.table["error"].null_count, table["error"].null_count) == (27, 30)


def test_a_table_from_memory_keeps_its_cells(stop_after, folder):
    kinds = pa.array(["a", "b", None] * 10).dictionary_encode()
    data = pa.table({"text": [f"row {n}" for n in range(30)], "kind": kinds, "raw": [bytes([n]) for n in range(30)]})
    stop_after(5, data, "prompt.template={{ text }}")
    table = pipeline.read(folder).table
    assert table.select(data.column_names).to_pylist() == data.take(table["row_index"]).to_pylist() != []


def test_a_released_journal_has_no_input_cells_and_says_so(tmp_path, caplog):
    unfinished = [path.parent for path in (Path(__file__).parents[1] / "fixtures").glob("**/journal")]
    assert unfinished
    for number, source in enumerate(unfinished):
        caplog.clear()
        result = pipeline.read(shutil.copytree(source, tmp_path / str(number)))
        index = next(name for name in reversed(result.table.column_names) if name.endswith("row_index"))
        assert len(pc.unique(result.table[index])) == result.metrics["rows"]
        assert "earlier Prefold" in caplog.text


def test_what_is_not_a_result_is_refused(tmp_path):
    with pytest.raises(Refusal, match="not a result folder"):
        pipeline.read(tmp_path / "absent")
    (tmp_path / "sweep.json").write_text("{}")
    with pytest.raises(Refusal, match="is a sweep"):
        pipeline.read(tmp_path)
