"""Times questions on pictures beside transformers, turn about, and measures how memory grows with the pictures."""

import json
import random
import sys
import tempfile
from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path
from statistics import median

from PIL import Image, ImageDraw

from benchmarks.compare import Peer, PeerFailed
from benchmarks.random_model import tiny_smolvlm
from benchmarks.workloads import SCRATCH, Workload, count

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 24
QUESTIONS = ["Describe this picture.", "What is in the middle?", "Which colour stands out?", "Is it day or night here?"]
PEER_DTYPES = {"cpu": "float32", "cuda": "bfloat16", "metal": "bfloat16"}  # the same as ours
BATCH_SIZES = (4, 12, 32, 256)
# The tiny model fills both within 100 pictures: each has 16 KiB of embeddings, and 64 tokens of 256 bytes or more.
CACHES = (f"media.cache_size={2**20}", f"cache.device_size={3 * 2**19}")
ONE_TILE = "media.split_images=false"

Row = dict[str, str]


def read_rows(workload: Workload) -> list[Row]:
    rows = map(json.loads, workload.path.read_text().splitlines())
    return [{"image": str(workload.path.parent / row["image"]), "prompt": row["prompt"]} for row in rows]


def save(folder: Path, asked: Iterable[tuple[Image.Image, list[str]]]) -> Workload:
    """A shuffled row for each question on each picture."""
    folder.mkdir(parents=True, exist_ok=True)
    rows = []
    for number, (image, questions) in enumerate(asked):
        image.save(folder / f"{number}.jpg", quality=90)
        rows += [{"image": f"{number}.jpg", "prompt": question} for question in questions]
    random.Random(0).shuffle(rows)
    path = folder / f"{folder.name}.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Workload(path, TOKENS)


def blurs(folder: Path, pictures: int, questions: list[str]) -> Workload:
    small = (Image.frombytes("RGB", (32, 24), random.Random(seed).randbytes(32 * 24 * 3)) for seed in range(pictures))
    return save(folder, ((image.resize((640, 480)), questions) for image in small))


def made_distinct(workload: Workload) -> Workload:
    def numbered(path: str, number: int) -> Image.Image:
        image = Image.open(path).convert("RGB")
        ImageDraw.Draw(image).text((2, 2), str(number), "white", stroke_width=1, stroke_fill="black")
        return image

    asked = ((numbered(row["image"], number), [row["prompt"]]) for number, row in enumerate(read_rows(workload)))
    return save(SCRATCH / f"{workload.name}-distinct", asked)


def one_round(workload: Workload, model: str, hardware: str) -> tuple[int, float, float]:
    """The pictures that we encoded, our seconds and transformers'."""
    rows = read_rows(workload)
    ours = workload.measure(f"model={model}", ONE_TILE, hardware=hardware)
    if ours["generated_tokens"] != len(rows) * TOKENS:
        sys.exit(f"Prefold generated {ours['generated_tokens']} tokens, so it did not do the same work.")
    print(f"{workload.name}, prefold: {ours['run_seconds']:.2f} s", file=sys.stderr)
    job = {"model": model, "variant": PEER_DTYPES[hardware], "hardware": hardware, "prompts": rows, "tokens": TOKENS}
    peer = Peer("transformers_pictures", job)
    candidates = [{"rows_in_flight": size} for size in sorted({min(size, len(rows)) for size in BATCH_SIZES})]
    return ours["media_encoded"], ours["run_seconds"], peer.time(peer.best_settings(candidates, workload))


def print_speed(workloads: list[Workload], model: str, hardware: str, rounds: int) -> None:
    results = [[one_round(workload, model, hardware) for workload in workloads] for _ in range(rounds)]
    print("\n| | media_encoded | Prefold, s | transformers, s | Times as fast |\n|---|--:|--:|--:|--:|")
    for workload, *figures in zip(workloads, *results, strict=True):
        encoded, ours, theirs = map(median, zip(*figures, strict=True))
        print(f"| {workload.name} | {encoded:g} | {ours:.2f} | {theirs:.2f} | {theirs / ours:.2f} |", flush=True)


def print_memory(counts: list[int], like: str, hardware: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = tiny_smolvlm(like, Path(folder, "model"))
        workloads = [blurs(Path(folder, str(pictures)), pictures, QUESTIONS[:1]) for pictures in counts]
        runs = [workload.measure(f"model={model}", ONE_TILE, *CACHES, hardware=hardware) for workload in workloads]
    print("\n| Pictures | media_encoded | Peak memory, MB | Against the first |\n|--:|--:|--:|--:|")
    for run in runs:
        peak, first = run["peak_memory_bytes"], runs[0]["peak_memory_bytes"]
        print(f"| {run['rows']} | {run['media_encoded']} | {peak / 1e6:.0f} | {peak / first - 1:+.1%} |")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--workload", type=Path, help="JSON Lines with image and prompt; by default it is generated")
    parser.add_argument("--only", nargs="+", choices=(cases := ["shared", "distinct", "memory"]), default=cases)
    parser.add_argument("--model", default=MODEL, help="a SmolVLM: a hub id or a folder")
    parser.add_argument("--hardware", choices=PEER_DTYPES, default="cpu")
    parser.add_argument("--rounds", type=count, default=3, help="of the timed cases")
    parser.add_argument("--pictures", type=count, nargs="+", default=[200, 2000], help="in the memory case's runs")
    arguments = parser.parse_args()
    if arguments.workload and not arguments.workload.is_file():
        parser.error(f"there is no {arguments.workload}")

    if timed := [case for case in arguments.only if case != "memory"]:
        given = arguments.workload
        shared = Workload(given.resolve(), TOKENS) if given else blurs(SCRATCH / "blurs", 6, QUESTIONS)
        workloads = [shared if case == "shared" else made_distinct(shared) for case in timed]
        print_speed(workloads, arguments.model, arguments.hardware, arguments.rounds)
    if "memory" in arguments.only:
        print_memory(arguments.pictures, arguments.model, arguments.hardware)


if __name__ == "__main__":
    try:
        main()
    except PeerFailed as failure:
        sys.exit(str(failure))
