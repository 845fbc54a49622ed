"""Folders of files that do not quite agree."""

import json
from decimal import Decimal

import pyarrow as pa
import pytest

from pipeline.core.options import DatasetOptions
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.tables.columns import chunk_cells
from tests.inputs.saved import arrow, delimited, lines, parquet, read, workbook
from tests.results.bare_job import BareJob

WRITERS = {
    "csv": lambda rows: delimited(rows).encode(),
    "jsonl": lambda rows: lines(rows).encode(),
    "parquet": lambda rows: parquet(pa.Table.from_pylist(rows)),
    "xlsx": lambda rows: workbook(data=[rows[0], *(row.values() for row in rows)]),
}


def filled(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def columns(folder, *shards):
    return filled(folder, {f"{n}.parquet": parquet(pa.table({"x": cells})) for n, cells in enumerate(shards)})


@pytest.mark.parametrize("suffix", WRITERS)
def test_j4_shards_and_partitions_make_one_schema(tmp_path, suffix):
    shards = {
        "day=01": [{"id": "007", "text": "a"}],
        "day=02": [{"Text ": "b", "ID": "008", "late": "x"}],
        "day=03": [{"id": "009", "text": "c", "Day": "own"}],
    }
    filled(tmp_path, {f"{day}/part.{suffix}": WRITERS[suffix](rows) for day, rows in shards.items()})
    filled(tmp_path, {"README.txt": b"About", "LICENSE": b"Free", f"~$part.{suffix}": b"lock"})
    assert read(tmp_path)[0] == [
        {"id": "007", "text": "a", "day": "01", "late": None},
        {"id": "008", "text": "b", "day": "02", "late": "x"},
        {"id": "009", "text": "c", "day": "own", "late": None},
    ]


def test_the_json_that_prompts_see_has_the_same_names(tmp_path):
    filled(tmp_path, {"k=a/1.jsonl": b'{"text": 1}', "k=b/2.jsonl": b'{"TEXT": "x"}'})
    originals = [text for chunk in Dataset(DatasetOptions(str(tmp_path))).chunks() for text in chunk.originals]
    assert list(map(json.loads, originals)) == [{"text": 1, "k": "a"}, {"text": "x", "k": "b"}]


def test_names_that_one_file_tells_apart_stay_apart(tmp_path):
    filled(tmp_path, {"0.csv": b"", "1.csv": b"a\nx\n", "2.csv": b"A,a,a \np,q,r\n"})
    assert read(tmp_path)[0][1] == {"A": "p", "a": "q", "a ": "r"}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ([None], [[1]], [None, [1]]),
        ([7], ["007"], ["7", "007"]),
        ([2**53 + 1], [0.5], [str(2**53 + 1), "0.5"]),
        (pa.array([2**64 - 1], pa.uint64()), [-1], [str(2**64 - 1), "-1"]),
        ([Decimal("0.10000000000000000001")], [0.5], ["0.10000000000000000001", "0.5"]),
        ([b"a"], ["b"], ["a", "b"]),
        ([b"\xff"], ["b"], [b"\xff", b"b"]),
        (pa.array(["a"]).dictionary_encode(), [1], ["a", "1"]),
        (
            [{"a": 1, "b": "x"}],
            [{"c": [1], "a": 0.5}],
            [{"a": 1, "b": "x", "c": None}, {"a": 0.5, "b": None, "c": [1]}],
        ),
    ],
)
def test_conflicting_types_lose_no_value(tmp_path, first, second, expected):
    assert [row["x"] for row in read(columns(tmp_path, first, second))[0]] == expected


@pytest.mark.parametrize(("first", "second"), [([[1]], ["a"]), ([[2**53 + 1]], [[0.5]])])
def test_types_that_cannot_be_joined_are_refused_at_once(tmp_path, first, second):
    with pytest.raises(Refusal, match=r"column 'x' is .* in 0\.parquet and .* in 1\.parquet"):
        Dataset(DatasetOptions(str(columns(tmp_path, first, second))))


