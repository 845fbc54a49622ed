"""What the host and storage tiers gain, and what writing to them costs."""

import argparse
import json
import random
import tempfile
from statistics import median
from typing import Any

from benchmarks.workloads import SCRATCH, WORDS, Workload, argument_parser, chosen_workloads, count
from pipeline.config.validate import validate
from pipeline.engine.model_loader import open_model

Metrics = dict[str, Any]


def documents(arguments: argparse.Namespace, round_of_questions: int) -> Workload:
    """The same long documents each time, with one short question about each."""
    texts, questions = random.Random(0), random.Random(round_of_questions + 1)
    rows = (
        texts.choices(WORDS, k=arguments.words) + questions.choices(WORDS, k=13) for _ in range(arguments.documents)
    )
    SCRATCH.mkdir(parents=True, exist_ok=True)
    path = SCRATCH / f"documents-{round_of_questions}.jsonl"
    path.write_text(
        "".join(json.dumps({"messages": [{"role": "user", "content": " ".join(row)}]}) + "\n" for row in rows)
    )
    return Workload(path, tokens_to_generate=16)


def new_questions(arguments: argparse.Namespace, model: str) -> None:
    runs: dict[str, list[Metrics]] = {"Cold": [], "From storage": []}
    with tempfile.TemporaryDirectory(dir=SCRATCH.parent) as store:
        documents(arguments, 0).measure(model, f"cache.storage={store}")
        for number in range(arguments.rounds):
            workload = documents(arguments, number + 1)
            runs["Cold"].append(workload.measure(model))
            runs["From storage"].append(workload.measure(model, f"cache.storage={store}"))
    print("\n| New questions | Seconds | Times as fast | Share of prompt tokens computed |\n|---|--:|--:|--:|")
    for name, repeats in runs.items():
        share = max(run["prefill_tokens"] / run["input_tokens"] for run in repeats)
        print(f"| {name} | {seconds(repeats):.2f} | {seconds(runs['Cold']) / seconds(repeats):.1f} | {share:.1%} |")


def small_pool(workload: Workload, arguments: argparse.Namespace, model: str) -> None:
    whole = workload.measure(model)
    checkpoint, backend = open_model(validate({"model": {"path": arguments.model}, "hardware": {"backend": "cpu"}}))
    trie = whole["prefill_tokens_optimal"]
    size = trie * sum(backend.caches.slot_bytes(layer.cache) for layer in checkpoint.architecture.attentions)
    small = model, f"cache.device_size={max(size // 10, 2**20)}", "prefix_match.window_size=8KiB"
    print(
        f"\n| {workload.name}, a pool of a tenth | Seconds | `prefill_tokens` | Against the trie |\n|---|--:|--:|--:|"
    )
    with tempfile.TemporaryDirectory(dir=SCRATCH.parent) as store:
        tiers = {"No lower tier": (), "Host": (f"cache.host_size={2 * size}",), "Storage": (f"cache.storage={store}",)}
        for name, tier in tiers.items():
            tokens = (run := workload.measure(*small, *tier))["prefill_tokens"]
            print(f"| {name} | {run['run_seconds']:.1f} | {tokens:,} | {tokens / trie:.2f} |")


def writing_through(workload: Workload, arguments: argparse.Namespace, model: str) -> None:
    runs: dict[str, list[Metrics]] = {"No lower tier": [], "Storage": [], "Host": []}
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory(dir=SCRATCH.parent) as store:
            through = "cache.write_policy=write_through"
            tiers = (), (f"cache.storage={store}", through), ("cache.host_size=4GiB", through)
            for repeats, tier in zip(runs.values(), tiers, strict=True):
                repeats.append(workload.measure(model, *tier))
    print(f"\n| {workload.name}, cold, writing through | Seconds | Cost | Each round |\n|---|--:|--:|--:|")
    for name, repeats in runs.items():
        rounds = ", ".join(f"{run['run_seconds']:.2f}" for run in repeats)
        extra = seconds(repeats) / seconds(runs["No lower tier"]) - 1
        print(f"| {name} | {seconds(repeats):.2f} | {extra:+.1%} | {rounds} |")


def seconds(runs: list[Metrics]) -> float:
    return float(median(run["run_seconds"] for run in runs))


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument(
        "--cases", nargs="+", choices=["questions", "pool", "writing"], default=["questions", "pool", "writing"]
    )
    parser.add_argument("--rounds", type=count, default=3)
    parser.add_argument("--documents", type=count, default=12)
    parser.add_argument("--words", type=count, default=1000, help="in each document")
    parser.set_defaults(only=["docqa"])
    arguments = parser.parse_args()
    model = f"model={arguments.model}"
    SCRATCH.mkdir(parents=True, exist_ok=True)
    if "questions" in arguments.cases:
        new_questions(arguments, model)
    for workload in chosen_workloads(arguments):
        for case, measure in (("pool", small_pool), ("writing", writing_through)):
            if case in arguments.cases:
                measure(workload, arguments, model)


if __name__ == "__main__":
    main()
