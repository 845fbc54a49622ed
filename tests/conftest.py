import json
from itertools import count

import pytest
from hypothesis import settings

import pipeline
from tests.support.checkpoints import save_tiny

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture
def write_rows(tmp_path):
    def write(rows, name="rows.jsonl"):
        path = tmp_path / name
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return path

    return write


@pytest.fixture
def run(tiny, tmp_path, write_rows):
    """Runs a short job on the tiny model. The dataset is a path or a list of rows."""
    numbers = count()

    def run_job(dataset, *overrides):
        path = write_rows(dataset) if isinstance(dataset, list) else dataset
        output = tmp_path / f"result-{next(numbers)}"
        return pipeline.run(path, [f"model={tiny}", f"output.path={output}", "sampling.max_tokens=4", *overrides])

    return run_job
