"""Times questions on pictures beside other engines, turn about, and measures how memory grows with the pictures."""

import json
import random
import sys
import tempfile
from argparse import ArgumentParser, Namespace
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median

from PIL import Image, ImageDraw

from benchmarks.compare import Peer, PeerFailed, print_comparison
from benchmarks.random_model import tiny_smolvlm
from benchmarks.workloads import SCRATCH, Workload, count
from pipeline.core.machine import usable_cores

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
TOKENS = 24
QUESTIONS = ["Describe this picture.", "What is in the middle?", "Which colour stands out?", "Is it day or night here?"]
ON_A_GPU = ["prefold:full", "transformers:bfloat16"]
CONTENDERS = {"cpu": ["prefold:full", "prefold:int8", "transformers:float32"], "cuda": ON_A_GPU, "metal": ON_A_GPU}
OPENVINO = ["openvino:float32", "openvino:default", "openvino:int8"]
BATCH_SIZES = (4, 12, 32, 256)
# The tiny model fills both within 100 pictures: each has 16 KiB of embeddings, and 64 tokens of 256 bytes or more.
CACHES = (f"media.cache_size={2**20}", f"cache.device_size={3 * 2**19}")
ONE_TILE = "media.split_images=false"

Row = dict[str, str]


def read_rows(workload: Workload) -> list[Row]:
    rows = map(json.loads, workload.path.read_text().splitlines()[: workload.rows])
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


def time_prefold(precision: str, workload: Workload, arguments: Namespace) -> float:
    rows, settings = read_rows(workload), (f"model={arguments.model}", f"model.precision={precision}", ONE_TILE)
    ours = workload.measure(*settings, hardware=arguments.hardware)
    if ours["generated_tokens"] != len(rows) * TOKENS:
        sys.exit(f"Prefold generated {ours['generated_tokens']} tokens, so it did not do the same work.")
    print(f"  prefold:{precision} encoded {ours['media_encoded']} pictures", file=sys.stderr)
    return float(ours["run_seconds"])


def time_peer(engine: str, variant: str, workload: Workload, arguments: Namespace) -> float:
    rows, is_openvino = read_rows(workload), engine == "openvino"
    job = {"model": arguments.model, "variant": variant, "hardware": arguments.hardware, "scratch": str(SCRATCH)}
    python = arguments.openvino_python if is_openvino else sys.executable
    peer = Peer(f"{engine}_pictures", job | {"prompts": rows, "tokens": TOKENS}, python)
    candidates = [{"rows_in_flight": size} for size in sorted({min(size, len(rows)) for size in BATCH_SIZES})]
    if is_openvino:  # its encoder takes a picture on all the cores, or one on each
        candidates = [batch | {"streams": streams} for batch in candidates for streams in sorted({1, usable_cores()})]
    return peer.time(peer.best_settings(candidates, workload))


def print_speed(workloads: list[Workload], arguments: Namespace) -> None:
    times: dict[tuple[str, Workload], list[float]] = defaultdict(list)
    for number, workload, contender in product(range(arguments.rounds), workloads, arguments.contenders):
        engine, variant = contender.split(":")
        timer = time_prefold if engine == "prefold" else partial(time_peer, engine)
        times[contender, workload].append(seconds := timer(variant, workload, arguments))
        print(f"round {number + 1}, {workload.name}, {contender}: {seconds:.2f} s", file=sys.stderr)

    def label(workload: Workload) -> str:
        rows = read_rows(workload)
        return f"{workload.name}: {len(rows)} rows on {len({row['image'] for row in rows})} pictures"

    medians = {name: [median(times[name, workload]) for workload in workloads] for name in arguments.contenders}
    print_comparison(list(map(label, workloads)), medians)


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
    parser.add_argument("--hardware", choices=CONTENDERS, default="cpu")
    parser.add_argument("--contenders", nargs="+", metavar="ENGINE:VARIANT", help="by default, all that can run")
    parser.add_argument("--openvino-python", help="the interpreter of an environment that has optimum-intel")
    parser.add_argument("--rows", type=count, metavar="N", help="only the first rows of the timed cases")
    parser.add_argument("--rounds", type=count, default=3, help="of the timed cases")
    parser.add_argument("--pictures", type=count, nargs="+", default=[200, 2000], help="in the memory case's runs")
    arguments = parser.parse_args()
    if arguments.workload and not arguments.workload.is_file():
        parser.error(f"there is no {arguments.workload}")
    possible = CONTENDERS[arguments.hardware] + (OPENVINO if arguments.openvino_python else [])
    arguments.contenders = arguments.contenders or possible
    if not set(arguments.contenders) <= set(possible):
        parser.error(f"the contenders are {', '.join(possible)}. OpenVINO's need --openvino-python")
    if arguments.openvino_python and (arguments.hardware != "cpu" or set(OPENVINO).isdisjoint(arguments.contenders)):
        parser.error("--openvino-python needs one of OpenVINO's variants among the contenders, on the CPU")

    if timed := [case for case in arguments.only if case != "memory"]:
        given = arguments.workload
        shared = Workload(given.resolve(), TOKENS) if given else blurs(SCRATCH / "blurs", 6, QUESTIONS)
        shared = replace(shared, rows=arguments.rows)
        workloads = [shared if case == "shared" else made_distinct(shared) for case in timed]
        print_speed(workloads, arguments)
    if "memory" in arguments.only:
        print_memory(arguments.pictures, arguments.model, arguments.hardware)


if __name__ == "__main__":
    try:
        main()
    except PeerFailed as failure:
        sys.exit(str(failure))
