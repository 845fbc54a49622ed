import datetime
import json
import logging
import random
from pathlib import Path

import duckdb
import pandas
import polars
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.errors import BrokenRun, Refusal
from tests.support.checkpoints import save_tiny
from tests.support.jobs import break_after, snapshot

ROWS = [{"id": f"{i:03}", "text": f"{'passage ' * 5}{random.Random(i).randrange(5)} question {i}"} for i in range(60)]
SMALL_WINDOWS = "prefix_match.window_size=8KiB"


def test_four_libraries_read_the_parts_as_one_table_in_input_order(run):
    result = run(ROWS, SMALL_WINDOWS, "sampling.n=2", "sampling.temperature=1", "sampling.logprobs=2")
    data = f"{result.path}/data.parquet"
    parts = sorted(Path(data).iterdir())
    assert [part.name for part in parts] == [f"part-{number:08}.parquet" for number in range(len(parts))]
    assert len(parts) > 3
    expected = [(row["id"], index, sample) for index, row in enumerate(ROWS) for sample in (0, 1)]
    columns = ["id", "row_index", "sample_index"]
    assert list(pandas.read_parquet(data)[columns].itertuples(index=False)) == expected
    assert [tuple(row.values()) for row in pq.read_table(data, columns=columns).to_pylist()] == expected
    assert polars.read_parquet(data).select(columns).rows() == expected
    assert duckdb.sql(f"select {', '.join(columns)} from '{data}'").fetchall() == expected


def test_the_schema(run):
    top = pa.struct({"token": pa.int32(), "logprob": pa.float32()})
    table = run(ROWS[:1], "sampling.logprobs=3").table
    assert {field.name: field.type for field in table.schema} == {
        **dict.fromkeys(["id", "text", "generated_text", "finish_reason", "error"], pa.string()),
        **dict.fromkeys(["sample_index", "num_input_tokens", "num_cached_tokens", "num_generated_tokens"], pa.int32()),
        **dict.fromkeys(["queue_seconds", "prefill_seconds", "decode_seconds"], pa.float32()),
        "row_index": pa.int64(),
        "generated_tokens": pa.list_(pa.int32()),
        "logprobs": pa.list_(pa.float32()),
        "top_logprobs": pa.list_(pa.list_(top)),
    }
    row = table.to_pylist()[0]
    assert [len(each) for each in row["top_logprobs"]] == [3] * 4
    assert [tuple(each[0].values()) for each in row["top_logprobs"]] == list(
        zip(row["generated_tokens"], row["logprobs"], strict=True)
    )


def test_metrics_and_the_job_file(run):
    result = run(ROWS, "sampling.ignore_eos=true", "cache.device_size=300KB")
    metrics, job = (json.loads(Path(result.path, name).read_text()) for name in ("metrics.json", "job.json"))
    assert (job["format_version"], job["status"], job["rows_done"], job["rows_total"]) == (1, "complete", 60, 60)
    assert job["config"]["sampling"]["max_tokens"] == 4
    assert (metrics["rows"], metrics["rows_failed"], metrics["generated_tokens"]) == (60, 0, 240)
    assert metrics["input_tokens"] == sum(result.table["num_input_tokens"].to_pylist())
    assert metrics["prefill_tokens"] == metrics["prefill_tokens_optimal"] < metrics["input_tokens"] / 3
    assert metrics["prefill_tokens"] + metrics["cached_tokens_device"] == metrics["input_tokens"]
    assert set(metrics["stage_seconds"]) == {"load", "tokenize", "prefix_match", "prefill", "decode", "write"}


def test_sorting_saves_work_and_changes_no_answer(run):
    settings = ("cache.device_size=100KB", "sampling.temperature=1")
    results = [run(ROWS, *settings, each) for each in ("sampling.n=1", "prefix_match.enabled=false", SMALL_WINDOWS)]
    assert results[0].metrics["prefill_tokens"] < 0.9 * results[1].metrics["prefill_tokens"]
    assert len({str(result.table["generated_tokens"].to_pylist()) for result in results}) == 1


