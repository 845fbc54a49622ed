"""Peak memory of dag=map_reduce and dag=embed_chunks as a folder of documents grows, with a tiny model."""

import argparse
import json
import random
import tempfile
from pathlib import Path

from benchmarks.random_model import random_llama
from benchmarks.update import run_command
from benchmarks.workloads import MODEL, SCRATCH, WORDS, count

# The KV cache keeps whatever it has room for, so it is given a size that the smallest job fills.
FIXED = ("hardware=cpu", "cache.device_size=8MiB", "split.tokens=256")
JOBS = {
    "map_reduce": ("prompt.template=Summarise: {{ text }}", "sampling.max_tokens=2"),
    "embed_chunks": (),
}


def write_documents(folder: Path, documents: int, paragraphs: int) -> int:
    """Returns their size in bytes."""
    rng = random.Random(0)

    def paragraph() -> str:
        return " ".join(" ".join(rng.choices(WORDS, k=12)).capitalize() + "." for _ in range(5))

    folder.mkdir()
    texts = ("\n\n".join(paragraph() for _ in range(paragraphs)) for _ in range(documents))
    return sum((folder / f"{at}.md").write_text(text) for at, text in enumerate(texts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--documents", type=count, nargs="+", default=[1_000, 10_000])
    parser.add_argument("--paragraphs", type=count, default=9, help="of 60 words, in each document")
    parser.add_argument("--dags", nargs="+", choices=list(JOBS), default=list(JOBS))
    parser.add_argument("--model", help="by default a random Llama of one layer and width 64")
    parser.add_argument("--threads", type=count)
    arguments = parser.parse_args()
    options = [*FIXED, f"model={arguments.model or random_llama('1x64', MODEL, SCRATCH)}"]
    options += [f"hardware.threads={arguments.threads}"] if arguments.threads else []

    print("| DAG | Documents | Text, MB | Prompt tokens | Peak memory, MB | Against the first |")
    print("|---|--:|--:|--:|--:|--:|")
    for dag in arguments.dags:
        first = 0
        for documents in arguments.documents:
            with tempfile.TemporaryDirectory() as scratch:
                size = write_documents(Path(scratch, "documents"), documents, arguments.paragraphs)
                places = f"dataset={scratch}/documents", f"output.path={scratch}/result"
                run_command([f"dag={dag}", *places, *options, *JOBS[dag]])
                metrics = json.loads(Path(scratch, "result", "metrics.json").read_text())
            memory = metrics["peak_memory_bytes"]
            first = first or memory
            print(
                f"| {dag} | {documents:,} | {size / 1e6:.0f} | {metrics['input_tokens']:,} | {memory / 1e6:.0f} "
                f"| {memory / first:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
