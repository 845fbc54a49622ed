"""Where the kernels' threads run and their memory lies, on a Linux machine whose processors are not all alike.

A thread is given a share of the processors, and the system picks among those. So threads keep out of each other's way,
and several jobs fill a machine evenly without knowing of each other, as those in separate containers cannot.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import NamedTuple

from pipeline.core.machine import read_words

DEVICES = Path("/sys/devices")


class Core(NamedTuple):
    processors: tuple[int, ...]  # those of its SMT siblings that this process may use
    speed: tuple[int, ...]  # only for comparing
    node: int


class Placement(NamedTuple):
    """An empty field leaves the choice to the system."""

    processors: Sequence[Sequence[int]] = ()  # those that each thread may run on
    nodes: Sequence[int] = ()  # the NUMA nodes to interleave weights and KV over


def placement_for(threads: int) -> Placement:
    return place(threads, read_cores(DEVICES, os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else ()))


def read_cores(devices: Path, allowed: Iterable[int]) -> list[Core]:
    """The cores of these processors, fastest first. What a machine does not tell is taken to be the same for all."""
    efficient, siblings = _listed(devices / "cpu_atom/cpus"), dict[int, list[int]]()
    for processor in sorted(allowed):
        listed = _listed(devices / f"system/cpu/cpu{processor}/topology/thread_siblings_list")
        siblings.setdefault(min(listed, default=processor), []).append(processor)
    cores = []
    for processors in siblings.values():
        folder = devices / f"system/cpu/cpu{processors[0]}"
        ratings = (max(_listed(folder / name), default=0) for name in ("cpu_capacity", "cpufreq/cpuinfo_max_freq"))
        node = min((int(link.name.removeprefix("node")) for link in folder.glob("node[0-9]*")), default=0)
        cores.append(Core(tuple(processors), (processors[0] not in efficient, *ratings), node))
    return sorted(cores, key=lambda core: (core.speed, -core.node), reverse=True)


def place(threads: int, cores: Sequence[Core]) -> Placement:
    """Assign the cores to the threads round-robin, or the SMT siblings if there are more threads than cores.

    Any that are left over are shared by all the threads.
    """
    nodes = sorted({core.node for core in cores})
    nodes = nodes if len(nodes) > 1 and threads > 1 else []
    ranks = zip_longest(*(core.processors for core in cores))  # each core's first processor, and then its second
    singles = [(processor,) for processor in chain(*ranks) if processor is not None]
    are_alike = len(singles) == len(cores) and len({(core.speed, core.node) for core in cores}) == 1
    if are_alike or not 1 < threads <= len(singles):
        return Placement((), nodes)
    units = [core.processors for core in cores] if threads <= len(cores) else singles
    dealt = len(units) - len(units) % threads
    return Placement([sorted(chain(*units[own:dealt:threads], *units[dealt:])) for own in range(threads)], nodes)


def _listed(path: Path) -> set[int]:
    """The numbers in a file that reads like 0-3,8."""
    spans = (span.split("-") for word in read_words(path) for span in word.split(","))
    return {n for span in spans if all(map(str.isdigit, span)) for n in range(int(span[0]), int(span[-1]) + 1)}
