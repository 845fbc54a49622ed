"""Times faster-whisper on the job given as JSON on standard input, and prints the result as JSON."""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from faster_whisper import BatchedInferencePipeline, WhisperModel, decode_audio

RATE, WINDOW_SECONDS = 16_000, 30
GREEDY = {"language": "en", "beam_size": 1, "temperature": 0, "without_timestamps": True}


def converted(model: str, scratch: str) -> str:
    folder = Path(scratch, "ctranslate2", model.strip("/").replace("/", "--"))
    if not (folder / "tokenizer.json").exists():  # the last file that the converter writes
        from ctranslate2.converters import TransformersConverter  # it loads torch, which is not wanted in a timed run

        copied = ["preprocessor_config.json", "tokenizer.json"]
        TransformersConverter(model, copy_files=copied).convert(str(folder), force=True)
    return str(folder)


def transcribe(model: Any, files: list[str]) -> list[Any]:
    """The segments of these files. Its batches lie within one recording, so the files are joined and then marked."""
    clips = [decode_audio(file, RATE) for file in files]
    if max(map(len, clips)) > WINDOW_SECONDS * RATE:
        sys.exit(f"A clip is longer than {WINDOW_SECONDS} s, and a batch would lose the rest of it.")
    if len(clips) == 1:
        return list(model.transcribe(clips[0], **GREEDY)[0])
    edges = pairwise(accumulate(map(len, clips), initial=0))
    marks = [{"start": start / RATE, "end": end / RATE} for start, end in edges]
    batched = BatchedInferencePipeline(model)
    return list(batched.transcribe(np.concatenate(clips), clip_timestamps=marks, batch_size=len(clips), **GREEDY)[0])


def main(job: dict[str, Any]) -> None:
    files, size, workers = job["prompts"], job["rows_in_flight"], job["workers"]
    threads = {"cpu_threads": job["threads"] // workers, "num_workers": workers}
    model = WhisperModel(converted(job["model"], job["scratch"]), "cpu", compute_type=job["variant"], **threads)
    with ThreadPoolExecutor(workers) as pool:
        list(pool.map(partial(transcribe, model), [[job["warm_up"]]] * workers))
        start = time.perf_counter()
        batches = pool.map(partial(transcribe, model), [files[at : at + size] for at in range(0, len(files), size)])
        segments = [segment for batch in batches for segment in batch]
        seconds = time.perf_counter() - start
    text, tokens = " ".join(segment.text for segment in segments), sum(len(segment.tokens) for segment in segments)
    print(json.dumps({"seconds": seconds, "text": text, "tokens": tokens}))


if __name__ == "__main__":
    main(json.load(sys.stdin))
