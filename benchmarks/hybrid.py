"""A hybrid model against a dense one of about its size. By default they are random, with the shapes of real ones."""

from pathlib import Path
from statistics import median

from benchmarks.shapes import shaped
from benchmarks.workloads import argument_parser, chosen_workloads, count


def main() -> None:
    parser = argument_parser(__doc__, takes_model=False)
    parser.set_defaults(only=["intent", "math"])
    parser.add_argument("--dense", type=Path, help="a folder; by default Qwen3-0.6B's shape")
    parser.add_argument("--hybrid", type=Path, help="a folder; by default Qwen3.5-0.8B's shape")
    parser.add_argument("--precisions", nargs="+", default=["full", "int8"])
    parser.add_argument("--rounds", type=count, default=3)
    arguments = parser.parse_args()
    models = [
        arguments.dense or shaped("qwen3-0.6b"),
        arguments.hybrid or shaped("qwen3.5-0.8b"),
    ]

    print("| Workload | Precision | Dense, s | Hybrid, s | Hybrid over dense | Hybrid's prefill over the optimum |")
    print("|---|---|--:|--:|--:|--:|")
    for workload in chosen_workloads(arguments):
        for precision in arguments.precisions:
            rounds = [
                [workload.measure(f"model={model.resolve()}", f"model.precision={precision}") for model in models]
                for _ in range(arguments.rounds)
            ]
            dense, hybrid = (median(run["run_seconds"] for run in runs) for runs in zip(*rounds, strict=True))
            prefill = rounds[0][1]["prefill_tokens"] / rounds[0][1]["prefill_tokens_optimal"]
            cells = workload.name, precision, f"{dense:.1f}", f"{hybrid:.1f}", f"{hybrid / dense:.2f}", f"{prefill:.3f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