def test_nested_dictionaries_are_decoded(tmp_path):
    word = pa.dictionary(pa.int8(), pa.string())
    kinds = {"list": pa.list_(word), "pair": pa.list_(word, 2), "map": pa.map_(pa.string(), word)}
    rows = [{"list": ["a"], "pair": ["a", "b"], "map": [("k", "c")]}]
    filled(tmp_path, {"a.arrow": arrow(pa.Table.from_pylist(rows, pa.schema(kinds)), pa.ipc.new_file)})
    assert read(tmp_path)[0] == rows
    assert "dictionary" not in str(Dataset(DatasetOptions(str(tmp_path))).schema)


def test_text_files_are_the_dataset_only_when_alone(tmp_path):
    filled(tmp_path, {"README.txt": b"About", "LICENSE.txt": b"Free", "a.txt": b"one\n\n 007\n"})
    assert read(tmp_path)[0] == [{"text": "one"}, {"text": " 007"}]
    assert len(read(tmp_path / "*")[0]) == 4
    assert read(tmp_path / "README.txt")[0] == [{"text": "About"}]
    assert read(filled(tmp_path, {"b.png": b""}))[0] == [{"path": "b.png"}]
    assert read(filled(tmp_path, {"c.csv": b"a\nx"}))[0] == [{"a": "x"}]
    assert len(read(tmp_path, format="text")[0]) == 2


def test_a_whole_number_beside_fractions_reaches_the_prompt_whole_whatever_the_limit(tmp_path):
    def seen(limit):
        dataset = Dataset(DatasetOptions(str(tmp_path), limit=limit))
        cells = [row["x"] for chunk in dataset.chunks() for row in chunk_cells(chunk.rows, chunk.originals, ["x"])]
        return dataset.schema.types, list(map(str, cells))

    columns(tmp_path, [7, 8], [2.0])
    assert seen(None) == ([pa.float64()], ["7", "8", "2.0"])
    assert seen(1) == ([pa.float64()], ["7"])


def test_only_a_whole_name_makes_a_note(tmp_path):
    names = ["changelog-v2", "complaint_1", "license_plates", "notice_1"]
    filled(tmp_path, {f"{name}.txt": name.encode() for name in [*names, "NOTICE"]})
    assert [row["text"] for row in read(tmp_path)[0]] == names


@pytest.mark.parametrize("beside", ["jan.csv", "jan.png", "jan.txt"])
def test_a_spreadsheet_that_cannot_be_read_is_not_passed_over(tmp_path, beside):
    with pytest.raises(Refusal, match=r"mar\.numbers is a kind of spreadsheet"):
        read(filled(tmp_path, {beside: b"a\nx", "mar.numbers": b"x"}))


def test_only_our_own_job_json_hides_a_folder(tmp_path):
    filled(tmp_path, {"a/rows.csv": b"text\na", "b/rows.csv": b"text\nb", "b/job.json": b'{"title": "x"}'})
    assert read(tmp_path, format="csv")[0] == [{"text": "a"}, {"text": "b"}]


def test_a_glob_finds_results_only_when_it_aims_at_them(tmp_path):
    columns(tmp_path / "in", ["a"])
    assert BareJob(tmp_path / "**/*.parquet", path=tmp_path / "outputs/first").run()
    assert not BareJob(tmp_path / "**/*.parquet", path=tmp_path / "outputs/first").run()
    filled(tmp_path, {"sweep/sweep.json": b'{"format_version": 1, "jobs": []}'})
    assert read(tmp_path)[0] == read(tmp_path / "**/*.parquet")[0] == [{"x": "a"}]
    for aimed in ("outputs/first/**/*.parquet", "outputs/*/data.parquet/*"):
        assert read(tmp_path / aimed)[0][0]["row_index"] == 0
    with pytest.raises(Refusal, match="would become part of the dataset"):
        BareJob(tmp_path / "outputs/*/data.parquet/*", path=tmp_path / "outputs/second", prefix="b_").run()


def test_a_result_may_not_become_part_of_its_dataset(tmp_path):
    columns(tmp_path, ["a"])
    for dataset in (tmp_path, tmp_path / "**/*.parquet", tmp_path / "*"):
        with pytest.raises(Refusal, match="would become part of the dataset"):
            BareJob(dataset, path=tmp_path).run()
    assert BareJob(tmp_path / "*.parquet", path=tmp_path).run()
    assert not BareJob(tmp_path / "*.parquet", path=tmp_path).run()
