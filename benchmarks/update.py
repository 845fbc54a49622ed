"""Time and memory of an update that touches 1% of the rows, against the first run, with a tiny model."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.random_model import random_llama
from benchmarks.scale import FIXED, short_rows
from benchmarks.workloads import MODEL, ROOT, SCRATCH, count

SHARE = 0.01


def edit(source: Path, target: Path, shuffle: bool) -> None:
    """Of `SHARE` of the rows, half are edited and half get a new row before them. Half as many are removed."""
    rng, lines = random.Random(1), []
    for line in source.read_text().splitlines():
        lot, row = rng.random() / SHARE, json.loads(line)
        if lot < 0.5:
            lines.append(json.dumps(row | {"text": f"{row['text']} edited"}))
        elif lot < 1:
            lines += [json.dumps({"id": -1 - row["id"], "text": f"{row['text']} new"}), line]
        elif lot >= 1.5:
            lines.append(line)
    if shuffle:
        rng.shuffle(lines)
    target.write_text("\n".join(lines) + "\n")


def run_command(arguments: list[str]) -> None:
    subprocess.run([sys.executable, "-m", "pipeline", *arguments], check=True, stdout=subprocess.DEVNULL, cwd=ROOT)


def measure(dataset: Path, folder: Path, *overrides: str) -> tuple[float, dict[str, Any]]:
    """The seconds of the whole command, since an update compares its rows during the start-up; and its metrics."""
    job = [f"dataset={dataset}", f"output.path={folder}", "output.update=true", "dataset.key=id", "hardware=cpu"]
    start = time.perf_counter()
    run_command([*job, "sampling.max_tokens=2", "sampling.ignore_eos=true", *overrides])
    return time.perf_counter() - start, json.loads((folder / "metrics.json").read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=count, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--model", help="by default a random Llama of one layer and width 64")
    parser.add_argument("--shuffle", action="store_true", help="also put the rows in a random order")
    arguments = parser.parse_args()
    model = f"model={arguments.model or random_llama('1x64', MODEL, SCRATCH)}"

    print(
        "| Rows | Computed again | First run, s | Update, s | Against the first run | Peak memory, MB | In the update |"
    )
    print("|--:|--:|--:|--:|--:|--:|--:|")
    for rows in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            folder, edited = Path(scratch, "result"), Path(scratch, "edited.jsonl")
            first_seconds, first = measure(short_rows(rows), folder, model, *FIXED)
            edit(short_rows(rows), edited, arguments.shuffle)
            seconds, update = measure(edited, folder, model, *FIXED)
        print(
            f"| {rows:,} | {update['rows'] - update['rows_reused']:,} | {first_seconds:.1f} | {seconds:.1f} "
            f"| {seconds / first_seconds:.2f} | {first['peak_memory_bytes'] / 1e6:.0f} "
            f"| {update['peak_memory_bytes'] / 1e6:.0f} |"
        )


if __name__ == "__main__":
    main()