def test_bad_rows_keep_their_place_and_the_schema(run, write_rows):
    path = write_rows([*ROWS[:30], *[{"text": None}] * 28, {"text": "x" * 2000}])
    path.write_text(path.read_text() + "{broken\n")
    result = run(path, SMALL_WINDOWS, "sampling.n=2", "sampling.logprobs=1")
    errors = result.table["error"].to_pylist()[::2]
    assert [error and error.partition(":")[0] for error in errors] == [None] * 30 + ["tokenize"] * 29 + ["load"]
    assert result.table["finish_reason"].to_pylist()[60:] == ["error"] * 60
    assert result.metrics["rows_failed"] == 30
    assert len({str(pq.read_schema(part)) for part in Path(result.path, "data.parquet").iterdir()}) == 1


def test_the_first_hundred_rows_failing_ends_the_run(run, tmp_path):
    with pytest.raises(BrokenRun, match=r"first 100 rows all failed.*'text' is null"):
        run([{"text": None}] * 100 + ROWS)
    assert json.loads((tmp_path / "result-0" / "job.json").read_text())["status"] == "running"


def test_typed_columns_pass_through(run, tmp_path):
    table = pa.table(
        {
            "text": ["b", "a"],
            "when": pa.array([datetime.datetime(2020, 1, 2), None], pa.timestamp("ns", "UTC")),
            "blob": [b"\xff", b""],
            "nested": [{"a": [1, None]}, None],
            "pairs": pa.array([[("k", 1)], []], pa.map_(pa.string(), pa.int8())),
            "nothing": pa.nulls(2),
            "window": [1.5, None],
        }
    )
    pq.write_table(table, tmp_path / "typed.parquet")
    result = run(tmp_path / "typed.parquet", "prompt.template={{ text }} {{ pairs.k | default(0) }}")
    assert result.metrics["rows_failed"] == 0
    assert result.table.select(table.schema.names) == pq.read_table(tmp_path / "typed.parquet")


def test_a_json_number_reaches_the_prompt_as_it_was(run):
    table = run([{"n": 1}, {"n": 2.5}], "prompt.template={{ n }}", "prompt.chat=false").table
    assert table["num_input_tokens"].to_pylist() == [len("1"), len("2.5")]


def test_a_header_and_no_rows(run, tmp_path):
    (tmp_path / "none.csv").write_text("id,text\n")
    table = run(tmp_path / "none.csv").table
    assert (len(table), table.schema) == (0, run(ROWS[:1]).table.schema)


def test_arrow_output_on_a_url(run):
    result = run(ROWS, SMALL_WINDOWS, "output.format=arrow", "output.path=memory://results/a")
    assert result.table["generated_text"] == run(ROWS).table["generated_text"]
    local = run(ROWS, "output.format=arrow")
    assert pyarrow.dataset.dataset(f"{local.path}/data.arrow", format="arrow").to_table() == local.table


def test_column_names_never_collide(run):
    rows = [{"text": "a", "Error": "mine"}]
    with pytest.raises(Refusal, match=r"output\.prefix=model_"):
        run(rows)
    row = run(rows, "output.prefix=model_").table.to_pylist()[0]
    assert (row["Error"], row["model_error"], row["model_row_index"]) == ("mine", None, 0)
    assert run(rows, "output.keep=[text]").table.schema.names[:2] == ["text", "row_index"]
    assert run(rows, "output.keep=[]").table.schema.names[0] == "row_index"
    with pytest.raises(Refusal, match="Did you mean 'text'"):
        run(rows, "output.keep=[txt]")


