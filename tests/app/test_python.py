"""`pipeline.run` as a guest in other programs."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import pipeline
from pipeline.errors import Refusal
from tests.support.media import picture

ROOT = Path(__file__).parents[2]
ROWS = [{"text": "a"}, {"text": None}, {"text": "c"}]


@pytest.mark.parametrize("overrides", ["dataset.limit=1", {"dataset.limit": 1}, [{"dataset.limit": 1}], None])
def test_overrides_are_a_list_of_strings(overrides):
    with pytest.raises(Refusal, match=r"as in overrides=\['"):
        pipeline.run(ROWS, overrides)


def test_two_datasets_are_refused():
    with pytest.raises(Refusal, match="Give one"):
        pipeline.run(ROWS, ["dataset=rows.csv"])


def test_from_threads(run, write_rows):
    path = write_rows(ROWS)
    with ThreadPoolExecutor(2) as threads:
        first, second = (each.table["generated_text"] for each in threads.map(run, [path, path]))
    assert first == second == run(path).table["generated_text"]


def test_the_result_outlives_a_change_of_directory(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run(ROWS, "output.path=here")
    monkeypatch.chdir(ROOT)
    assert len(result.table) == 3


def test_a_result_is_the_next_dataset(run):
    first = run(ROWS, "output.prefix=draft_")
    second = run(first.path, "prompt.template=Judge {{ draft_generated_text }}").table
    errors = second["step2_error"].to_pylist()
    assert (errors[0], errors[2]) == (None, None)
    assert first.table["draft_error"][1].as_py() in errors[1]


def test_a_hugging_face_dataset_with_pictures(run, multimodal):
    import datasets

    data = datasets.Dataset.from_dict({"photo": [picture(0), picture(1)], "text": ["a", "b"]}).select([1])
    result = run(data, f"model={multimodal('janus')}")
    assert (result.table["text"].to_pylist(), result.metrics["media_items"]) == (["b"], 1)


def test_config_dir_has_groups_and_stages(tiny, tmp_path):
    (tmp_path / "mine" / "dag").mkdir(parents=True)
    (tmp_path / "mine" / "python_guest.py").write_text("from stages.write import Write\nclass Keep(Write): ...\n")
    dag = "defaults: [generate, _self_]\nwrite: {_target_: python_guest.Keep}\n"
    (tmp_path / "mine" / "dag" / "own.yaml").write_text(dag)
    before, job = list(sys.path), [f"model={tiny}", "dag=own", f"output.path={tmp_path}/out", "sampling.max_tokens=1"]
    assert len(pipeline.run(ROWS, job, config_dir=tmp_path / "mine").table) == 3
    assert "python_guest" in sys.modules
    with pytest.raises(Refusal, match="not a folder"):
        pipeline.run(ROWS, job, config_dir=tmp_path / "absent")
    assert sys.path == before


HYDRA_APP = """
import logging, os, signal, sys
import hydra, pipeline
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

OmegaConf.register_new_resolver("twice", lambda number: 2 * number)
store = ConfigStore.instance()
overrides = ["sampling.max_tokens=${twice:${tokens}}", "sampling.ignore_eos=true"]
store.store("CONFIG", {"tokens": 1, "overrides": overrides})
for group in ("model", "hardware", "dataset", "sampling"):
    store.store("CHOICE", {"theirs": 1}, group=group)

def state():
    return (os.getcwd(), HydraConfig.get().job.name, list(logging.root.handlers), logging.root.level, list(sys.path),
            signal.getsignal(signal.SIGINT), hydra.compose("CONFIG", ["tokens=5"]).overrides[0])

@hydra.main(config_path=None, config_name="CONFIG", version_base=VERSION)
def main(config):
    before = state()
    config.overrides.extend([f"model={os.environ['MODEL']}", "hardware=cpu"])
    result = pipeline.run([{"text": "a"}], config.overrides)
    assert result.path.startswith(HydraConfig.get().runtime.output_dir)
    assert pipeline.run(None, [*config.overrides, "dataset.limit=1"]).metrics["rows"] == 1
    assert state() == before
    print("tokens", result.metrics["generated_tokens"])

main()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("version", "config", "choice"),
    [("None", "app", "big"), ("'1.1'", "config", "cpu")],
    ids=["its own names", "the same names as ours"],
)
def test_inside_another_hydra_app(tiny, tmp_path, version, config, choice):
    app = HYDRA_APP.replace("VERSION", version).replace("CONFIG", config).replace("CHOICE", choice)
    (tmp_path / "app.py").write_text(app)
    command = [sys.executable, "app.py", "-m", "tokens=1,2", "hydra.job.chdir=true"]
    environment = os.environ | {"MODEL": str(tiny), "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert [line for line in done.stdout.splitlines() if "[HYDRA]" not in line] == ["tokens 2", "tokens 4"]


@pytest.mark.slow
def test_in_a_notebook(kernel, tiny, tmp_path):
    manager, client = kernel

    def outcome():
        reply = client.get_shell_msg(timeout=300)["content"]
        return reply.get("ename", "ok"), reply.get("evalue", "")

    def cell(code):
        client.execute(code, stop_on_error=False)
        return outcome()

    start = f"""
import asyncio, threading, pipeline
asyncio.get_running_loop()
rows = [{{"text": str(at)}} for at in range(5000)]
job = ["model={tiny}", "hardware=cpu", "output.path=out", "sampling.max_tokens=20"]
pipeline.run(rows[:1], [*job, "output.path=first"])
threads = set(threading.enumerate())
"""
    assert cell(start) == ("ok", "")
    assert cell("pipeline.run(rows, ['samplng.n=2'])")[0] == "Refusal"

    client.execute("pipeline.run(rows, [*job, 'scheduler.max_running=1'])", stop_on_error=False)
    deadline = time.monotonic() + 120
    while not list(tmp_path.glob("out/journal/*")):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    manager.interrupt_kernel()
    assert outcome()[0] == "KeyboardInterrupt"
    assert cell("assert not (left := set(threading.enumerate()) - threads), left") == ("ok", "")

    assert cell("assert len(pipeline.run(rows, job).table) == 5000") == ("ok", "")
    assert 0 < json.loads((tmp_path / "out" / "metrics.json").read_text())["rows_resumed"] < 5000
