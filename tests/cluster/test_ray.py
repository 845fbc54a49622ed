"""A real Ray, in a network namespace that has nothing but loopback."""

import json
import os
import re
import secrets
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from pipeline.cluster.connection import OFFLINE
from tests.support.jobs import steady
from tests.support.tools import require, tool

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
ROWS = [{"text": f"Document {at % 30} has these words. " * 8 + f"Question {at}?"} for at in range(150)]
OPTIONS = "sampling.max_tokens=4", "sampling.logprobs=0", "sampling.temperature=1"
HEAD = "127.0.0.1:6399"
# Between two model steps, so it runs on the workers. It holds them up while a file is there.
GATE = """
import os, pathlib, time

def gate(text, folder) -> str:
    place = pathlib.Path(folder)
    while (place / "closed").exists() and text.endswith(tuple((place / "closed").read_text().split(","))):
        (place / f"held-{os.getpid()}").touch()
        time.sleep(0.05)
    return "through"
"""
TWO_NODES = """
import time
from ray.cluster_utils import Cluster

cluster, node = Cluster(), {"num_cpus": 1, "resources": {"TPU": 0}, "include_dashboard": False}
noticing = {"health_check_period_ms": 1000, "health_check_initial_delay_ms": 0}
cluster.add_node(gcs_server_port=6399, _system_config=noticing, **node)
cluster.add_node(**node)
print("ready", flush=True)
time.sleep(900)
"""


@contextmanager
def loopback_only(home, **settings):
    """Gives a function that starts a command in the namespace. Whatever it starts dies with the namespace."""
    require(sys.platform == "linux", "a network namespace")
    script = f"{tool('ip')} link set lo up && echo up && exec sleep 900"
    holder = subprocess.Popen([tool("unshare"), "-rn", "sh", "-c", script], stdout=subprocess.PIPE)
    require(holder.stdout.readline() == b"up\n", "the right to make a network namespace")
    namespace = Path(f"/proc/{holder.pid}/ns/net").readlink()
    assert namespace != Path("/proc/self/ns/net").readlink()  # all that is in it gets killed
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    environment = os.environ | settings | {"HOME": str(home), "HF_HUB_OFFLINE": "1", "PYTHONPATH": str(ROOT)}
    environment["RAY_AUTH_TOKEN"] = secrets.token_hex(32)

    def start(*command):
        enter = [tool("nsenter"), "-t", str(holder.pid), "-U", "-n", "--preserve-credentials"]
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        return subprocess.Popen([*enter, *map(str, command)], cwd=ROOT, env=environment, **output)

    def members():
        for process in psutil.process_iter():
            with suppress(OSError):
                if Path(f"/proc/{process.pid}/ns/net").readlink() == namespace and process.pid != holder.pid:
                    yield process

    start.members = members
    try:
        yield start
    finally:
        for process in members():
            with suppress(psutil.Error):
                process.kill()
        holder.kill()
        holder.communicate()


def ended(process):
    output = process.communicate(timeout=200)[0]
    assert process.returncode == 0, output
    return output


def wait_until(condition, process=None):
    deadline = time.monotonic() + 100
    while not (found := condition()):
        assert not process or process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return found


def test_a_ray_of_its_own_gives_the_local_bits_and_leaves_nothing_running(run, tiny, write_rows, tmp_path):
    local, folder = run(ROWS, *OPTIONS), tmp_path / "job"
    job = [f"dataset={write_rows(ROWS)}", f"model={tiny}", "hardware=cpu", f"output.path={folder}", *OPTIONS]
    with loopback_only(tmp_path, RAY_PROMETHEUS_HOST="http://127.0.0.1:6398") as start:
        prometheus = start(sys.executable, "-um", "http.server", "-b", "127.0.0.1", "-d", tmp_path, 6398)
        assert prometheus.stdout.readline().startswith("Serving")
        output = ended(start(sys.executable, "-m", "pipeline", *job, "executor=ray", "executor.workers=2"))
        prometheus.kill()
        assert not prometheus.communicate()[0]  # Ray Data asks it for figures when it collects its usage
        wait_until(lambda: not any(start.members()))
    assert not re.search("Traceback|Warning| E ", output), output
    assert steady(pq.read_table(folder / "data.parquet")) == steady(local.table)
    metrics = json.loads((folder / "metrics.json").read_text())
    assert local.metrics["prefill_tokens"] <= metrics["prefill_tokens"] <= 1.1 * local.metrics["prefill_tokens"]
    assert (metrics["generated_tokens"], metrics["workers"]) == (local.metrics["generated_tokens"], 2)


def test_on_two_nodes_a_worker_a_node_and_then_the_driver_die(run_graph, tiny, tmp_path):
    (tmp_path / "gated.py").write_text(GATE)
    step = {"_target_": "stages.decode.Decode", "prompt": {"template": "{{ text }}"}, "sampling": {"max_tokens": 3}}
    nodes = {
        "first": step | {"inputs": ["load"]},
        "gate": {"_target_": "gated.gate", "inputs": ["first"], "folder": str(tmp_path)},
        "second": step | {"inputs": ["gate"], "follows": "first"},
    }
    unbroken, folder = run_graph(ROWS, nodes), tmp_path / "job"
    job = [f"dataset={tmp_path}/rows.jsonl", f"model={tiny}", "hardware=cpu", f"output.path={folder}", "dag=mine"]
    job += ["--config-dir", tmp_path, "scheduler.max_running=2", "executor=ray", f"executor.address={HEAD}"]

    def held():
        return {int(file.name.removeprefix("held-")) for file in tmp_path.glob("held-*")}

    def rows_done():
        return (folder / "job.json").exists() and json.loads((folder / "job.json").read_text())["rows_done"]

    # Sorted as text, these lie in the middle of the two shards, and the last at the end of the second.
    (tmp_path / "closed").write_text(" 15?, 28?, 9?")
    with loopback_only(tmp_path, **OFFLINE) as start:
        nodes_process = start(sys.executable, "-c", TWO_NODES)
        assert any(line == "ready\n" for line in nodes_process.stdout)
        driver = start(sys.executable, "-m", "pipeline", *job, "executor.parcel_rows=75")
        workers = wait_until(lambda: len(held()) == 2 and rows_done() and held(), driver)
        assert len({psutil.Process(pid).ppid() for pid in workers}) == 2  # a raylet each
        os.kill(min(workers), signal.SIGKILL)
        wait_until(lambda: len(held()) == 3, driver)  # Ray has started it again, and it is back at the same row
        raylets = [each for each in start.members() if each.name() == "raylet"]
        _, second_node = sorted(raylets, key=psutil.Process.create_time)
        for process in (*second_node.children(recursive=True), second_node):
            with suppress(psutil.Error):
                process.kill()
        (tmp_path / "closed").write_text(" 9?")
        wait_until(lambda: rows_done() >= 125, driver)
        driver.kill()
        driver.communicate()
    (tmp_path / "closed").unlink()
    result = run_graph(ROWS, nodes, f"output.path={folder}")
    assert 125 <= result.metrics["rows_resumed"] < len(ROWS)
    assert steady(result.table) == steady(unbroken.table)
