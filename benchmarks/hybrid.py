"""A hybrid model against a dense one of about its size. By default they are random, with the shapes of real ones."""

from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.random_model import random_shaped
from benchmarks.workloads import MODEL, SCRATCH, argument_parser, chosen_workloads, count

QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "vocab_size": 151_936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
QWEN3_5_0_8B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248_320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
}


def main() -> None:
    parser = argument_parser(__doc__, takes_model=False)
    parser.set_defaults(only=["intent", "math"])
    parser.add_argument("--dense", type=Path, help="a folder; by default Qwen3-0.6B's shape")
    parser.add_argument("--hybrid", type=Path, help="a folder; by default Qwen3.5-0.8B's shape")
    parser.add_argument("--precisions", nargs="+", default=["full", "int8"])
    parser.add_argument("--rounds", type=count, default=3)
    arguments = parser.parse_args()
    models = [
        arguments.dense or random_shaped(QWEN3_0_6B, MODEL, SCRATCH / "qwen3-0.6b"),
        arguments.hybrid or random_shaped(QWEN3_5_0_8B, MODEL, SCRATCH / "qwen3.5-0.8b"),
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
