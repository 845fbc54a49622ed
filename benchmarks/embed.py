"""Times embedding beside sentence-transformers, turn about. Each is loaded and warm, and tokenises on the clock."""

import json
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pipeline
from benchmarks.workloads import argument_parser, chosen_workloads, count

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
PRECISIONS = "full", "int16", "int8", "int4"
PEER = Path(__file__).parent / "peers" / "run_sentence_transformers.py"
BATCH_SIZES = 8, 32
WARM_UP_ROWS = 32


class Run(NamedTuple):
    seconds: float
    vectors: NDArray[Any]


def run_prefold(model: str, precision: str, texts: list[str]) -> dict[str, Run]:
    """The whole call, from reading the options to writing Parquet; and the run alone, without its planning."""
    fixed = [f"model={model}", "hardware=cpu", f"model.precision={precision}"]
    with pipeline.open_engine(fixed) as engine, tempfile.TemporaryDirectory() as folder:
        for part, name in (texts[:WARM_UP_ROWS], "warm"), (texts, "timed"):
            job = ["dag=embed", "prompt.template={{ text }}", f"output.path={folder}/{name}"]
            start = time.perf_counter()
            result = engine.run([{"text": text} for text in part], job)
            seconds = time.perf_counter() - start
        print(f"  {result.metrics['prefill_tokens']:,} tokens, {result.metrics['kernel_seconds']}", file=sys.stderr)
        name, vectors = f"Prefold, `{precision}`", np.array(result.table["embedding"].to_pylist())
        return {name: Run(seconds, vectors), f"{name}, `run_seconds`": Run(result.metrics["run_seconds"], vectors)}


def run_peer(python: str, model: str, backend: str, texts: list[str]) -> dict[str, Run]:
    job = {"model": model, "variant": backend, "texts": texts, "warm_up": texts[:WARM_UP_ROWS]}
    request = json.dumps(job | {"batch_sizes": BATCH_SIZES})
    done = subprocess.run([python, str(PEER)], input=request, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"sentence-transformers on {backend} failed:\n{done.stderr[-2000:]}")
    result = json.loads(done.stdout.splitlines()[-1])
    return {
        f"sentence-transformers, {backend}, batches of {size}": Run(seconds, np.array(result["vectors"]))
        for size, seconds in zip(BATCH_SIZES, result["seconds"], strict=True)
    }


def least_cosine(vectors: NDArray[Any], others: NDArray[Any]) -> float:
    lengths = np.linalg.norm(vectors, axis=1) * np.linalg.norm(others, axis=1)
    return float(((vectors * others).sum(1) / lengths).min())


def main() -> None:
    parser = argument_parser(__doc__, takes_model=False)
    parser.set_defaults(only=["intent", "docqa", "math"])
    parser.add_argument("--model", default=MODEL, help="a hub id or a folder")
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=PRECISIONS[:3])
    parser.add_argument("--peer-python", help="the interpreter of an environment that has sentence-transformers")
    parser.add_argument("--peer-backends", nargs="+", choices=["torch", "openvino"], default=["torch", "openvino"])
    parser.add_argument("--rounds", type=count, default=3)
    arguments = parser.parse_args()
    lines = (
        line
        for workload in chosen_workloads(arguments)
        for line in workload.path.read_text().splitlines()[: workload.rows]
    )
    texts = [json.loads(line)["messages"][-1]["content"] for line in lines]

    ours, theirs = defaultdict[str, list[Run]](list), defaultdict[str, list[Run]](list)
    for number in range(arguments.rounds):
        for backend in arguments.peer_backends if arguments.peer_python else ():
            record(theirs, run_peer(arguments.peer_python, arguments.model, backend, texts), number)
        for precision in arguments.precisions:
            record(ours, run_prefold(arguments.model, precision, texts), number)

    runs = theirs | ours
    medians = {name: median(run.seconds for run in own) for name, own in runs.items()}
    first, fastest = next(iter(runs)), min(theirs or ours, key=medians.__getitem__)
    print(f"{len(texts)} texts. Speeds are against {fastest}, and cosines against {first}.\n")
    print("| | Seconds | Times as fast | Least cosine |\n|---|--:|--:|--:|")
    for name, seconds in medians.items():
        cosine = least_cosine(runs[name][0].vectors, runs[first][0].vectors)
        print(f"| {name} | {seconds:.2f} | {medians[fastest] / seconds:.2f} | {cosine:.6f} |")


def record(runs: dict[str, list[Run]], new: dict[str, Run], number: int) -> None:
    for name, run in new.items():
        runs[name].append(run)
        print(f"round {number + 1}, {name}: {run.seconds:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
