"""How many workers a cluster takes, and what each gets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from pipeline.backends.select import check_hardware
from pipeline.errors import Refusal
from pipeline.options import Options


class Staff(NamedTuple):
    workers: int  # besides those that only prefill
    cores: int  # of each
    gpus: int
    options: Options


def plan_staff(options: Options, nodes: Sequence[Mapping[str, float]]) -> Staff:
    """By default there is a worker for each GPU, or for each machine. `nodes` has Ray's resources of each."""
    hardware, executor, name = options.hardware, options.executor, check_hardware(options)
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU")]
    if name == "cuda" and hardware.device != "cpu":
        gpus = hardware.tensor_parallel
        room = sum(min(int(node.get("GPU", 0)) // gpus, int(node.get("CPU", 0))) for node in nodes)
        return Staff(_count(options, room, room, f"{gpus} GPU{'s' * (gpus > 1)}"), 1, gpus, options)

    def room_for(threads: int) -> int:
        return sum(each // threads for each in cores)

    least = hardware.threads or 1
    usual = room_for(least) if hardware.threads else max(len(cores), executor.prefill_workers + 1)
    workers = _count(options, usual, room_for(least), f"{least} core{'s' * (least > 1)}")
    everyone = workers + executor.prefill_workers
    threads = hardware.threads or max(each for each in range(1, max(cores) + 1) if room_for(each) >= everyone)
    hardware = replace(hardware, memory_share=hardware.memory_share / min(everyone, max(cores) // threads))
    hardware = replace(hardware, threads=threads) if name in ("cpu", "cuda") else hardware
    return Staff(workers, threads, 0, replace(options, hardware=hardware))


def _count(options: Options, usual: int, room: int, each: str) -> int:
    prefilling = options.executor.prefill_workers
    workers = options.executor.workers or max(usual - prefilling, 1)
    if workers + prefilling > room:
        raise Refusal(
            f"The job needs {workers + prefilling} workers of {each} each, and the cluster has room for {room}. "
            "Add machines, or lower executor.workers."
        )
    return workers
