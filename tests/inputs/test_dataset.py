import bz2
import gzip
import json
import lzma
import os

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.core.options import DatasetOptions
from pipeline.errors import BrokenRun, Refusal
from pipeline.inputs.data_file import DataFile
from pipeline.inputs.dataset import Dataset
from tests.inputs.saved import arrow, delimited, lines, parquet, read, stored, workbook, zstd

ROWS = [{"id": "007", "text": 'NA, "quoted"\nnaïve'}, {"id": "", "text": " b "}]
TABLE = pa.Table.from_pylist(ROWS)


FILES = {
    "a.csv": delimited(ROWS),
    "semicolons.csv": delimited(ROWS, ";"),
    "marked.csv": delimited(ROWS).encode("utf-8-sig"),
    "wide.CSV": delimited(ROWS).encode("utf-16"),
    "a.csv.gz": gzip.compress(delimited(ROWS).encode()),
    "unsaid.csv": gzip.compress(delimited(ROWS).encode()),
    "unpacked.csv.gz": delimited(ROWS),
    "a.csv.bz2": bz2.compress(delimited(ROWS).encode()),
    "a.jsonl.xz": lzma.compress(lines(ROWS).encode()),
    "a.jsonl.zst": zstd(lines(ROWS).encode()),
    "a.parquet.zst": zstd(parquet(TABLE)),
    "array.jsonl": json.dumps(ROWS),
    "old_mac.jsonl": lines(ROWS).replace("\n", "\r"),
    "joined.jsonl": b"".join(lines([row]).encode("utf-8-sig") for row in ROWS),
    "a.xlsx": workbook(data=[ROWS[0], *(row.values() for row in ROWS)]),
    "a.tsv": delimited(ROWS, "\t"),
    "a.jsonl": lines(ROWS),
    "a.json": json.dumps(ROWS, indent=2),
    "lines.json": lines(ROWS),
    "a.parquet": parquet(TABLE),
    "dictionary.parquet": parquet(TABLE.set_column(0, "id", TABLE["id"].dictionary_encode())),
    "file.arrow": arrow(TABLE, pa.ipc.new_file),
    "stream.arrow": arrow(TABLE, pa.ipc.new_stream),
    "views.arrow": arrow(TABLE.cast(pa.schema({"id": pa.string_view(), "text": pa.string_view()})), pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_cells(name):
    path = stored(name, FILES[name])
    assert read(path) == (ROWS, [None, None])
    assert read(path, limit=1)[0] == ROWS[:1]
    assert read(path, limit=0)[0] == []


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xyz"), inner),
    max_leaves=6,
)


def same(cell, value):
    """Equal, but for absent keys that became null and values that became JSON text."""
    if isinstance(cell, str) and not isinstance(value, str):
        return json.loads(cell) == value
    if isinstance(value, dict):
        return value.keys() <= cell.keys() and all(same(item, value.get(key)) for key, item in cell.items())
    if isinstance(value, list):
        return all(same(*pair) for pair in zip(cell, value, strict=True))
    return cell == value and isinstance(cell, bool) == isinstance(value, bool)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), JSON, min_size=1), min_size=1), st.booleans())
def test_json_values_survive_whatever_their_types(rows, as_array):
    cells, errors = read(stored("any.json", json.dumps(rows)) if as_array else stored("any.jsonl", lines(rows)))
    assert errors == [None] * len(rows)
    assert same(cells, rows)


