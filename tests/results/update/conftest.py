import pytest

from stages.model_stage import ModelStage
from tests.support.updates import JOB, UPDATE


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "kept"


@pytest.fixture
def asked(monkeypatch):
    """The input rows that have reached a model stage without an error."""
    rows, add = [], ModelStage._add_requests

    def adding(self, batch):
        rows.extend(batch["row"].filter(batch["error"].is_null()).to_pylist())
        return add(self, batch)

    monkeypatch.setattr(ModelStage, "_add_requests", adding)
    return rows


@pytest.fixture
def update(run, folder, asked):
    """Runs the job in `folder` with output.update=true. Afterwards `asked` has this run's rows."""

    def run_job(rows, *overrides, job=JOB):
        asked.clear()
        return run(rows, *job, f"output.path={folder}", UPDATE, *overrides)

    return run_job
