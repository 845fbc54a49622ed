"""Which rows an update keeps, what it says, and what it refuses."""

import json
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import pipeline
from pipeline.app.runner import run_job
from pipeline.config.compose import load_options
from pipeline.dag.stage import Stage
from pipeline.errors import BrokenRun, Refusal
from pipeline.plan.model_pool import PooledModel
from pipeline.report.terminal import plain_console
from pipeline.results import row_hashes
from pipeline.results.folder import ResultFolder
from pipeline.results.job_record import JobRecord
from pipeline.results.row_hashes import RowHashes
from pipeline.results.rows_so_far import rows_so_far
from pipeline.results.update.changes import count_changes
from pipeline.tables.columns import with_columns
from tests.support.jobs import snapshot, steady
from tests.support.media import encoded, picture
from tests.support.updates import JOB, SAMPLED, UPDATE, ids, rows_of

DECODE = {"_target_": "stages.decode.Decode", "prompt": {"template": "{{ text }}"}, "sampling": {"max_tokens": 2}}


def test_the_run_says_what_it_keeps(tiny, write_rows, folder, asked, capsys):
    def command(rows, *overrides):
        asked.clear()
        job = [f"model={tiny}", "hardware=cpu", f"dataset={write_rows(rows)}", f"output.path={folder}", JOB[0], JOB[1]]
        return run_job(load_options([*job, *overrides]), plain_console(), 0).metrics

    assert "rows_reused" not in command(rows_of(*range(50)))
    rows = rows_of(*range(70))
    rows[3]["text"], rows[49]["text"] = "an edit", "another"
    with pytest.raises(Refusal, match=r"(?s)differs in: dataset content.*add output\.update=true"):
        command(rows)
    assert command(rows, UPDATE)["rows_reused"] == 48
    assert f"Updating {folder}: 48 kept, 20 new, 2 changed\n" in capsys.readouterr().out
    assert ids(asked) == [3, *range(49, 70)]
    assert (command(rows, UPDATE)["rows_reused"], asked) == (70, [])
    assert not list(folder.glob("update.journal/*"))


@pytest.mark.parametrize(
    ("old", "new", "keys", "said"),
    [
        ("abc", "xaYc", None, "2 kept, 1 new, 1 changed"),
        ("abcde", "dcaX", None, "3 kept, 0 new, 1 changed, 1 removed"),
        ("abc", "Xca", None, "2 kept, 1 new, 0 changed, 1 removed"),
        ("abc", "Xca", ("123", "231"), "2 kept, 0 new, 1 changed"),
        ("abc", "aXc", ("123", "143"), "2 kept, 1 new, 0 changed, 1 removed"),
        ("aab", "ab", None, "2 kept, 0 new, 0 changed, 1 removed"),
        ("aaa", "aaX", None, "2 kept, 0 new, 1 changed"),
        ("", "ab", None, "0 kept, 2 new, 0 changed"),
        ("ab", "", None, "0 kept, 0 new, 0 changed, 2 removed"),
    ],
)
def test_the_counts(old, new, keys, said):
    def hashes(*texts):
        return RowHashes(*(np.array(list(map(ord, text)), np.uint64) for text in texts))

    is_known = np.array([letter in old for letter in new], bool)
    sides = (hashes(old, keys[0]), hashes(new, keys[1])) if keys else (hashes(old), hashes(new))
    assert str(count_changes(*sides, is_known, is_known.sum())) == said


def test_other_cells_columns_and_formats_load_no_model(update, monkeypatch, tmp_path):
    answers = update(rows_of(0, 1, 2, 3), "evaluate.gold=note").table["generated_text"].to_pylist()
    monkeypatch.setattr(PooledModel, "load", lambda *_: pytest.fail("the model was loaded"))
    table = {"note": [answers[2], "no"], "text": ["row 2", "row 0"], "added": [1.5, None], "id": ["x", "y"]}
    pq.write_table(pa.table(table), tmp_path / "next.parquet")
    result = update(tmp_path / "next.parquet", "evaluate.gold=note", "dataset.key=id")
    assert result.table.select(list(table)).to_pydict() == table
    assert (result.table["correct"].to_pylist(), result.metrics["accuracy"]) == ([True, False], 0.5)


@pytest.mark.slow
def test_a_table_in_memory_without_its_columns_in_the_result(update, run, asked):
    job = (*JOB, "output.keep=[]", "output.format=arrow", "output.prefix=my_")
    update(pa.Table.from_pylist(rows_of(0, 1, 2)), job=job)
    result = update(table := pa.Table.from_pylist(rows_of(2, 5, 0)), job=job)
    assert ids(asked) == [5]
    assert steady(result.table) == steady(run(table, *job).table)


