"""A result as a frame, and as it displays."""

import shutil
import sys

import numpy as np
import pandas as pd
import pytest

import pipeline
from pipeline.errors import BrokenRun, Refusal
from pipeline.results.folder import ResultFolder
from tests.support.jobs import break_after

TEXTS = ["one", "two", "three", "four"]


@pytest.mark.parametrize(
    "index",
    [
        pd.Index([7, 3, 7, 0]),
        pd.Index(["d", "c", "b", "a"], name="id"),
        pd.Index(TEXTS, name="text"),
        pd.date_range("2024-01-01", periods=4, tz="Europe/Paris"),
        pd.MultiIndex.from_product([["x", "y"], [1, 2]], names=["shop", None]),
    ],
    ids=["repeated", "named", "also a column", "dates", "two levels"],
)
def test_to_pandas_keeps_the_index(ask, index):
    frame = pd.DataFrame({"text": TEXTS}, index)
    options = {"sampling.n": 2, "output.prefix": "a_"}
    answers = ask(frame, options, template="{{ text }}", temperature=1, limit=3).to_pandas()
    pd.testing.assert_frame_equal(answers.loc[:, :"text"], frame.iloc[[0, 0, 1, 1, 2, 2]], check_freq=False)


def test_answers_align_with_the_frame_that_a_series_was_filtered_from(ask):
    frame = pd.DataFrame({"review": TEXTS}, pd.Index(list("dcba"), name="id"))
    answers = ask(frame["review"][frame["review"].str.startswith("t")]).to_pandas()
    assert frame.assign(seen=answers["review"])["seen"].fillna("").tolist() == ["", "two", "three", ""]


def test_columns_with_gaps_keep_their_kind(ask):
    rows = [{"text": "one", "id": 2**60 + 1, "gold": "a", "tags": {"n": [1]}}, {"text": "two", "tags": {"n": None}}]
    result = ask(rows, choices=["a", "b"], gold="gold")
    frame = result.to_pandas()
    assert (frame["id"].dtype, frame["id"][0], frame["correct"].dtype) == ("Int64", 2**60 + 1, "boolean")
    assert frame["tags"].tolist() == [{"n": [1]}, {"n": None}]
    assert isinstance(frame["choice_logprobs"][0], np.ndarray)
    assert result.to_polars().to_dicts() == result.table.to_pylist()


def test_categories_come_back_and_no_answer_is_taken_for_a_column_that_was_left_out(ask):
    sizes = pd.Categorical(["S", None, "L", "S"], ["S", "M", "L"], ordered=True)
    frame = pd.DataFrame({"text": TEXTS, "size": sizes, "choice": sizes}, pd.Index([4, 3, 2, 1], name="error"))
    frame["age"] = pd.cut([10, np.nan, 30, 70], [0, 18, 99])
    frame["month"] = pd.Categorical(pd.period_range("2024-01", periods=4, freq="M"))
    kept = ["size", "age", "month"]
    result = ask(frame, {"output.keep": kept}, template="{{ text }}", choices=["a", "b"], limit=3)
    assert result.table["age"].to_pylist() == ["(0, 18]", None, "(18, 99]"]
    answers = result.to_pandas()
    pd.testing.assert_frame_equal(answers[kept], frame[kept].iloc[:3])
    assert answers["choice"].isin(["a", "b"]).all() and answers["error"].isna().all()


def test_a_library_that_is_not_installed(ask, monkeypatch):
    result = ask(["one"])
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(Refusal, match="pip install polars"):
        result.to_polars()


def test_a_later_jobs_rows_are_not_taken_for_ours(ask, tmp_path):
    read, unread = (ask(pd.Series(TEXTS), output=tmp_path / "same") for _ in range(2))
    read.to_pandas()
    ask(pd.Series(TEXTS[::-1]), {"output.overwrite": True}, output=tmp_path / "same")
    assert read.to_pandas()["text"].tolist() == TEXTS
    assert "A later job has replaced" in repr(unread)
    of_the_folder = lambda: read.export(tmp_path / "answers.csv"), lambda: pipeline.compare(read)
    for use in (unread.to_pandas, unread.to_polars, *of_the_folder):
        with pytest.raises(Refusal, match="A later job has replaced"):
            use()


def test_the_display_is_short_and_text_stays_text(ask, monkeypatch):
    texts = ["<script>x</script>\x1b[31m", "long " * 30, None, "d", "e", "unseen"]
    frame = pd.DataFrame({"text": texts, "<b>": "a"}, [f"<i>{number}" for number in range(6)])
    result = ask(frame, choices=["a", "b"], gold="<b>")
    monkeypatch.delattr(ResultFolder, "read_part")  # which reads a part whole
    text, page = repr(result), result._repr_html_()
    assert "6 rows in" in text and f"of which 1 failed. Accuracy {result.metrics['accuracy']:.1%} (95%" in text
    assert text.splitlines()[2].split()[:2] == ["text", "<b>"] and "choice" in text and "_seconds" not in text
    assert text.splitlines()[3].startswith("<i>0  <script>x</script>\\x1b[31m")
    assert len(text.splitlines()) == 8 and "long long…" in text and "unseen" not in text + page
    assert "&lt;script&gt;" in page and not any(raw in page for raw in ("<script", "<b>", "<i>", "\x1b"))

    shutil.rmtree(result.path)
    assert "is not a result folder" in repr(result)


def test_the_display_of_a_stopped_job_and_a_dry_run(ask, monkeypatch, tmp_path):
    break_after(monkeypatch, 1)
    with pytest.raises(BrokenRun):
        ask(TEXTS, {"scheduler.max_running": 1}, output=tmp_path / "stopped")
    stopped = pipeline.read(tmp_path / "stopped")
    assert "of 4 rows so far" in repr(stopped)
    assert stopped.to_pandas()["text"][0] in repr(stopped).splitlines()[3]
    assert repr(ask(TEXTS, {"dry_run": True})) == "A dry run. Nothing was written."


def test_an_estimate_displays_itself(ask):
    ask(TEXTS)
    assert repr(ask(TEXTS * 10, {"estimate": True})).startswith("Estimate for 40 rows")


def test_a_single_row_is_counted_in_the_singular(tiny, tmp_path, capsys):
    result = pipeline.run(["Hello"], model=tiny, max_tokens=1, output=tmp_path / "result")
    pipeline.unload_model()
    assert "1 row of table" in capsys.readouterr().err and repr(result).startswith("1 row in")
