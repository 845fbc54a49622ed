"""Holds `estimate=true` against the median of real runs. Each is a process of its own."""

import json
import subprocess
import sys
from statistics import median
from typing import Any

from benchmarks.workloads import ROOT, Workload, argument_parser, chosen_workloads, count

PRINT_ESTIMATE = "import json, sys, pipeline; print(json.dumps(pipeline.run(None, sys.argv[1:]).metrics['estimate']))"
COLUMNS = (
    "Rows sampled",
    "Estimate, s",
    "Its range",
    "Median run, s",
    "Error",
    "Prefill tokens, estimated and real",
    "Steps",
    "Peak memory, MB",
)


def estimate(workload: Workload, overrides: list[str]) -> dict[str, Any]:
    command = [sys.executable, "-c", PRINT_ESTIMATE, *workload.overrides(), *overrides, "estimate=true"]
    return dict(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=ROOT).stdout))


def compare(workload: Workload, overrides: list[str], rounds: int) -> list[str]:
    """The estimate is made once, after the first run."""
    runs = [workload.measure(*overrides)]
    figures = estimate(workload, overrides)
    runs += [workload.measure(*overrides) for _ in range(rounds - 1)]

    def real(name: str) -> float:
        return float(median(run[name] for run in runs))

    def both(name: str, unit: float = 1) -> str:
        return f"{figures[name] / unit:,.0f}, {real(name) / unit:,.0f}"

    return [
        f"{figures['rows_sampled']:,} of {figures['rows']:,}",
        f"{figures['run_seconds']:.1f}",
        f"{figures['run_seconds_low']:.1f} to {figures['run_seconds_high']:.1f}",
        f"{real('run_seconds'):.1f}",
        f"{figures['run_seconds'] / real('run_seconds') - 1:+.0%}",
        both("prefill_tokens"),
        both("steps"),
        both("peak_memory_bytes", 1e6),
    ]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="further options for every job")
    arguments = parser.parse_args()
    print(f"| | {' | '.join(COLUMNS)} |\n|---|{'--:|' * len(COLUMNS)}")
    for workload in chosen_workloads(arguments):
        cells = compare(workload, [f"model={arguments.model}", *arguments.set], arguments.rounds)
        print(f"| {workload.name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