def test_j4_a_column_null_at_first_and_a_key_first_seen_late():
    rows, _ = read(stored("late.jsonl", lines([{"a": None}] * 600 + [{"a": 1, "b": [2]}])))
    assert (rows[0], rows[-1]) == ({"a": None, "b": None}, {"a": 1, "b": [2]})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bad.jsonl", b'{"a": "x"}\n{"a": \n{"a": "y"}\n', "line 2 of bad.jsonl is not valid JSON"),
        ("bad.jsonl", b'{"a": "x"}\n\n[1]\n{"a": "y"}\n', "line 3 of bad.jsonl is not a JSON object"),
        ("bad.jsonl", b'{"a": "x"}\n{"a": "\xff"}\n{"a": "y"}\n', "not valid Unicode"),
        ("bad.jsonl", b'{"a": "x"}\n{"a": "\\ud800"}\n{"a": "y"}\n', "not valid Unicode"),
        ("bad.jsonl", b'{"a": "x"}\n' + b"[" * 100_000 + b'\n{"a": "y"}\n', "nested more than 100 deep"),
        ("bad.json", b'[{"a": "x"}, {"a": "\xff"}, {"a": "y"}]', "item 2 of bad.json is not valid Unicode"),
        ("bad.csv", b"a,b\nx,1\n1,2,3\ny,2\n", "line 3 of bad.csv has 3 cells where the header has 2"),
        ("bad.csv", b"a,b\nx,1\n1\ny,2\n", "has 1 cells"),
        ("bad.csv", b'a,b\nx,1\n"1"2,3\ny,2\n', "not valid CSV"),
        ("bad.csv", b"a,b\nx,1\ncaf\xe9,3\ny,2\n", "dataset.encoding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_has_an_error_and_the_others_go_on(name, content, cause):
    rows, errors = read(stored(name, content))
    assert (rows[0]["a"], rows[2]["a"], errors[0], errors[2]) == ("x", "y", None, None)
    assert cause in errors[1]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("twice.csv", "a,a\n1,2\n", "2 columns named 'a'"),
        ("open.csv", 'a,b\n"x,1\ny,2\n', "quote opened on line 2"),
        ("cut.json", '[{"a": 1}, {"a"', "not valid JSON after item 1"),
        ("either.tsv", 'a\tb\n1\t"Best TV\n2\t55"\n', "dataset.quoted=false"),
        ("bare.tsv", 'a\tb\n1\t"Hello"\n2\t"Hi" she said\n', "around a cell on line 2, and as text on line 3"),
        ("inch.tsv", 'a\tb\n1\ta 55" TV\n2\t"Hello"\n', "dataset.quoted=false"),
        ("wrapped.json", '{"version": 1, "data": [{"a": 1}]}', "'data' in it may be the rows"),
        ("arrays.jsonl", '[{"a": 1}]\n[{"a": 2}]\n', "line 1 of arrays.jsonl is not a JSON object"),
        ("cut.parquet", FILES["a.parquet"][:-9], "Cannot read"),
        ("cut.csv.gz", FILES["a.csv.gz"][:-9], "Cannot read"),
        ("cut.jsonl.zst", FILES["a.jsonl.zst"][:-9], "cut.jsonl.zst: Truncated"),
        ("cut.xlsx", FILES["a.xlsx"][:-99], "damaged"),
        ("book.csv", FILES["a.xlsx"], "dataset.format=xlsx"),
        ("old.xlsb", "a", "Save it as .xlsx"),
        ("unjoined.json", '[{"a": 1} {"a": 2}]', "not valid JSON after item 1"),
        ("table.txt", "a\tb\n1\t2\n", "dataset.format=tsv"),
        ("a.doc", "a", "dataset.format"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused(name, content, message):
    with pytest.raises(Refusal, match=message):
        read(stored(name, content))


def test_text_options():
    path = stored("old.txt", "a:b\ncafé:1,2\n".encode("cp1252"))
    assert read(path, format="csv", delimiter=":", encoding="cp1252")[0] == [{"a": "café", "b": "1,2"}]
    with pytest.raises(Refusal, match="not a text encoding"):
        read(path, format="csv", encoding="base64")


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        ("a.jsonl", "delimiter", ";"),
        ("a.xlsx", "quoted", True),
        ("a.parquet", "encoding", "utf-8"),
        ("a.json", "header_row", 0),
        ("a.csv", "sheet", "data"),
    ],
)
def test_an_option_of_another_format_is_refused(name, option, value):
    with pytest.raises(Refusal, match=f"dataset.{option} applies to"):
        read(stored(name, FILES[name]), **{option: value})


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "txt", "xlsx", "csv.gz"])
def test_j7_an_empty_file_is_refused(suffix):
    with pytest.raises(Refusal, match="is empty"):
        read(stored(f"empty.{suffix}", ""))


@pytest.mark.parametrize("name", ["h.csv", "h.xlsx", "h.parquet"])
def test_j7_a_header_alone_is_an_empty_table(name):
    content = {"h.csv": "id;text\n", "h.xlsx": workbook(data=[ROWS[0]]), "h.parquet": parquet(TABLE[:0])}[name]
    dataset = Dataset(DatasetOptions(stored(name, content)))
    assert (dataset.schema, dataset.rows, list(dataset.chunks())) == (TABLE.schema, 0, [])


def test_j7_an_awkward_path(tmp_path):
    (path := tmp_path / "date=2026" / "a b,c.csv").parent.mkdir()
    path.write_bytes(FILES["a.csv"].encode())
    assert read(path)[0] == ROWS


def test_a_json_array_is_read_across_blocks():
    rows = [{"n": n / 7, "text": "é\\" * (n % 50), "flag": True} for n in range(4000)] + [
        {"n": 0.0, "text": "x" * 300_000, "flag": None}
    ]
    assert read(stored("long.json", json.dumps(rows, indent=1)))[0] == rows


