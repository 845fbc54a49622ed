import os
import time
from types import SimpleNamespace

import psutil
import pytest

from pipeline.core import machine

MIB = 2**20
LAYOUTS = {
    "0::/outer/inner\n": {
        "outer/inner/memory.max": "max",
        "outer/inner/memory.current": MIB,
        "outer/memory.max": 100 * MIB,
        "outer/memory.current": 70 * MIB,
        "outer/memory.stat": f"anon 5\ninactive_file {10 * MIB}\n",
        "outer/cpu.max": "50000 100000",
    },
    "4:memory:/hidden\n3:cpu,cpuacct:/\n": {
        "memory/memory.limit_in_bytes": 100 * MIB,
        "memory/memory.usage_in_bytes": 70 * MIB,
        "memory/memory.stat": f"inactive_file 1\ntotal_inactive_file {10 * MIB}\n",
        "cpu,cpuacct/cpu.cfs_quota_us": 100000,
        "cpu,cpuacct/cpu.cfs_period_us": 100000,
    },
}


@pytest.mark.parametrize("membership", LAYOUTS, ids=["version 2", "version 1"])
def test_container_limits(membership, tmp_path, monkeypatch):
    for name, content in (LAYOUTS[membership] | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(content))
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    assert (machine.free_memory(), machine.usable_cores()) == (40 * MIB, 1)


def test_a_mac_is_kept_awake_for_as_long_as_the_block(tmp_path, monkeypatch):
    script = tmp_path / "caffeinate"
    script.write_text(
        f'#!/bin/sh\necho "$$ $*" > {tmp_path}/draft; mv {tmp_path}/draft {tmp_path}/called; exec sleep 60\n'
    )
    script.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(machine, "sys", SimpleNamespace(platform="darwin"))
    with machine.kept_awake():
        while not (tmp_path / "called").exists():
            time.sleep(0.01)
        process, *arguments = (tmp_path / "called").read_text().split()
        assert (psutil.pid_exists(int(process)), arguments) == (True, ["-i", "-w", str(os.getpid())])
    assert not psutil.pid_exists(int(process))
