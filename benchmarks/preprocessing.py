"""Measures the host's processor time for a SmolVLM picture, when the host preprocesses it and when a device does."""

import io
import random
import time
from argparse import ArgumentParser
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from statistics import median

import torch
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from benchmarks.media import MODEL
from benchmarks.workloads import count
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.pictures import TorchPictures
from pipeline.backends.torch.trials import Trials
from pipeline.core.options import MediaOptions, ModelOptions
from pipeline.media.loader import MediaLoader
from pipeline.media.source import Source
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.preprocessor import Preprocessor

SIZES = (640, 480), (1920, 1080), (4000, 3000)
COLUMNS = "Picture", "Tiles", "transformers' processor", "On the host", "For a device", "Launching"


def jpeg(size: tuple[int, int]) -> bytes:
    """Smooth noise, in a file about as large as a photograph's."""
    small = size[0] // 8, size[1] // 8
    noise = Image.frombytes("RGB", small, random.Random(0).randbytes(small[0] * small[1] * 3))
    noise.resize(size).save(file := io.BytesIO(), "JPEG", quality=90)
    return file.getvalue()


def milliseconds(work: Callable[[], object]) -> float:
    start = time.thread_time()
    work()
    return 1000 * (time.thread_time() - start)


def measure(model: str, size: tuple[int, int], split: bool, device: torch.device, rounds: int) -> list[str]:
    """Every figure but the last includes decoding. The last is the engine's thread's, and needs a GPU."""
    options = MediaOptions(split_images=split)
    family = Checkpoint(ModelOptions(model), options).media
    assert family
    processor = Idefics3ImageProcessorPil.from_pretrained(family.folder, do_image_splitting=split)
    loader = MediaLoader(options, "", family.accepted_media)
    ((item,),) = loader.measure([Source("image", data=jpeg(size))])
    on_device = Preprocessor(family, loader, TorchPictures(TorchArrays(device), Trials(device), nullcontext))

    def one_round() -> list[float]:
        times = [
            milliseconds(lambda: processor(list(loader.pictures(item)), return_tensors="np")),
            milliseconds(lambda: family.prepare(item, loader)),
            milliseconds(lambda: on_device.prepare(item)),
        ]
        return [*times, milliseconds(partial(list, on_device.prepare(item)))] if device.type == "cuda" else times

    figures = [f"{median(times):.1f}" for times in zip(*(one_round() for _ in range(rounds)), strict=True)]
    tiles = len(family.prepare(item, loader))
    return ["{} x {}".format(*size), str(tiles), *figures, "Not run"][: len(COLUMNS)]


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="a SmolVLM: a hub id or a folder")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="a GPU adds the last column")
    parser.add_argument("--rounds", type=count, default=7)
    arguments = parser.parse_args()
    torch.set_num_threads(1)  # so that this thread's clock sees all the work
    print(f"Milliseconds of the thread's processor time\n\n| {' | '.join(COLUMNS)} |\n|---|{'--:|' * 5}")
    for size, split in product(SIZES, (False, True)):
        cells = measure(arguments.model, size, split, torch.device(arguments.device), arguments.rounds)
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
