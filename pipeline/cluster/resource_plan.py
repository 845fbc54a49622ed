"""How many workers a cluster takes, and what each gets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.backends.select import check_hardware
from pipeline.core.options import Options
from pipeline.errors import Refusal

Nodes = Sequence[Mapping[str, float]]  # Ray's resources of each
BUSY_SHARE = 0.9  # of the cores, by default


class Staff(NamedTuple):
    workers: int  # besides those that only prefill
    cores: int  # of each
    gpus: int
    options: Options

    def room(self, nodes: Nodes) -> int:
        return _room(nodes, self.cores, self.gpus)


def plan_staff(options: Options, nodes: Nodes) -> Staff:
    """By default there is a worker for each GPU; or the fewest of one size that keep nearly every core busy."""
    hardware, executor, name = options.hardware, options.executor, check_hardware(options)
    gpus = hardware.tensor_parallel if name == "cuda" and hardware.device != "cpu" else 0
    sizes = range(max(int(node.get("CPU", 0)) for node in nodes), 0, -1)
    fewest = (executor.workers or 1) + executor.prefill_workers

    def suits(cores: int) -> bool:
        room = _room(nodes, cores)
        return room >= fewest and bool(executor.workers or room * cores >= BUSY_SHARE * _room(nodes, 1))

    cores = 1 if gpus else hardware.threads or next(filter(suits, sizes), 1)
    if (room := _room(nodes, cores, gpus)) < fewest:
        each = f"{gpus or cores} {'GPU' if gpus else 'core'}{'s' * ((gpus or cores) > 1)}"
        raise Refusal(
            f"The job needs {fewest} workers of {each} each, and the cluster has room for {room}. "
            "Add machines, or lower executor.workers."
        )
    workers = executor.workers or room - executor.prefill_workers
    if not gpus:
        neighbours = min(workers + executor.prefill_workers, sizes[0] // cores)
        threads = cores if name in ("cpu", "cuda") else None
        hardware = replace(hardware, threads=threads, memory_share=hardware.memory_share / neighbours)
    return Staff(workers, cores, gpus, replace(options, hardware=hardware))


def _room(nodes: Nodes, cores: int, gpus: int = 0) -> int:
    needs = {"CPU": cores} | ({"GPU": gpus} if gpus else {})
    return sum(min(int(node.get(name, 0)) // count for name, count in needs.items()) for node in nodes)