def test_a_cell_counts_as_the_prompt_shows_it(update, asked):
    job = ("prompt.template={{ text }}", "sampling.max_tokens_column=most")
    cells = [1, 2.5, {"a": 1, "b": 2}, "same", "same"]
    update([{"id": at, "text": cell, "most": at} for at, cell in enumerate(cells, 1)], job=job)
    rows = [{"id": at, "text": cell, "most": at} for at, cell in enumerate([1.0, 2.5, {"b": 2, "a": 1}, *cells[3:]], 1)]
    rows[4]["most"] = 1
    update(rows, job=job)
    assert ids(asked) == [1, 3, 5]


@pytest.mark.slow
def test_a_template_of_the_whole_row_sees_the_order_of_the_columns(update, asked):
    job = ("prompt.template={{ row | tojson }}",)
    update([{"id": 1, "text": "a"}], job=job)
    update([{"text": "a", "id": 1}], job=job)
    assert ids(asked) == [1]


def test_a_failed_row_is_kept_until_it_is_retried(update, asked):
    rows = rows_of(0, 1)
    rows[1]["text"] = "long " * 100
    assert update(rows, "cache.device_size=48KiB").metrics["rows_failed"] == 1
    assert (update([*rows, *rows_of(2)]).metrics["rows_failed"], ids(asked)) == (1, [2])
    result = update([*rows, *rows_of(3)], "output.retry_failed=true")
    assert (result.metrics["rows_failed"], result.table["error"].null_count, ids(asked)) == (0, 3, [1, 3])


@pytest.mark.slow
def test_a_broken_line_is_named_by_its_new_number(update, write_rows):
    path = write_rows(rows_of(0, 1))
    path.write_text("{broken\n" + path.read_text())
    update(path, *SAMPLED)
    path.write_text(json.dumps(rows_of(2)[0]) + "\n" + path.read_text())
    assert "line 2 of" in update(path, *SAMPLED).table["error"][2].as_py()


@pytest.mark.slow
def test_an_id_keeps_its_noise_and_votes_are_kept(update, run, asked):
    job = (JOB[0], "dag=sample_then_vote", "dataset.key=id")
    rows = [{"id": name, "text": "the same"} for name in "abc"]
    first = update(rows, job=job).table["generated_tokens"].to_pylist()
    assert first[:5] != first[5:10]
    result = update(rows := [{"id": "d", "text": "the same"}, *rows[::-1]], job=job)
    assert (ids(asked), result.table["generated_tokens"].to_pylist()[15:]) == (["d"], first[:5])
    assert steady(result.table) == steady(run(rows, *job).table)


