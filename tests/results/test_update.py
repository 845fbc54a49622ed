"""`output.update=true`: the table is a fresh run's, and only the rows without an answer reach the model."""

import pytest

from stages.model_stage import ModelStage
from tests.support.jobs import steady

UPDATE = "output.update=true"
JOB = ("prompt.template=Label: {{ text }}", "sampling.max_tokens=3", "prefix_match.window_size=2KiB")
SAMPLED = ("sampling.temperature=1.5", "sampling.n=2", "dataset.key=id")


def rows_of(*numbers):
    return [{"id": number, "text": f"row {number}", "note": "a"} for number in numbers]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept"


@pytest.fixture
def asked(monkeypatch):
    """The input rows that reach a model stage without an error."""
    rows, add = [], ModelStage._add_requests

    def adding(self, batch):
        rows.extend(batch["row"].filter(batch["error"].is_null()).to_pylist())
        return add(self, batch)

    monkeypatch.setattr(ModelStage, "_add_requests", adding)
    return rows


@pytest.fixture
def again(run, folder, asked):
    def run_job(rows, *overrides):
        asked.clear()
        return run(rows, *JOB, f"output.path={folder}", *overrides)

    return run_job


def test_a_second_day(again, run, asked):
    assert again(rows_of(*range(10)), UPDATE, "evaluate.gold=note").metrics["rows_reused"] == 0
    rows = rows_of(9, 0, 1, 2, 20, 4, 5, 6, 21)
    rows[2]["text"] = "edited"
    result = again(rows, UPDATE, "evaluate.gold=note")
    assert sorted(row["id"] for row in asked) == [1, 20, 21]
    assert (result.metrics["rows"], result.metrics["rows_reused"]) == (9, 6)
    assert steady(result.table) == steady(run(rows, *JOB, "evaluate.gold=note").table)


def test_sampled(again, run, asked):
    again(rows_of(*range(10)), *SAMPLED)
    rows = rows_of(9, 0, 1, 2, 20, 4, 5, 6, 21)
    result = again(rows, UPDATE, *SAMPLED)
    assert sorted(row["id"] for row in asked) == [20, 21]
    assert steady(result.table) == steady(run(rows, *JOB, *SAMPLED).table)
