"""The hardware groups: their defaults, what `auto` chooses, and what is refused."""

import ctypes
import platform
import signal
import subprocess
import sys
import time

import mlx.core as mx
import pytest
import torch

from pipeline.backends import hardware
from pipeline.backends.select import check_hardware
from pipeline.config.compose import load_options
from pipeline.errors import Refusal

ROWS = [{"text": "a"}]


def sizes(options):
    scheduler = options.scheduler
    return scheduler.max_running, scheduler.chunk_tokens, options.cache.page_size, options.hardware.memory_share


@pytest.fixture
def machine(monkeypatch):
    def pretend(system="linux", processor="arm64", driver=True, build="13.0", gpus=1, metal=True, mlx=True, **gpu):
        def load(name):
            if not driver:
                raise OSError(name)

        monkeypatch.setattr(hardware, "sys", type("System", (), {"platform": system}))
        monkeypatch.setattr(platform, "machine", lambda: processor)
        monkeypatch.setattr(ctypes, "CDLL", load)
        monkeypatch.setattr(torch.version, "cuda", build)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: gpu.get("targets", "sm_75 sm_86 sm_90").split())
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: gpu.get("capability", (8, 9)))
        monkeypatch.setattr(mx.metal, "is_available", lambda: metal)
        if not mlx:
            monkeypatch.setitem(sys.modules, "mlx.core", None)

    return pretend


def test_each_group_has_its_own_defaults():
    groups = {name: load_options([f"+hardware={name}"]) for name in ("cpu", "cuda", "metal", "mlx")}
    assert [options.hardware.backend for options in groups.values()] == list(groups)
    assert len({sizes(options) for options in groups.values()}) == 3
    assert sizes(groups["metal"]) == sizes(groups["mlx"])
    assert groups["metal"].hardware.dtype is None  # the chip and the model decide


@pytest.mark.parametrize(
    ("facts", "given", "name", "reason"),
    [
        ({}, [], "cuda", "its GPU is here"),
        ({}, ["hardware=auto", "hardware.device=cpu"], "cpu", "hardware.device is cpu"),
        ({"gpus": 2}, ["hardware.device=cuda:1"], "cuda", "hardware.device is cuda:1"),
        ({"driver": False}, [], "cpu", "no NVIDIA driver"),
        ({"build": None}, [], "cpu", "built without CUDA"),
        ({"capability": (7, 0)}, [], "cpu", "no kernels for this GPU of compute capability 7.0, only for 7.5, 8.6"),
        ({"capability": (8, 0)}, [], "cpu", "no kernels"),
        ({"capability": (12, 0)}, [], "cpu", "no kernels"),
        ({"capability": (12, 0), "targets": "sm_90 compute_90"}, [], "cuda", "its GPU is here"),
        ({"capability": (10, 3), "targets": "sm_100"}, [], "cuda", "its GPU is here"),
        ({"capability": (10, 3), "targets": "sm_100a compute_90a"}, [], "cpu", "no kernels"),
        ({"system": "darwin"}, ["+hardware=auto", "dataset=a.csv"], "metal", "its GPU is here"),
        ({"system": "darwin", "mlx": False}, [], "cpu", "MLX does not import"),
    ],
)
def test_auto_takes_the_group_of_the_best_hardware_and_knows_why(machine, facts, given, name, reason):
    machine(**facts)
    options = load_options(given)
    assert (options.hardware.backend, check_hardware(options)) == ("auto", name)
    assert sizes(options) == sizes(load_options([f"hardware={name}"]))
    assert reason in hardware.detect(options.hardware.device).reason


def test_what_the_user_sets_outranks_the_group_that_auto_takes(machine):
    machine()
    assert sizes(load_options(["scheduler.chunk_tokens=7", "+without=batching"])) == (1, 7, 16, 0.9)


