"""The memory and cores that this process may use, within container limits, and measurements of the process."""

import math
import os
import resource
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS = Path("/sys/fs/cgroup")
MEMBERSHIP = Path("/proc/self/cgroup")
# For `sys.setswitchinterval`. The engine takes the GIL back after every kernel, and must not wait 5 ms for it.
SWITCH_SECONDS = 2e-4


def read_words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and their ancestors, for cgroup versions 1 and 2."""
    for line in read_words(MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if not controllers or controller in controllers.split(","):
            inner = Path(group.lstrip("/"))
            yield from (CGROUPS / controllers / folder for folder in (inner, *inner.parents))


class Headroom(NamedTuple):
    """The bytes that one limit leaves to this process."""

    size: int
    limit: str

    def __str__(self) -> str:
        return f"{self.limit} leaves {format_bytes(max(self.size, 0))}"


def format_bytes(size: int) -> str:
    return f"{size / 2**30:,.2f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"


def free_memory() -> int:
    """The bytes that can be allocated without making anything swap."""
    available: int = psutil.virtual_memory().available
    return max(min([available, *(room.size for room in _limits())]), 0)


def headroom() -> Headroom:
    """The most that can be allocated, if other programs are swapped out. macOS adds swap as it needs it."""
    memory = psutil.virtual_memory()
    most = memory.total if sys.platform == "darwin" else memory.available + psutil.swap_memory().free
    return min([Headroom(most, "this machine's memory"), *_limits()])


def _limits() -> Iterator[Headroom]:
    for group in _control_groups("memory"):
        limit = read_words(group / "memory.max") or read_words(group / "memory.limit_in_bytes")
        used = read_words(group / "memory.current") or read_words(group / "memory.usage_in_bytes")
        if limit and used and limit[0].isdigit():
            words = read_words(group / "memory.stat")
            stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # The page cache counts as used, but the kernel frees it on demand.
            files = sum(stat.get(f"total_{name}", stat.get(name, 0)) for name in ("active_file", "inactive_file"))
            size = int(limit[0])
            yield Headroom(size - int(used[0]) + files, f"the container's limit of {format_bytes(size)}")
    status = read_words(Path("/proc/self/status"))
    for flag, kind, counter in (("-v", resource.RLIMIT_AS, "VmSize:"), ("-d", resource.RLIMIT_DATA, "VmData:")):
        size = resource.getrlimit(kind)[0]
        if size != resource.RLIM_INFINITY and counter in status:
            taken = int(status[status.index(counter) + 1]) * 1024
            yield Headroom(size - taken, f"the limit of {format_bytes(size)} from ulimit {flag}")


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for group in _control_groups("cpu"):
        version_1 = read_words(group / "cpu.cfs_quota_us") + read_words(group / "cpu.cfs_period_us")
        quota = read_words(group / "cpu.max") or version_1
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def peak_memory() -> int:
    # On Linux getrusage would also count what the parent held before exec.
    status = read_words(Path("/proc/self/status"))
    if "VmHWM:" in status:
        return int(status[status.index("VmHWM:") + 1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def process_age() -> float:
    """Seconds since this process started."""
    if sys.platform == "linux":  # psutil's wall-clock start time is off by up to a second here
        ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
        return time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return time.time() - psutil.Process().create_time()


@contextmanager
def kept_awake() -> Iterator[None]:
    """Keep a Mac from sleeping during the block. `caffeinate` also ends if this process is killed."""
    with ExitStack() as stack:
        if sys.platform == "darwin" and shutil.which("caffeinate"):
            caffeinate = stack.enter_context(subprocess.Popen(["caffeinate", "-i", "-w", str(os.getpid())]))
            stack.callback(caffeinate.terminate)
        yield
