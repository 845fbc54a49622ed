"""The two ways to classify, against generating a few tokens."""

import argparse
from pathlib import Path
from statistics import median

from benchmarks.workloads import MODEL, Workload, count

PLAIN = "~sampling.max_tokens", "~sampling.ignore_eos"  # a workload sets them, and choices have no use for them


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a JSON Lines file with a messages column")
    parser.add_argument("choices", type=Path, help="a file of labels")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=count, default=3)
    arguments = parser.parse_args()

    workload, model = Workload(arguments.workload.resolve(), 8), f"model={arguments.model}"
    classify = "dag=classify", f"classify.choices={arguments.choices.resolve()}", *PLAIN
    ways = {"Generate 8 tokens": (), "greedy": (*classify, "classify.method=greedy")}
    rounds = [{name: workload.measure(model, *way) for name, way in ways.items()} for _ in range(arguments.rounds)]
    runs = {name: [by_way[name] for by_way in rounds] for name in ways} | {
        "exact": [workload.measure(model, *classify)]
    }

    print("| | Seconds | `prefill_tokens` | `prefill_tokens_optimal` |\n|---|--:|--:|--:|")
    for name, (first, *rest) in runs.items():
        seconds = median(run["run_seconds"] for run in (first, *rest))
        print(f"| {name} | {seconds:.1f} | {first['prefill_tokens']:,} | {first['prefill_tokens_optimal']:,} |")


if __name__ == "__main__":
    main()