@pytest.mark.parametrize(
    ("facts", "given", "message"),
    [
        ({"driver": False}, "+hardware=cuda", "no NVIDIA driver"),
        ({"build": None}, "+hardware=cuda", "Install a CUDA build of torch"),
        ({"gpus": 0}, "+hardware=cuda", "CUDA_VISIBLE_DEVICES"),
        ({"capability": (6, 1)}, "+hardware=cuda", "6.1.* Install a build of torch for an older CUDA than 13.0"),
        ({"capability": (12, 0)}, "hardware.device=cuda", "a newer CUDA than 13.0, or use hardware=cpu"),
        ({}, "hardware.device=cuda:1", "at most cuda:0"),
        ({}, "+hardware=metal", "only on a Mac. Use hardware=mlx"),
        ({"system": "darwin", "processor": "x86_64"}, "+hardware=metal", "arm64 Python"),
        ({"system": "darwin", "metal": False}, "+hardware=metal", "no Metal device"),
        ({"system": "darwin", "mlx": False}, "+hardware=metal", "pip install"),
        ({"mlx": False}, "+hardware=mlx", "pip install"),
        ({}, "hardware=cpu hardware.dtype=bfloat16", "choices are: float32. It works on cuda or metal or mlx"),
        ({}, "hardware=cpu cache.dtype=bfloat16", "float16, float32"),
        ({}, "hardware=cuda cache.dtype=k16v8", "bfloat16, float16, float32. It works on cpu"),
        ({}, "hardware=cpu hardware.device=cuda", "choices are: cpu"),
        ({}, "model.precision=int16", r"cuda \(chosen by hardware=auto\) does not take model.precision=int16"),
        ({}, "hardware=cuda hardware.threads=2", "Leave it out. It works on cpu"),
        ({}, "hardware=mlx model.precision=int16", "full, int8, int4"),
        ({}, "hardware=mlx hardware.attention=stock", "It works on cuda"),
        ({}, "hardware=cpu hardware.triton=false", "It works on cuda"),
        ({}, "hardware=mlx hardware.cuda_graphs=false", "cuda_graphs=false. Leave it out. It works on cuda"),
        ({}, "hardware=mlx +without=vector_kernels", "instruction_set=plain"),
        ({}, "hardware=cuda hardware.device=tpu", "should be cpu, gpu, cuda"),
    ],
)
def test_what_cannot_run_is_refused_with_the_mend(machine, facts, given, message):
    machine(**facts)
    with pytest.raises(Refusal, match=message):
        check_hardware(load_options(given.split()))


@pytest.mark.parametrize(
    ("given", "dtype"),
    [("hardware=mlx hardware.device=cpu", "float32"), ("hardware=cuda hardware.device=cpu", "bfloat16")],
)
def test_the_default_number_type(run, given, dtype):
    assert f" {dtype}" in run(ROWS, *given.split()).metrics["device"]


def test_auto_says_what_it_chose_and_the_cpu_needs_no_mlx(tiny, tmp_path, write_rows):
    program = "import sys, runpy; sys.modules['mlx'] = None; runpy.run_module('pipeline', run_name='__main__')"
    job = [f"dataset={write_rows(ROWS)}", f"model={tiny}", "sampling.max_tokens=1", f"output.path={tmp_path}/out"]
    done = subprocess.run([sys.executable, "-c", program, *job], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "hardware=auto chose " in done.stdout


def test_an_interrupted_mlx_job_exits_cleanly(tiny, tmp_path, write_rows):
    rows = write_rows([{"text": f"row {index}"} for index in range(5000)])
    job = [f"dataset={rows}", f"model={tiny}", "hardware=mlx", "hardware.device=cpu", f"output.path={tmp_path}/out"]
    with subprocess.Popen([sys.executable, "-m", "pipeline", *job], stderr=subprocess.PIPE, text=True) as process:
        while not (tmp_path / "out" / "job.json").exists():
            assert process.poll() is None
            time.sleep(0.05)
        time.sleep(0.5)  # into its steps
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()
