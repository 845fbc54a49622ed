"""Measures what a job costs beyond its arithmetic: threads, overhead, memory, start-up, and one row alone."""

from statistics import median
from typing import Any

import prefold_native as native

from benchmarks.kernels import rate, reading
from benchmarks.workloads import Workload, argument_parser, chosen_workloads
from pipeline.core.machine import usable_cores
from pipeline.core.options import ModelOptions
from pipeline.models.loading.checkpoint import Checkpoint

POOL_BYTES = 256 * 2**20


def outside_kernels(metrics: dict[str, Any]) -> float:
    """As a percentage of the run."""
    return float(100 * (1 - sum(metrics["kernel_seconds"].values()) / metrics["run_seconds"]))


def workload_figures(workload: Workload, model: str, weight_bytes: int) -> list[float]:
    one, two = (workload.measure(model, f"hardware.threads={threads}") for threads in (1, 2))
    bounded = workload.measure(model, f"cache.device_size={POOL_BYTES}")
    return [
        one["run_seconds"] / two["run_seconds"],
        outside_kernels(two),
        outside_kernels(workload.measure(model, "hardware.threads=2", "model.precision=int8")),
        (bounded["peak_memory_bytes"] - weight_bytes - POOL_BYTES) / 1e6,
        two["startup_seconds"],
    ]


def single_row_share(workload: Workload, model: str, weight_bytes: int) -> float:
    """Each token reads every weight once, if the head is tied and logprobs keep it from being screened."""
    metrics = workload.measure(model, "dataset.limit=1", "sampling.max_tokens=257", "sampling.logprobs=0")
    bandwidth = median(rate(read) for read in [reading(native.Device(usable_cores()))] * 5)
    return float(256 * weight_bytes / metrics["stage_seconds"]["decode"] / bandwidth)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    workloads, model, rounds = chosen_workloads(arguments), f"model={arguments.model}", range(arguments.rounds)
    weight_bytes = sum(file.stat().st_size for file in Checkpoint(ModelOptions(arguments.model)).weights.files)

    print("| | Two threads against one | Outside the kernels, % | At int8 | MB beyond weights and pool | Start-up, s |")
    print("|---|--:|--:|--:|--:|--:|")
    for workload in workloads:
        columns = zip(*(workload_figures(workload, model, weight_bytes) for _ in rounds), strict=True)
        row = "| {} | {:.2f} | {:.1f} | {:.1f} | {:.0f} | {:.1f} |".format(workload.name, *map(median, columns))
        print(row, flush=True)
    shortest = min(workloads, key=lambda workload: workload.path.stat().st_size)
    share = median(single_row_share(shortest, model, weight_bytes) for _ in rounds)
    print(f"\nOne row of {shortest.name} decodes at {share:.0%} of what the memory's bandwidth allows.")


if __name__ == "__main__":
    main()
