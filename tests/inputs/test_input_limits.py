import csv
import gzip
import json
import random
import tracemalloc

import pyarrow as pa
import pytest

from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs import compression
from pipeline.inputs.dataset import Dataset
from pipeline.inputs.parsing import text_file
from pipeline.inputs.reader import CHUNK_BYTES
from tests.inputs.saved import arrow, delimited, lines, parquet, read, stored, workbook, zstd

ROWS = [{"text": "a"}, {"text": "x" * 300_000}, {"text": "b"}]


@pytest.fixture
def short_lines(monkeypatch):
    monkeypatch.setattr(text_file, "LONGEST_LINE", 100_000)


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_long_line_fails_its_row(short_lines, name):
    rows, errors = read(stored(name, lines(ROWS) if name == "a.jsonl" else "\n".join(row["text"] for row in ROWS)))
    assert (rows[::2], errors[::2]) == (ROWS[::2], [None, None])
    assert f"line 2 of {name} is longer than" in errors[1]


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_long_line_that_hides_where_the_next_row_starts_is_refused(short_lines, name):
    with pytest.raises(Refusal, match="is longer than"):
        read(stored(name, delimited(ROWS) if name == "a.csv" else json.dumps(ROWS)))


@pytest.mark.parametrize("suffix", ["csv", "tsv"])
def test_a_long_cell_fails_its_row(suffix):
    path, limit = stored(f"a.{suffix}", delimited(ROWS)), csv.field_size_limit(1000)
    try:
        _, errors = read(path)
    finally:
        csv.field_size_limit(limit)
    assert errors[::2] == [None, None]
    assert "has a cell of over" in errors[1]
    assert read(path) == (ROWS, [None] * 3)


def test_nesting():
    _, errors = read(stored("a.jsonl", "".join(f'{{"a": {"[" * depth}{"]" * depth}}}\n' for depth in (99, 100))))
    assert errors == [None, "line 2 of a.jsonl is nested more than 100 deep"]
    with pytest.raises(Refusal, match="nested more than"):
        read(stored("a.json", "[" * 100_000))


def test_columns():
    with pytest.raises(Refusal, match="past 20,000 columns"):
        read(stored("a.jsonl", lines([{f"k{n}": 1 for n in range(20_001)}])))


@pytest.mark.parametrize("pack", [gzip.compress, zstd])
def test_a_bomb_is_refused_before_its_rows_are_read(monkeypatch, pack):
    monkeypatch.setattr(compression, "FREE_BYTES", 2**22)
    with pytest.raises(Refusal, match="expands to over"):
        read(stored("a.csv", pack(b"a\n" * 2**22)), limit=1)
    ordinary = b"".join(b"%0999d\n" % (n * 7919) for n in range(5000))
    assert len(read(stored("a.txt", pack(ordinary)))[0]) == 5000


def test_a_workbook_has_the_same_limit(monkeypatch):
    monkeypatch.setattr(compression, "FREE_BYTES", 0)
    monkeypatch.setattr(compression, "HIGHEST_RATIO", 10)
    with pytest.raises(Refusal, match="expands to over"):
        read(stored("a.xlsx", workbook(data=[["x" * 30_000]] * 9)))


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "txt"])
def test_memory_does_not_grow_with_the_rows(tmp_path, suffix):
    def peak(count):
        rows = [{"text": f"row {n:300}"} for n in range(count)]
        (path := tmp_path / f"a.{suffix}").write_text({"json": json.dumps, "jsonl": lines}.get(suffix, delimited)(rows))
        tracemalloc.start()
        try:
            assert sum(len(chunk.rows) for chunk in Dataset(DatasetOptions(str(path))).chunks()) >= count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # imports
    assert peak(10_000) < 1.2 * peak(1000)


LARGE_FILES = {
    "a.jsonl": lambda table: lines(table.to_pylist()),
    "a.csv": lambda table: delimited(table.to_pylist()),
    "a.parquet": parquet,
    "a.arrow": lambda table: arrow(table, pa.ipc.new_file),
}


@pytest.mark.parametrize("name", LARGE_FILES)
@pytest.mark.parametrize("cells", ["distinct", "repeated", "after small ones"])
def test_a_chunk_of_large_rows_holds_few_of_them(name, cells):
    pages = [random.Random(0 if cells == "repeated" else seed).randbytes(100_000).hex() for seed in range(60)]
    table = pa.table({"text": ["small"] * (5000 if cells == "after small ones" else 1) + pages})
    chunks = list(Dataset(DatasetOptions(stored(name, LARGE_FILES[name](table)))).chunks())
    assert max(chunk.rows.get_total_buffer_size() for chunk in chunks) < CHUNK_BYTES + 300_000
    assert pa.chunked_array([chunk.rows.field("text") for chunk in chunks]).equals(table["text"])
