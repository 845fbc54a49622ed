"""Peak memory when large cells meet many samples, with a tiny model."""

import argparse
import json
import random
import string
from pathlib import Path

from benchmarks.random_model import random_llama
from benchmarks.workloads import MODEL, SCRATCH, Workload, count

FIXED = ("cache.device_size=64MiB", "sampling.temperature=1", "prompt.template={{ text }}")


def rows_file(name: str, rows: int, prompt_tokens: int, cell_bytes: int) -> Path:
    """Each digit of a prompt is a token. The cell is not in the prompt."""
    path, rng = SCRATCH / f"samples-{name}.jsonl", random.Random(0)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    with path.open("w") as stream:
        for _ in range(rows):
            text, cell = rng.choices(string.digits, k=prompt_tokens), rng.choices(string.ascii_letters, k=cell_bytes)
            stream.write(json.dumps({"text": "".join(text), "cell": "".join(cell)}) + "\n")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=count, default=1, help="divide the rows and the samples by this")
    parser.add_argument("--model", help="by default a random Llama of one layer and width 64")
    arguments = parser.parse_args()
    model = f"model={arguments.model or random_llama('1x64', MODEL, SCRATCH)}"

    print("| Rows | Prompt tokens | Cell, bytes | Samples | Peak memory, MB | With one sample |")
    print("|--:|--:|--:|--:|--:|--:|")
    for name, rows, tokens, cell, samples in (("rows", 1000, 10, 44_000, 56), ("one", 1, 8000, 0, 4000)):
        rows, samples = max(rows // arguments.shrink, 1), max(samples // arguments.shrink, 2)
        workload = Workload(rows_file(name, rows, tokens, cell), tokens_to_generate=2)
        many, one = (workload.measure(model, *FIXED, f"sampling.n={n}")["peak_memory_bytes"] for n in (samples, 1))
        print(f"| {rows:,} | {tokens:,} | {cell:,} | {samples:,} | {many / 1e6:,.0f} | {one / 1e6:,.0f} |")


if __name__ == "__main__":
    main()
