"""The three ways to classify, against generating a few tokens: their work, and how far their labels agree."""

import argparse
import tempfile
from pathlib import Path
from statistics import median

import pipeline
from benchmarks.workloads import MODEL, Workload, count
from pipeline.tasks.evaluation import wilson_interval

PLAIN = "~sampling.max_tokens", "~sampling.ignore_eos"  # a workload sets them, and choices have no use for them


def share(hits: float, rows: int) -> str:
    low, high = wilson_interval(hits / rows, rows)
    return f"{hits / rows:.1%} ({low:.1%} to {high:.1%})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", type=Path, help="a JSON Lines file with a messages column")
    parser.add_argument("choices", type=Path, help="a file of labels")
    parser.add_argument("--gold", help="the column of right answers")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rounds", type=count, default=3, help="of each but exact, which runs once")
    arguments = parser.parse_args()

    job = [*Workload(arguments.workload.resolve(), 8).overrides(), f"model={arguments.model}"]
    classify = ["dag=classify", f"classify.choices={arguments.choices.resolve()}", *PLAIN]
    classify += [f"evaluate.gold={arguments.gold}"] if arguments.gold else []
    ways = {method: [*classify, f"classify.method={method}"] for method in ("exact", "best", "greedy")}
    ways["Generating 8 tokens"] = []
    seconds, metrics, labels = {name: list[float]() for name in ways}, {}, {}
    for name in [*ways, *[*ways][1:] * (arguments.rounds - 1)]:
        with tempfile.TemporaryDirectory() as folder:
            result = pipeline.run(overrides=[*job, *ways[name], f"output.path={folder}"])
            seconds[name].append(result.metrics["run_seconds"])
            metrics[name], labels[name] = result.metrics, result.table["choice"].to_pylist() if ways[name] else []

    print("| | Seconds | `prefill_tokens` | `prefill_tokens_optimal` | Same label as exact | Accuracy |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, run in metrics.items():
        same = [ours == exact for ours, exact in zip(labels[name], labels["exact"], strict=False)]
        accuracy = run.get("accuracy")
        print(
            f"| {name} | {median(seconds[name]):.1f} | {run['prefill_tokens']:,} | {run['prefill_tokens_optimal']:,} "
            f"| {share(sum(same), len(same)) if same else ''} "
            f"| {'' if accuracy is None else share(accuracy * run['rows'], run['rows'])} |"
        )


if __name__ == "__main__":
    main()