def test_a_folder_belongs_to_one_job(run, tmp_path):
    folder = tmp_path / "kept"
    run(ROWS, f"output.path={folder}", SMALL_WINDOWS)
    (folder / "journal").mkdir(exist_ok=True)
    for name in ("notes.txt", "journal/monday.txt"):
        (folder / name).write_text("mine")
    before = snapshot(folder)
    assert len(run(ROWS, f"output.path={folder}", "hardware.threads=1").table) == 60
    other_model = save_tiny(tmp_path / "other", num_hidden_layers=1)
    for rows, change, named in [
        (ROWS, "prompt.template=x", "prompt.template"),
        (ROWS, "sampling.seed=1", "sampling.seed"),
        (ROWS, f"model={other_model}", "model content"),
        (ROWS[:5], "sampling.seed=0", "dataset content"),
    ]:
        with pytest.raises(Refusal, match=f"differs in: {named}."):
            run(rows, f"output.path={folder}", change)
    assert snapshot(folder) == before

    assert len(run(ROWS[:5], f"output.path={folder}", "output.overwrite=true").table) == 5
    assert (folder / "notes.txt").read_text() == (folder / "journal" / "monday.txt").read_text() == "mine"


@pytest.mark.parametrize(
    "name",
    [
        "job.json",
        "metrics.json",
        "media.hashes",
        "prefold.log",
        "data.parquet/part-00000000.parquet",
        "journal/segment-00000000.journal",
    ],
)
def test_someone_elses_files_are_never_replaced(run, tmp_path, name):
    (tmp_path / "theirs" / name).parent.mkdir(parents=True)
    (tmp_path / "theirs" / name).write_text("{}")
    before = snapshot(tmp_path / "theirs")
    with pytest.raises(Refusal, match="not written by Prefold"):
        run(ROWS, f"output.path={tmp_path}/theirs", "output.overwrite=true")
    assert snapshot(tmp_path / "theirs") == before


def test_a_result_cannot_replace_its_own_input(run):
    path = run(ROWS[:2]).path
    with pytest.raises(Refusal, match="would replace the dataset"):
        run(f"{path}/data.parquet", f"output.path={path}", "output.overwrite=true", "output.prefix=b_")


def test_the_default_folder_is_named_for_the_job(tiny, write_rows, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = write_rows(ROWS[:1], "a=b.jsonl")
    same, again, other = (pipeline.run(dataset, [f"model={tiny}", f"sampling.max_tokens={n}"]).path for n in (1, 1, 2))
    assert same == again != other
    assert same.startswith(str(Path.cwd() / "outputs" / "a_b-"))


def test_a_refused_job_leaves_the_earlier_result(run):
    path = Path(run(ROWS[:2]).path)
    before = snapshot(path)
    with pytest.raises(Refusal, match="no room"):
        run(ROWS[:2], f"output.path={path}", "output.overwrite=true", "cache.device_size=512")
    assert snapshot(path) == before


def test_a_column_that_parquet_cannot_store_is_refused(run, tmp_path):
    table = pa.table({"text": ["a"], "span": pa.array([(1, 2, 3)], pa.month_day_nano_interval())})
    with pa.ipc.new_file(tmp_path / "a.arrow", table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(Refusal, match="cannot store the column 'span'"):
        run(tmp_path / "a.arrow")
    assert run(tmp_path / "a.arrow", "output.format=arrow").table["span"] == table["span"]


def test_a_result_inside_the_datasets_folder_is_not_input(run, write_rows, tmp_path):
    write_rows(ROWS[:2])
    assert len(run(tmp_path).table) == len(run(tmp_path).table) == 2


def test_the_log_has_each_run_since_the_job_began(run, tmp_path, monkeypatch, caplog):
    def lines():
        return [line.split(" ", 1)[1] for line in (tmp_path / "job" / "prefold.log").read_text().splitlines()]

    place = f"output.path={tmp_path}/job"
    break_after(monkeypatch, 7)
    with pytest.raises(BrokenRun):
        run(ROWS, place)
    monkeypatch.setattr("pipeline.plan.job.Job.begin", lambda _: logging.getLogger("prefold").warning("Look out"))
    run(ROWS, place)
    first, *rest = lines()
    assert first.startswith("Started on cpu") and first.endswith("with 0 of 60 rows done.")
    assert [rest[0], *rest[2:]] == ["Error: broken off", "Look out", "Finished."]
    assert caplog.messages == ["Look out"]
    run(ROWS, place, "output.overwrite=true")
    assert lines() == [first, "Look out", "Finished."]
