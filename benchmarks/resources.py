"""Measures what a job costs beyond its arithmetic: threads, overhead, memory, start-up, and one row alone."""

from collections.abc import Callable
from functools import partial
from statistics import median

import prefold_native as native

from benchmarks.kernels import rate, reading
from benchmarks.workloads import Workload, argument_parser, chosen_workloads, count
from pipeline.core.machine import usable_cores
from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint

POOL_BYTES = 256 * 2**20
THREADS, MANY_THREADS = 2, 32


def serial_figures(workload: Workload, model: str) -> list[float]:
    """By Amdahl's law, as if the threaded kernels scaled perfectly and the rest stayed as it is."""
    metrics = workload.measure(model, f"hardware.threads={THREADS}", "model.precision=int8")
    seconds, threaded = metrics["run_seconds"], metrics["threaded_seconds"]
    serial = seconds - threaded
    projected = serial + threaded * THREADS / MANY_THREADS
    return [seconds, 1000 * serial, 100 * serial / seconds, seconds / projected, 100 * serial / projected]


def cost_figures(workload: Workload, model: str, weight_bytes: int) -> list[float]:
    one, two = (workload.measure(model, f"hardware.threads={threads}") for threads in (1, 2))
    bounded = workload.measure(model, f"cache.device_size={POOL_BYTES}")
    return [
        one["run_seconds"] / two["run_seconds"],
        (bounded["peak_memory_bytes"] - weight_bytes - POOL_BYTES) / 1e6,
        two["startup_seconds"],
    ]


def single_row_share(workload: Workload, model: str, weight_bytes: int) -> float:
    """Each token reads every weight once, if the head is tied and logprobs keep it from being screened."""
    metrics = workload.measure(model, "dataset.limit=1", "sampling.max_tokens=257", "sampling.logprobs=0")
    bandwidth = median(rate(read) for read in [reading(native.Device(usable_cores()))] * 5)
    return float(256 * weight_bytes / metrics["stage_seconds"]["decode"] / bandwidth)


def print_medians(
    columns: dict[str, str], figures: Callable[[Workload], list[float]], workloads: list[Workload], rounds: int
) -> None:
    """`columns` has the heading and the format of each figure."""
    print(f"| | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for workload in workloads:
        medians = map(median, zip(*(figures(workload) for _ in range(rounds)), strict=True))
        print(f"| {workload.name} | {' | '.join(map(format, medians, columns.values()))} |", flush=True)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--only-serial", action="store_true", help="only the time outside the threaded kernels")
    arguments = parser.parse_args()
    workloads, model, rounds = chosen_workloads(arguments), f"model={arguments.model}", arguments.rounds

    columns = {f"At int8 on {THREADS} threads, s": ".1f", "Outside the threaded kernels, ms": ".0f", "%": ".2f"}
    columns |= {f"Estimate for {MANY_THREADS}: times as fast": ".1f", "% outside": ".0f"}
    print_medians(columns, partial(serial_figures, model=model), workloads, rounds)
    if arguments.only_serial:
        return

    print()
    weight_bytes = sum(file.stat().st_size for file in Checkpoint(ModelOptions(arguments.model)).weights.files)
    columns = {"At full, two threads against one": ".2f", "MB beyond weights and pool": ".0f", "Start-up, s": ".1f"}
    print_medians(columns, partial(cost_figures, model=model, weight_bytes=weight_bytes), workloads, rounds)
    shortest = min(workloads, key=lambda workload: workload.path.stat().st_size)
    share = median(single_row_share(shortest, model, weight_bytes) for _ in range(rounds))
    print(f"\nOne row of {shortest.name} decodes at {share:.0%} of what the memory's bandwidth allows.")


if __name__ == "__main__":
    main()
