import gc
import json
import os
from contextlib import suppress
from functools import cache
from itertools import count

import pytest
import torch

import pipeline
from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint
from tests.support import absent, gpu_files
from tests.support.checkpoints import save_tiny
from tests.support.hardware import EVERYWHERE, using
from tests.support.templates import save_with_template

with suppress(ModuleNotFoundError):  # a GPU's tests run without the dev extras
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_addoption(pluginmanager):
    pluginmanager.register(absent)
    pluginmanager.register(gpu_files)


def pytest_configure():
    """Each worker keeps to its own cores. Their threads would otherwise spin against each other's."""
    if (worker := os.environ.get("PYTEST_XDIST_WORKER")) and hasattr(os, "sched_setaffinity"):
        cores, workers = sorted(os.sched_getaffinity(0)), int(os.environ["PYTEST_XDIST_WORKER_COUNT"])
        mine = cores[int(worker.removeprefix("gw")) % workers :: workers] or cores
        os.sched_setaffinity(0, mine)
        torch.set_num_threads(len(mine))


def pytest_collection_finish():
    """The imports have made millions of objects that live for ever. Searching them for cycles is slow."""
    gc.freeze()
    gc.set_threshold(10_000)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def multimodal(tmp_path_factory):
    """The tiny checkpoint of a family that takes media, by its model type."""
    from tests.support.multimodal import save_multimodal  # its imports take a second

    return cache(lambda model_type: save_multimodal(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.fixture(params=EVERYWHERE)
def hardware(request):
    """Runs a test on every backend. Narrow it with `tests.support.hardware.only`."""
    with using(request.param) as chosen:
        yield chosen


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
        path = dataset
        with suppress(TypeError):  # rows with bytes or PIL images stay in memory
            path = write_rows(dataset) if isinstance(dataset, list) else dataset
        output = tmp_path / f"result-{next(numbers)}"
        defaults = [f"model={tiny}", "hardware=cpu", f"output.path={output}"]
        writes_nothing = {"dag=classify", "dag=score", "dag=embed", "dag=embed_chunks", "dag=rerank"}
        defaults += ["sampling.max_tokens=4"] * writes_nothing.isdisjoint(overrides)
        return pipeline.run(path, [*defaults, *overrides])

    return run_job


@pytest.fixture
def run_graph(tiny, tmp_path, write_rows):
    """Runs a DAG of these nodes, between `load` and a `write` that reads the last, with no other option set."""
    numbers = count()

    def run_job(rows, nodes, *overrides):
        nodes = {"load": {"_target_": "stages.load.Load"}, **nodes}
        nodes["write"] = {"_target_": "stages.write.Write", "inputs": [list(nodes)[-1]]}
        (tmp_path / "dag").mkdir(exist_ok=True)
        (tmp_path / "dag" / "mine.yaml").write_text(json.dumps(nodes))
        defaults = [f"model={tiny}", "hardware=cpu", f"output.path={tmp_path}/result-of-{next(numbers)}", "dag=mine"]
        return pipeline.run(write_rows(rows), [*defaults, *overrides], config_dir=tmp_path)

    return run_job


@pytest.fixture(scope="session")
def templated(tmp_path_factory):
    """A tiny checkpoint with a real chat template, by its name in the trl package."""
    return cache(lambda name: Checkpoint(ModelOptions(str(save_with_template(tmp_path_factory.mktemp(name), name)))))