@pytest.mark.slow
def test_request_lines_need_no_key_and_their_responses_follow(update, run, asked, folder):
    def lines(*names):
        body = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 1.5, "max_tokens": 3}
        return [{"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body} for name in names]

    update(lines("a", "b", "c"), job=["output.format=openai"])
    update(lines("c", "d", "a"), job=["output.format=openai"])
    assert [row["custom_id"] for row in asked] == ["d"]
    fresh = ResultFolder(run(lines("c", "d", "a"), "output.format=openai").path)
    assert (folder / "data.jsonl").read_bytes() == fresh.read("data.jsonl")


@pytest.mark.slow
def test_a_picture_counts_by_its_bytes(update, run, asked, multimodal, tmp_path):
    job = (f"model={multimodal('idefics3')}", "prompt.template={{ text }}")
    rows = [{"id": at, "text": "What?", "image": f"{at}.png"} for at in range(2)]
    for at in range(2):
        (tmp_path / f"{at}.png").write_bytes(encoded(picture(at)))
    update(rows, job=job)
    (tmp_path / "1.png").write_bytes(encoded(picture(7)))
    result = update(rows, job=job)
    assert ids(asked) == [1]
    assert steady(result.table) == steady(run(rows, *job).table)


def shout(note: str) -> str:
    return note.upper()


class Place(Stage):
    needs = ("row_index",)
    adds = (pa.field("place", pa.int64()),)

    def run(self, batches):
        for batch in batches:
            yield with_columns(batch, self.adds, {"place": batch["row_index"]})


class Unknown(Stage):
    def run(self, batches):
        return batches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("later", "more", "computed"),
    [
        ({"next": DECODE | {"when": "note == 'a'"}}, [], [1]),
        ({"next": {"_target_": f"{__name__}.shout"}}, [], [1]),
        ({"next": {"_target_": f"{__name__}.Unknown"}}, [], [1, 2]),
        ({"next": {"_target_": f"{__name__}.Place"}}, [], [0, 1, 2, 3]),
        (
            {"next": {"_target_": "stages.evaluate.Evaluate"}, "last": DECODE | {"when": "not correct"}},
            ["evaluate.gold=note"],
            [1],
        ),
    ],
    ids=["condition", "function", "class", "class that needs the place", "a step after the evaluation"],
)
def test_a_cell_that_any_stage_reads_counts(run_graph, asked, folder, later, more, computed):
    nodes = {"first": DECODE | {"inputs": ["load"]}}
    for name, node in later.items():
        nodes[name] = node | {"inputs": [list(nodes)[-1]]}
    rows = [row | {"unread": 0} for row in rows_of(0, 1, 2, 3)]
    run_graph(rows, nodes, *more, f"output.path={folder}")
    rows[1]["note"], rows[2]["unread"], rows[0], rows[3] = "b", 1, rows[3], rows[0]
    asked.clear()
    result = run_graph(rows, nodes, *more, f"output.path={folder}", UPDATE)
    assert ids(asked) == computed
    assert steady(result.table) == steady(run_graph(rows, nodes, *more).table)


@pytest.mark.slow
def test_a_damaged_part_or_record_costs_no_wrong_answer(update, run, asked, folder):
    update(rows_of(*range(20)))
    lost = pq.read_table(part := folder / "data.parquet" / "part-00000001.parquet").to_pylist()
    part.write_bytes(b"damaged")
    (folder / "rows.hashes").write_bytes((folder / "rows.hashes").read_bytes()[:-8] + bytes(8))
    result = update(rows := rows_of(*range(19, -1, -1)))
    assert ids(asked) == ids(lost)
    assert steady(result.table) == steady(run(rows, *JOB).table)


@pytest.mark.slow
def test_an_empty_dataset(update):
    table = pa.Table.from_pylist(rows_of(0, 1))
    assert [len(update(rows).table) for rows in (table[:0], table, table[:0], table)] == [0, 2, 0, 2]


def test_a_wrong_dataset_costs_no_answer(update, asked, folder, caplog):
    rows = rows_of(*range(6))
    whole = update(rows).table
    for wrong in (rows[:1], rows_of(7, 8)):
        caplog.clear()
        assert ids(update(wrong).table.to_pylist()) == ids(wrong)
        assert "lacks most of the rows" in caplog.text
        assert pipeline.read(folder).is_complete
    assert (update(rows).table, asked) == (whole, [])
    assert not list(folder.glob("update.journal/*"))


@pytest.mark.slow
def test_spare_answers_outlast_a_resume_and_may_be_deleted(update, run, asked, folder):
    update(rows_of(*range(10)))
    update(rows := rows_of(0, 20, 21), "dataset.limit=10")
    (folder / "metrics.json").unlink()
    run(rows, *JOB, f"output.path={folder}")
    assert pipeline.read(folder).is_complete
    shutil.rmtree(folder / "update.journal")
    assert pipeline.read(folder).is_complete
    update(rows_of(0, 1, 20, 21))
    assert ids(asked) == [1]


@pytest.mark.slow
def test_an_answer_that_was_copied_without_one_of_its_columns_is_not_kept(update):
    job, rows = ("dag=classify", "classify.choices=[a,b]", JOB[0]), rows_of(0, 1)
    first = update(rows, job=job).table
    update([row | {"choice_probability": "mine"} for row in rows], job=job)
    assert steady(update(rows, job=job).table) == steady(first)


@pytest.mark.slow
def test_a_trial_after_a_stopped_update_is_refused(update, monkeypatch):
    update(rows_of(*range(8)))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(JobRecord, "add_part", lambda *_: 1 / 0)
        update(rows := rows_of(*range(10)))
    with pytest.raises(Refusal, match=r"past dataset\.limit=6"):
        update(rows, "dataset.limit=6")


def labelled(*golds):
    return [row | {"options": "a|b|c", "note": gold} for row, gold in zip(rows_of(*range(9)), golds, strict=False)]


def test_labels_that_come_later_are_read_anew(update, asked):
    job = ("dag=classify", "classify.choices_column=options", "evaluate.gold=note", JOB[0])
    update(labelled(None, None), job=job)
    assert update(labelled(1, 2), job=job).table["right_choice"].to_pylist() == ["b", "c"]
    assert update(labelled(1, 2, 3), job=job).table["right_choice"].to_pylist() == ["a", "b", "c"]
    assert ids(asked) == [2]


@pytest.mark.slow
def test_another_reading_of_the_labels_counts_only_if_a_step_follows(update, run_graph, asked, tmp_path):
    job = ("dag=classify", "classify.choices=[a,b,c]", "evaluate.gold=note", JOB[0])
    update(rows := labelled(1, 2), job=job)
    assert (update(rows, "evaluate.gold_as=index", job=job).table["right_choice"].to_pylist(), asked) == (
        ["b", "c"],
        [],
    )

    nodes = {
        "first": {"_target_": "stages.classify.Classify", "inputs": ["load"]},
        "check": {"_target_": "stages.evaluate.Evaluate", "inputs": ["first"]},
        "last": DECODE | {"inputs": ["check"], "when": "not correct"},
    }
    for reading, right in (("index", ["b", "c"]), ("number", ["a", "b"])):
        result = run_graph(
            rows, nodes, *job[1:], f"output.path={tmp_path}/steps", UPDATE, f"evaluate.gold_as={reading}"
        )
        assert result.table["right_choice"].to_pylist() == right


@pytest.mark.slow
def test_a_table_without_hashes_is_not_kept_once_its_pictures_are_gone(update, multimodal, folder, tmp_path):
    job = (f"model={multimodal('idefics3')}", "prompt.template={{ text }}")
    (tmp_path / "0.png").write_bytes(encoded(picture(0)))
    update([{"text": "What?", "image": "0.png"}], job=job)
    (folder / "rows.hashes").unlink()
    with pytest.raises(Refusal, match="made with media"):
        update([{"text": "What?"}], job=job)


@pytest.mark.slow
def test_readers_get_the_old_table_until_the_new_is_made_and_never_a_mix(update, run, folder, monkeypatch, caplog):
    def stop(_):
        raise BrokenRun("stopped")

    old = update(rows_of(*range(20))).table
    reader = rows_so_far(ResultFolder(str(folder)))
    next(reader)
    with monkeypatch.context() as patch, pytest.raises(BrokenRun, match="stopped"):
        patch.setattr(JobRecord, "clear_for_update", stop)
        update(rows_of(*range(30, 0, -1)))
    so_far = pipeline.read(folder)
    assert (so_far.is_complete, so_far.table) == (False, old)
    assert "an update of" in caplog.text
    with monkeypatch.context() as patch, pytest.raises(BrokenRun, match="stopped"):
        patch.setattr(JobRecord, "add_part", lambda *_: stop(None))
        update(rows_of(*range(30, 0, -1)))
    with pytest.raises(Refusal, match=r"was stopped. Finish it first, with output\.update=true"):
        run(rows_of(*range(30, 0, -1)), *JOB, f"output.path={folder}")
    assert update(rows_of(*range(30, 0, -1))).metrics["rows_reused"] == 30
    with pytest.raises(BrokenRun, match="while it was being read"):
        next(reader)


@pytest.mark.slow
def test_an_estimate_counts_only_the_new_rows(update, folder):
    update(rows_of(*range(300)), job=JOB[:2])
    before = snapshot(folder)
    assert update(rows_of(*range(308)), "estimate=true", job=JOB[:2]).metrics["estimate"]["rows_left"] == 8
    assert snapshot(folder) == before


def test_what_cannot_be_updated_is_refused_and_left_alone(update, folder, monkeypatch):
    update(rows_of(0, 1, 2))
    before = snapshot(folder)
    for rows, overrides, message in [
        (rows_of(0, 3), ["prompt.template={{ text }}?"], r"differs in: prompt\.template\.\n(?s:.*)only the dataset"),
        (rows_of(0, 3), ["sampling.max_tokens=9", "output.retry_failed=true"], r"differs in: sampling\.max_tokens"),
        (rows_of(0, 3), ["output.path=null"], r"needs output\.path"),
        (rows_of(0, 3), ["output.overwrite=true"], "Give one"),
        (rows_of(0, 3, 4), ["dataset.limit=2"], r"past dataset\.limit=2"),
        (rows_of(0, 3), ["sampling.temperature=1"], r"unique ids in dataset\.key"),
        (rows_of(0, 3), ["sampling.temperature_column=id"], r"unique ids in dataset\.key"),
        (rows_of(0, 3), ["dataset.key=ids"], "is not a column. Did you mean 'id'"),
        (rows_of(0, 3, 4, "3"), ["dataset.key=id"], "'3' in both row 1 and row 3"),
        (rows_of(0, None), ["dataset.key=id"], "empty in row 1"),
        (rows_of([0], [1]), ["dataset.key=id"], "lists or objects"),
    ]:
        with pytest.raises(Refusal, match=message):
            update(rows, *overrides)
    assert snapshot(folder) == before

    result, job = ResultFolder(str(folder)), json.loads((folder / "job.json").read_text())
    with monkeypatch.context() as later:
        later.setattr(row_hashes, "VERSION", 99)
        row_hashes.write_hashes(result, RowHashes(np.zeros(3, np.uint64)), job["fingerprint"])
    with pytest.raises(Refusal, match="later Prefold"):
        update(rows_of(0, 3))


@pytest.mark.slow
def test_a_sampled_job_cannot_take_a_key_later(update, run, folder):
    run(rows_of(0, 1), *JOB, *SAMPLED[:2], f"output.path={folder}")
    with pytest.raises(Refusal, match=r"keeps the dataset\.key of its first run"):
        update(rows_of(0, 1, 2), *SAMPLED)
