import os
from itertools import count
from pathlib import Path

import pytest

import pipeline

ROOT = Path(__file__).parents[2]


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


@pytest.fixture
def kernel(tmp_path, monkeypatch):
    from jupyter_client import KernelManager

    for name in ("JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"):
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    manager = KernelManager(ip="127.0.0.1")
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.client()
    try:
        client.start_channels()
        client.wait_for_ready(120)
        yield manager, client
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