def test_folders_and_globs_join_their_files_in_order(tmp_path):
    folder = tmp_path / "date=2026" / "a b,[c]"
    folder.mkdir(parents=True)
    pq.write_table(pa.table({"n": [0.5], "late": ["x"]}), folder / "2.parquet")
    pq.write_table(pa.table({"n": [1]}), folder / "1.parquet")
    (folder / "_SUCCESS").touch()
    expected = [{"n": 1.0, "late": None}, {"n": 0.5, "late": "x"}]
    assert read(folder)[0] == expected
    assert read(f"{tmp_path}/**/*.parquet")[0] == [row | {"date": "2026"} for row in expected]
    (folder / "3.csv").write_text("n\n1\n")
    with pytest.raises(Refusal, match="mixes formats"):
        read(folder)


def test_the_fingerprint_follows_the_content():
    a, same_content, b = (
        Dataset(DatasetOptions(stored(n, c))) for n, c in [("1.csv", "a\n1"), ("2.csv", "a\n1"), ("3.csv", "a\n2")]
    )
    assert a.fingerprint == same_content.fingerprint != b.fingerprint
    assert a.fingerprint != Dataset(DatasetOptions(stored("1.txt", "a\n1"))).fingerprint


def test_the_fingerprint_follows_partitions_but_not_limit_place_or_time(tmp_path):
    for age, name in enumerate(["a/day=1", "b/day=1", "c/day=2"]):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "x.csv.gz").write_bytes(gzip.compress(b"a\nx\ny\n", mtime=age))
        os.utime(tmp_path / name / "x.csv.gz", (age, age))
    a, b, c = (
        Dataset(DatasetOptions(str(tmp_path / name), limit=limit))
        for name, limit in zip("abc", (None, 1, None), strict=True)
    )
    assert a.fingerprint == b.fingerprint != c.fingerprint


def test_the_fingerprint_is_computed_once_and_on_demand(monkeypatch):
    opened, original = [], DataFile.open
    dataset = Dataset(DatasetOptions(stored("a.csv", FILES["a.csv"])))
    monkeypatch.setattr(DataFile, "open", lambda file: opened.append(file) or original(file))
    assert (dataset.fingerprint, len(opened)) == (dataset.fingerprint, 1)


def test_a_new_etag_breaks_the_run(monkeypatch):
    dataset, store = Dataset(DatasetOptions(stored("a.csv", FILES["a.csv"]))), type(fsspec.filesystem("memory"))
    info = store.info
    monkeypatch.setattr(store, "info", lambda self, path: info(self, path) | {"ETag": "new"})
    with pytest.raises(BrokenRun, match="changed"):
        list(dataset.chunks())


def test_a_file_that_changes_between_the_passes_breaks_the_run(write_rows):
    dataset = Dataset(DatasetOptions(str(write_rows(ROWS))))
    write_rows(ROWS * 2)
    with pytest.raises(BrokenRun, match="changed"):
        list(dataset.chunks())


@pytest.mark.parametrize("is_local", [True, False])
def test_no_row_of_a_file_edited_in_mid_run_comes_out(tmp_path, monkeypatch, is_local):
    monkeypatch.setattr("pipeline.inputs.file_versions.REMOTE_BYTES", 2**18)
    (path := tmp_path / "a.csv").write_text("text\n" + f"{'old' * 100}\n" * 5000)
    chunks, seen = Dataset(DatasetOptions(str(path) if is_local else f"dir://a.csv::file://{tmp_path}")).chunks(), set()
    next(chunks)
    with path.open("r+") as stream:
        stream.write("text\n" + f"{'new' * 100}\n" * 5000)
    with pytest.raises(BrokenRun, match=r"put it back as it was.*output\.overwrite=true"):
        for chunk in chunks:
            seen.update(chunk.rows.field("text").to_pylist())
    assert seen <= {"old" * 100}


def test_quotes_can_be_text():
    for cell, text in {'"a ""b"""': 'a "b"', '"Hi" she said': '"Hi" she said'}.items():
        assert read(stored("one_way.tsv", f"a\tb\n1\t{cell}\n2\t{cell}\n"))[0][1]["b"] == text
    rows, _ = read(stored("plain.tsv", 'a\tb\n1\t"Best TV\n2\t55"\n'), quoted=False)
    assert [row["b"] for row in rows] == ['"Best TV', '55"']


def test_a_partitioned_folder_keeps_its_partition_column(tmp_path):
    pq.write_to_dataset(pa.table({"n": [1, 2], "day": ["007", "a b/c"]}), tmp_path / "k=v", partition_cols=["day"])
    assert read(tmp_path / "k=v")[0] == [{"n": 1, "day": "007"}, {"n": 2, "day": "a b/c"}]
