from itertools import count

import pytest

import pipeline


@pytest.fixture
def ask(tiny, tmp_path):
    """Runs a short job on the tiny model, by the keyword form of `pipeline.run`."""
    numbers = count()

    def run_job(dataset, options=None, **keywords):
        defaults = {"model": tiny, "output": tmp_path / f"asked-{next(numbers)}", "progress": False}
        defaults |= {} if "choices" in keywords else {"max_tokens": 3}
        return pipeline.run(dataset, options={"hardware": "cpu"} | (options or {}), **defaults | keywords)

    yield run_job
    pipeline.unload_model()
