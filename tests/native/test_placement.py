"""A device's threads and memory go where it is told to put them, and its results stay the same."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import prefold_native as native
import psutil
import pytest

WEIGHTS = np.random.default_rng(0).standard_normal((200, 96), np.float32)


def product(device):
    return device.linear(WEIGHTS, device.pack([WEIGHTS], "float32", "int8")).tobytes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_the_workers_are_pinned_and_the_caller_is_not():
    allowed, before = os.sched_getaffinity(0), {thread.id for thread in psutil.Process().threads()}
    device = native.Device(3, None, [[min(allowed)], [max(allowed)], [min(allowed)]])
    workers = {thread.id for thread in psutil.Process().threads()} - before
    while any(psutil.Process(worker).status() != psutil.STATUS_SLEEPING for worker in workers):
        time.sleep(0.01)  # each pins itself as it starts
    assert sorted(map(sorted, map(os.sched_getaffinity, workers))) == [[min(allowed)], [max(allowed)]]
    assert os.sched_getaffinity(0) == allowed
    assert product(device) == product(native.Device(1))


def test_weights_and_caches_are_interleaved():
    maps, device = Path("/proc/self/numa_maps"), native.Device(1, None, nodes=[0])
    if not maps.exists() or "Seccomp:\t0" not in Path("/proc/self/status").read_text():
        pytest.skip("this system has no NUMA policies, or may forbid them")
    assert "interleave:0" not in maps.read_text()
    matrix = device.pack([WEIGHTS], "float32", "int8")
    assert "interleave:0" in maps.read_text()
    del matrix, device
    device, cache = native.Device(1, None, nodes=[0]), native.LayerCache(64, 2, 16, "float16")
    assert "interleave:0" not in maps.read_text()
    device.interleave(cache)
    assert "interleave:0" in maps.read_text()


def test_places_that_the_machine_lacks_change_nothing():
    assert product(native.Device(2, None, [[60_000], [60_000]], [900, 901])) == product(native.Device(1))


@pytest.mark.parametrize(("processors", "nodes"), [([[0]], []), ([[0], [-1]], []), ([], [-1])])
def test_a_malformed_placement_is_refused(processors, nodes):
    with pytest.raises((ValueError, IndexError), match=r"processors|nodes"):
        native.Device(2, None, processors, nodes)


def test_only_work_in_several_pieces_counts_as_threaded():
    device = native.Device(2)
    device.gelu(WEIGHTS[:1].copy())
    assert device.threaded_seconds() == 0 < device.seconds()["gelu"]
    device.gelu(WEIGHTS.copy())
    assert 0 < device.threaded_seconds() < device.seconds()["gelu"]
