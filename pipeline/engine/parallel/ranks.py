"""The checks that tensor and expert parallelism share, and the device that each rank gets."""

from dataclasses import replace

import torch

from pipeline.core import machine
from pipeline.core.options import CacheOptions, Options
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture


def check_ranks(option: str, options: Options, architecture: Architecture, obstacles: dict[str, object]) -> None:
    """Refuse what neither kind of parallelism supports, and any of this `option`'s `obstacles` that is true."""
    hardware, cache = options.hardware, options.cache
    if hardware.tensor_parallel > 1 and hardware.expert_parallel > 1:
        raise Refusal("hardware.tensor_parallel and hardware.expert_parallel do not work together. Leave one out.")
    obstacles = {
        "a model on the general route": architecture.is_fallback,
        "an encoder-decoder model, such as Whisper": architecture.encoder_positions,
        "a text encoder": architecture.is_bidirectional,
        **obstacles,
        "cache.storage or cache.host_size": cache.storage or cache.host_size,
        "cache.write_policy": cache.write_policy != CacheOptions().write_policy,
    }
    if obstacle := next(filter(obstacles.get, obstacles), None):
        raise Refusal(f"{option} does not work with {obstacle}. Leave one out.")


def check_gpus(option: str, options: Options) -> None:
    ranks = options.hardware.ranks
    if options.hardware.device != "cpu" and (found := torch.cuda.device_count() - _first_gpu(options)) < ranks:
        raise Refusal(f"{option}={ranks} needs that many GPUs, and there are {found}, counting from hardware.device.")


def rank_options(options: Options, rank: int) -> Options:
    hardware = options.hardware
    if hardware.device != "cpu":
        return replace(options, hardware=replace(hardware, device=f"cuda:{_first_gpu(options) + rank}"))
    threads = max((hardware.threads or machine.usable_cores()) // hardware.ranks, 1)
    return replace(options, hardware=replace(hardware, threads=threads))


def _first_gpu(options: Options) -> int:
    return int((options.hardware.device or "").partition(":")[2] or 0)
