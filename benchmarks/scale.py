"""Time and memory as the rows grow, with a tiny model; and the rate of loading, planning and writing with none."""

import argparse
import json
import random
from pathlib import Path
from typing import Any

from benchmarks.random_model import random_llama
from benchmarks.workloads import MODEL, SCRATCH, WORDS, Workload, count
from pipeline.dag.stage import Batches, Stage

FIXED = ("prefix_match.window_size=8MiB", "cache.device_size=8MiB", "prompt.template=Label this: {{ text }}")
NO_MODEL = ("~dag.prefill", "dag.decode._target_=benchmarks.scale.NoAnswer", "dag.decode.inputs=[prefix_match]")
UNSET_SAMPLING = "sampling.max_tokens=256"  # the default, since with no model a job may not set it


class NoAnswer(Stage):
    def run(self, batches: Batches) -> Batches:
        return batches


def short_rows(rows: int) -> Path:
    path, rng = SCRATCH / f"short-{rows}.jsonl", random.Random(0)
    if not path.exists():
        SCRATCH.mkdir(parents=True, exist_ok=True)
        with path.open("w") as stream:
            stream.writelines(
                json.dumps({"id": at, "text": " ".join(rng.choices(WORDS, k=8))}) + "\n" for at in range(rows)
            )
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=count, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", help="by default a random Llama of one layer and width 64")
    arguments = parser.parse_args()
    model = f"model={arguments.model or random_llama('1x64', MODEL, SCRATCH)}"

    print("| Rows | Seconds | Against the first | Peak memory, MB | Against the first | Rows a second, no model |")
    print("|--:|--:|--:|--:|--:|--:|")
    first: dict[str, Any] = {}
    for rows in arguments.rows:
        workload = Workload(short_rows(rows), tokens_to_generate=2)
        job, plain = workload.measure(model, *FIXED), workload.measure(model, *FIXED, *NO_MODEL, UNSET_SAMPLING)
        first = first or job
        seconds, memory = job["run_seconds"], job["peak_memory_bytes"]
        rate = rows / (plain["startup_seconds"] + plain["run_seconds"])  # the first pass is part of the start-up
        print(
            f"| {rows:,} | {seconds:.1f} | {seconds / first['run_seconds']:.2f} | {memory / 1e6:.0f} "
            f"| {memory / first['peak_memory_bytes']:.2f} | {rate:,.0f} |"
        )


if __name__ == "__main__":
    main()
