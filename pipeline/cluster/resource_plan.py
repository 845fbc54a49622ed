"""How many workers to start on a cluster, and the cores, GPUs and memory of each."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.backends.select import check_hardware
from pipeline.core.options import Options
from pipeline.errors import Refusal

Nodes = Sequence[Mapping[str, float]]  # Ray's resources of each machine
BUSY_SHARE = 0.9  # the share of the cores that workers of the default size must keep busy


class ResourcePlan(NamedTuple):
    workers: int  # besides those that only prefill
    cores: int  # of each worker
    gpus: int
    options: Options  # the job's, with a worker's threads and share of memory


def plan_resources(options: Options, nodes: Nodes) -> ResourcePlan:
    """By default there is a worker for each GPU; or the fewest of one size that keep nearly every core busy."""
    hardware, executor, name = options.hardware, options.executor, check_hardware(options)
    gpus = hardware.ranks if name == "cuda" and hardware.device != "cpu" else 0
    sizes = range(max(int(node.get("CPU", 0)) for node in nodes), 0, -1)
    fewest = (executor.workers or 1) + executor.prefill_workers

    def suits(cores: int) -> bool:
        room = workers_that_fit(nodes, cores)
        return room >= fewest and bool(executor.workers or room * cores >= BUSY_SHARE * workers_that_fit(nodes, 1))

    cores = 1 if gpus else hardware.threads or next(filter(suits, sizes), 1)
    if (room := workers_that_fit(nodes, cores, gpus)) < fewest:
        size = f"{gpus or cores} {'GPU' if gpus else 'core'}{'s' if (gpus or cores) > 1 else ''}"
        raise Refusal(
            f"The job needs {fewest} workers of {size} each, and the cluster has room for {room}. "
            "Add machines, or lower executor.workers."
        )
    workers = executor.workers or room - executor.prefill_workers
    if not gpus:
        neighbours = min(workers + executor.prefill_workers, sizes[0] // cores)
        threads = cores if name in ("cpu", "cuda") else None
        hardware = replace(hardware, threads=threads, memory_share=hardware.memory_share / neighbours)
    return ResourcePlan(workers, cores, gpus, replace(options, hardware=hardware))


def workers_that_fit(nodes: Nodes, cores: int, gpus: int = 0) -> int:
    needs = {"CPU": cores} | ({"GPU": gpus} if gpus else {})
    return sum(min(int(node.get(name, 0)) // count for name, count in needs.items()) for node in nodes)
