"""The first part: describes the machine, measures the device's peaks, and makes the plan."""

import platform
import shutil
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version

from benchmarks.gpu_check import sizing
from benchmarks.gpu_check.devices import REPEATS, Device, Work, open_device
from benchmarks.gpu_check.journal import Journal
from benchmarks.gpu_check.plan import HARDWARE, REHEARSALS, Plan
from pipeline.backends.hardware import detect, emulates_bfloat16
from pipeline.backends.select import open_backend
from pipeline.config.compose import load_options
from pipeline.core import machine

PACKAGES = ("prefold", "torch", "triton", "mlx", "transformers", "numpy", "vllm", "mlx-lm")
TRIES, ROUNDS = 5, 3  # of a peak, and of an engine's timings
MOST_TEST_PROCESSES, TEST_PROCESS_BYTES = 8, 3 * 2**30


def survey(journal: Journal) -> None:
    journal.add("machine", **_host_facts())
    if not (hardware := journal.last("request")["rehearsal"]):
        hardware, reason = detect(None)
        if hardware == "cpu":
            sys.exit(f"There is no GPU to check: {reason}. To rehearse on the CPU, add ARGS=--rehearse=torch.")
    journal.add("hardware", name=hardware, test_processes=1)  # the tests run even if what follows fails
    options = load_options(HARDWARE[hardware])
    dtype = "float16" if emulates_bfloat16(hardware, options.hardware.device) else open_backend(options, []).dtype
    device = open_device(hardware, dtype)
    journal.add("machine", **device.facts())
    memory, peaks = device.free_memory(), _peaks(device)
    journal.add("peaks", **peaks._asdict())

    if hardware in REHEARSALS:
        name, config, divisor, rounds = "a tiny Qwen3", sizing.TINY, sizing.LAST_DIVISORS[-1], 1
    else:
        name, divisor = sizing.choose(memory, shutil.disk_usage(journal.folder).free, peaks)
        config, rounds = sizing.MODELS[name], ROUNDS
        journal.add("hardware", name=hardware, test_processes=_test_processes(memory))
    batch_tokens = sizing.Model(config).batch_tokens(memory)
    journal.add("plan", **asdict(Plan(hardware, dtype, name, config, divisor, rounds, batch_tokens)))


def _host_facts() -> dict[str, str]:
    versions = [f"Python {platform.python_version()}"]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    free = machine.format_bytes(machine.free_memory())
    return {
        "Host": f"{platform.platform()}, {machine.usable_cores()} cores, {free} free",
        "Versions": ", ".join(versions),
    }


def _peaks(device: Device) -> sizing.Peaks:
    """Some devices read faster than they copy, and a decode step only reads. So the better of the two counts."""
    size, buffer = device.product_size, device.buffer_bytes
    copying = 2 * buffer / _seconds(device.copies())
    reading = buffer / _seconds(device.products(1, size, buffer // sizing.NUMBER_BYTES // size))
    return sizing.Peaks(max(copying, reading), 2 * size**3 / _seconds(device.products(size, size, size)))


def _seconds(work: Work) -> float:
    """The least that one operation took."""
    times = []
    for _ in range(TRIES):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times) / REPEATS


def _test_processes(device_memory: int) -> int:
    """The tests wait for the host, in transformers and in Triton's compiler, so several can share a GPU."""
    by_memory = min(device_memory, machine.free_memory()) // TEST_PROCESS_BYTES
    return max(min(by_memory, machine.usable_cores(), MOST_TEST_PROCESSES), 1)
