"""Times transcription beside faster-whisper, turn about, and gives each one's word error rate.

Each runs in a fresh process, with its model loaded and warm. The clock covers reading and decoding the files.
"""

import json
import random
import re
import subprocess
import sys
import tempfile
import time
from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import pipeline
from benchmarks.compare import Peer, PeerFailed
from benchmarks.workloads import ROOT, SCRATCH, Workload, count
from pipeline.core.machine import usable_cores

MODEL = "openai/whisper-base"
WARM_UP = ROOT / "conf" / "dataset" / "media" / "weather.opus"
MOST_TOKENS = 444  # all that the model has room for
TOKEN_TOLERANCE = 0.1  # each engine stops where its own transcript ends
SENTENCE_PARTS = (
    "On Monday morning,|After the storm,|Late in the summer,|Before the meeting,|Once a week,|Some years ago,",
    "the old farmer|our new teacher|a tired doctor|the village baker|my younger sister|the captain of the ship",
    "carried|painted|counted|repaired|borrowed|discovered",
    "seven wooden boxes|a broken bicycle|the heavy garden chairs|several empty bottles|a yellow umbrella",
    "near the station.|behind the library.|in the kitchen.|across the river.|at the market.",
)


class Transcript(NamedTuple):
    seconds: float
    text: str  # of all the clips, in order
    tokens: int  # less the one that ends each clip


class FasterWhisper(Peer):
    def transcribe(self, settings: dict[str, Any]) -> Transcript:
        transcript = Transcript(**self.run(settings))
        print(f"  {self.name} with {settings}: {transcript.seconds:.2f} s", file=sys.stderr)
        return transcript

    def time(self, settings: dict[str, Any]) -> float:
        return self.transcribe(settings).seconds


def spoken_clips(clips: int) -> Path:
    """A folder of clips of about 20 s, each with its words beside it."""
    folder, rng = SCRATCH / f"speech-{clips}", random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(clips):
        text = " ".join(rng.choice(part.split("|")) for _ in range(4) for part in SENTENCE_PARTS)
        subprocess.run(["espeak-ng", "-w", folder / f"{number:03}.wav", text], check=True)
        (folder / f"{number:03}.txt").write_text(text)
    return folder


def word_error_rate(truth: str, heard: str) -> float:
    """The words substituted, lost and added, for each true word. Case and punctuation do not count."""
    wanted, found = (re.findall(r"\w+", text.lower()) for text in (truth, heard))
    edits = list(range(len(found) + 1))
    for word in wanted:
        before, edits = edits, [edits[0] + 1]
        for at, other in enumerate(found):
            edits.append(min(before[at] + (word != other), before[at + 1] + 1, edits[at] + 1))
    return edits[-1] / len(wanted)


def transcribe(files: list[str], model: str, precision: str) -> Transcript:
    """The whole call is timed, from its options to a closed table."""
    with tempfile.TemporaryDirectory() as folder:
        options = ["hardware=cpu", f"model.precision={precision}", "media.language=en", f"output.path={folder}"]
        start = time.perf_counter()
        rows = [{"audio": file} for file in files]
        result = pipeline.run(rows, options, model=model, max_tokens=MOST_TOKENS, progress=False)
        seconds = time.perf_counter() - start
        if errors := result.table["error"].drop_null().to_pylist():
            sys.exit(errors[0])
        text = " ".join(result.table["generated_text"].to_pylist())
        return Transcript(seconds, text, result.metrics["generated_tokens"] - len(files))


def ours(files: list[str], model: str, precision: str) -> Transcript:
    with ProcessPoolExecutor(1, get_context("spawn")) as process:  # or it would find the clips in its cache
        process.submit(transcribe, [str(WARM_UP)], model, precision).result()
        transcript = process.submit(transcribe, files, model, precision).result()
    print(f"  prefold:{precision}: {transcript.seconds:.2f} s", file=sys.stderr)
    return transcript


def at_its_best(folder: Path, files: list[str], model: str, python: str) -> tuple[str, Callable[[], Transcript]]:
    """The peer's name with its best settings, and a run with them. Its batches go across files."""
    job = {"model": model, "variant": "int8", "hardware": "cpu", "prompts": files, "tokens": MOST_TOKENS}
    job |= {"scratch": str(SCRATCH), "warm_up": str(WARM_UP), "threads": usable_cores()}
    candidates = [
        {"workers": workers, "rows_in_flight": size}
        for workers in sorted({1, usable_cores()})
        for size in sorted({min(size, -(-len(files) // workers)) for size in (1, 3, 16)})
    ]
    peer = FasterWhisper("faster_whisper", job, python)
    settings = peer.best_settings(candidates, Workload(folder, MOST_TOKENS))
    return f"faster_whisper:int8 {json.dumps(settings)}", partial(peer.transcribe, settings)


def print_table(runs: dict[str, list[Transcript]], truth: str) -> None:
    """The last contender is the measure of the others."""
    *_, last = runs.values()
    print("\n| | Seconds | Times as fast | Tokens | Word error rate |\n|---|--:|--:|--:|--:|")
    for name, own in runs.items():
        seconds, errors = median(run.seconds for run in own), word_error_rate(truth, own[0].text)
        ratio = median(run.seconds for run in last) / seconds
        print(f"| {name} | {seconds:.2f} | {ratio:.2f} | {own[0].tokens} | {errors:.1%} |")
    if any(abs(own[0].tokens - last[0].tokens) > TOKEN_TOLERANCE * last[0].tokens for own in runs.values()):
        sys.exit("The counts of tokens are far apart, so they did not do the same work.")


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--folder", type=Path, help="English NAME.wav of up to 30 s, each with its words in NAME.txt")
    source.add_argument("--clips", type=count, default=12, help="how many to make with espeak-ng")
    parser.add_argument("--model", default=MODEL, help="a Whisper: a hub id or a folder")
    parser.add_argument("--precisions", nargs="+", choices=["full", "int16", "int8", "int4"], default=["int8", "full"])
    parser.add_argument("--peer-python", help="the interpreter of an environment with faster-whisper and transformers")
    parser.add_argument("--rounds", type=count, default=3)
    arguments = parser.parse_args()
    folder = arguments.folder.resolve() if arguments.folder else spoken_clips(arguments.clips)
    clips = sorted(folder.glob("*.wav"))
    if not clips or not all(clip.with_suffix(".txt").is_file() for clip in clips):
        parser.error(f"{folder} needs files NAME.wav, each with its words in NAME.txt")

    files, model = list(map(str, clips)), arguments.model
    contenders: dict[str, Callable[[], Transcript]] = {
        f"prefold:{precision}": partial(ours, files, model, precision) for precision in arguments.precisions
    }
    if arguments.peer_python:
        contenders.update([at_its_best(folder, files, model, arguments.peer_python)])
    rounds = [{name: run() for name, run in contenders.items()} for _ in range(arguments.rounds)]
    truth = " ".join(clip.with_suffix(".txt").read_text() for clip in clips)
    print_table({name: [runs[name] for runs in rounds] for name in contenders}, truth)


if __name__ == "__main__":
    try:
        main()
    except PeerFailed as failure:
        sys.exit(str(failure))
