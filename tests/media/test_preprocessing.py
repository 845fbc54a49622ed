"""Each family's pixels, from the host and from a device, against those of transformers' processors."""

import json
import shutil
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.backends.torch import pictures as device_module
from pipeline.backends.torch.backend import TorchBackend
from pipeline.backends.torch.pictures import TorchPictures
from pipeline.core.options import MediaOptions, ModelOptions
from pipeline.media.item import Item
from pipeline.media.source import Source
from pipeline.models import preprocessor
from pipeline.models.families import pictures as host_module
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.preprocessor import Preprocessor
from tests.support.hardware import TORCH_DEVICES, only, pictures_on
from tests.support.jobs import steady
from tests.support.llama4_tiles import tiles_of
from tests.support.media_rows import Clip, error_of, row_of

SIZES = [(48, 32), (33, 97), (1, 1), (3, 3), (2, 5), (380, 2), (3, 500), (211, 157), (32, 32), (64, 33)]
BOUND = 1e-3


def speckles(size, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (size[1], size[0], 3), np.uint8))


def _tiles(family, pictures, kind):
    frames = {"do_image_splitting": False, "size": family._processor.max_image_size} if kind == "video" else {}
    return family._processor(pictures, return_tensors="pt", **frames)["pixel_values"]


def _whole(family, pictures, kind):
    return family._processor(pictures, return_tensors="pt")["pixel_values"]


def _llama4(family, pictures, kind):
    return tiles_of(pictures, 32, 6 if family.options.split_images else 1)["pixel_values"]


def _gemma4(family, pictures, kind):
    found = family._processor(pictures, max_soft_tokens=70 if kind == "video" else 140, return_tensors="pt")
    return found["pixel_values"][(found["image_position_ids"] >= 0).all(-1)]


def _qwen(family, pictures, kind):
    """The processor repeats a picture in time. A clip's patch has two frames in those places."""
    if kind == "image":
        return _whole(family, pictures, kind)
    size = family._size(item_of(pictures, kind))[::-1]
    frames = [frame.resize(size, Image.Resampling.BICUBIC) for frame in [*pictures, pictures[-1]]]
    patches = family._processor(frames, do_resize=False, return_tensors="pt")["pixel_values"]
    return patches.view(2, 2, -1, 3, 2, 16)[..., 0, :].permute(0, 2, 3, 1, 4)


REFERENCES = {
    "smolvlm": _tiles,
    "smolvlm tiles": _tiles,
    "janus": _whole,
    "gemma3": _whole,
    "llama4": _llama4,
    "llama4 tiles": _llama4,
    "gemma4": _gemma4,
    "gemma4_unified": _gemma4,
    "qwen2_5_vl": _qwen,
    "qwen3_vl": _qwen,
}


@cache
def family_at(path, split=False):
    return Checkpoint(ModelOptions(str(path)), MediaOptions(split_images=split)).media


def item_of(pictures, kind):
    frames = tuple(range(len(pictures))) if kind == "video" else ()
    return Item(Source(kind), kind, "", *pictures[0].size, frames)


def cases_of(family):
    yield from (([speckles(size)], "image") for size in SIZES)
    if "video" in family.accepted_media.kinds:
        yield from (([speckles(size, seed) for seed in range(3)], "video") for size in [(71, 45), (5, 9)])


def prepared(family, pictures, kind, device):
    loader = SimpleNamespace(pictures=lambda _: iter(pictures))
    return list(Preprocessor(family, loader, device).prepare(item_of(pictures, kind)))


def pixels_of(calls):
    return torch.cat([torch.as_tensor(next(iter(call.values()))).cpu().flatten() for call in calls])


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("name", REFERENCES)
def test_the_host_and_the_device_give_the_processors_bits(multimodal, name, device):
    family, device = family_at(multimodal(name.split()[0]), "tiles" in name), pictures_on(device)
    for pictures, kind in cases_of(family):
        on_host, on_device = (prepared(family, pictures, kind, place) for place in (None, device))
        assert torch.equal(pixels_of(on_host), REFERENCES[name](family, pictures, kind).float().flatten())
        for arrays, tensors in zip(on_host, on_device, strict=True):
            assert arrays.keys() == tensors.keys()
            assert all(torch.equal(torch.from_numpy(arrays[key]), tensors[key].cpu()) for key in arrays)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("smolvlm tiles", {"size": {"longest_edge": 75}, "resample": 2, "image_std": [0.2, 0.3, 0.4]}),
        ("smolvlm tiles", {"do_resize": False, "do_normalize": False}),
        ("smolvlm", {"size": {"height": 20, "width": 50}, "do_rescale": False}),
        ("janus", {"do_pad": False, "rescale_factor": 0.01}),
        ("gemma3", {"resample": 0}),
    ],
)
def test_a_checkpoints_own_settings_are_followed(multimodal, tmp_path, name, settings):
    path = shutil.copytree(multimodal(name.split()[0]), tmp_path / "model")
    file = path / "preprocessor_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    family, device = family_at(path, "tiles" in name), pictures_on("cpu")
    for pictures in ([speckles(size)] for size in SIZES):
        expected = REFERENCES[name](family, pictures, "image").float().flatten()
        assert torch.equal(pixels_of(prepared(family, pictures, "image", device)), expected)


@pytest.mark.parametrize("name", REFERENCES)
def test_nothing_reads_a_pixel_back(multimodal, monkeypatch, name):
    """The meta device has no values, so whatever would wait for one fails."""
    monkeypatch.setattr(TorchPictures, "start", lambda *_: True)
    family = family_at(multimodal(name.split()[0]), "tiles" in name)
    calls = prepared(family, [speckles((70, 41))], "image", pictures_on("meta"))
    assert {tensor.device.type for call in calls for tensor in call.values()} == {"meta"}


@pytest.mark.cuda
@pytest.mark.parametrize("name", REFERENCES)
def test_nothing_waits_for_a_gpu(multimodal, name):
    family, device = family_at(multimodal(name.split()[0]), "tiles" in name), pictures_on("cuda")
    assert device.start(family.filter_name)
    torch.cuda.set_sync_debug_mode("error")
    try:
        calls = prepared(family, [speckles((70, 41))], "image", device)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(tensor.is_cuda for call in calls for tensor in call.values())


def test_what_is_too_large_for_the_device_stays_on_the_host(multimodal, monkeypatch):
    monkeypatch.setattr(device_module, "MAX_PIXELS", 400)
    monkeypatch.setattr(device_module, "MAX_SIDE", 50)
    monkeypatch.setattr(preprocessor, "MAX_STAGED_PIXELS", 800)
    family, device = family_at(multimodal("smolvlm")), pictures_on("cpu")

    def is_on_device(size, frames=0):
        calls = prepared(family, [speckles(size)] * max(frames, 1), "video" if frames else "image", device)
        return isinstance(calls[0]["pixels"], torch.Tensor)

    assert all([is_on_device((20, 20)), is_on_device((50, 1)), is_on_device((20, 20), frames=2)])
    assert not any([is_on_device((21, 20)), is_on_device((1, 51)), is_on_device((20, 20), frames=3)])


def test_a_host_that_can_pin_no_more_gives_the_same_pixels(multimodal, monkeypatch):
    family, device, pictures = family_at(multimodal("smolvlm")), pictures_on("cpu"), [speckles((70, 41))]
    expected, empty = pixels_of(prepared(family, pictures, "image", device)), torch.empty

    def refuse(*_):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(device, "_pins", True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", refuse)
    monkeypatch.setattr(
        torch, "empty", lambda *size, pin_memory=False, **rest: refuse() if pin_memory else empty(*size, **rest)
    )
    assert torch.equal(pixels_of(prepared(family, pictures, "image", device)), expected)


CONTENTS = [[speckles((211, 157)), speckles((3, 3)), "?"], [speckles((3, 90)), Clip(3), "?"]]


def answers(run, hardware, path):
    settings = f"model={path}", "sampling.logprobs=5", *hardware.overrides()
    return run(list(map(row_of, CONTENTS)), *settings).table


def largest_error(table, path):
    return max(error_of(row, path, content) for row, content in zip(table.to_pylist(), CONTENTS, strict=True))


@only("torch", "cuda")
def test_a_job_resizes_on_the_device_or_warns_and_answers_alike(run, hardware, multimodal, monkeypatch, caplog):
    path = multimodal("smolvlm")
    with monkeypatch.context() as patch:
        patch.setattr(host_module, "resize_on_host", None)
        on_device = answers(run, hardware, path)
    assert largest_error(on_device, path) < BOUND
    assert "picture resizing" not in caplog.text

    monkeypatch.setattr(TorchPictures, "_with_height", None)
    assert steady(answers(run, hardware, path)) == steady(on_device)
    assert "Warning: picture resizing cannot run" in caplog.text


@only("torch")
def test_the_bound_catches_another_filter_on_the_device(run, hardware, multimodal, monkeypatch):
    taps = device_module.taps
    monkeypatch.setattr(device_module, "taps", lambda old, new, _: taps(old, new, "bicubic"))
    monkeypatch.setattr(TorchPictures, "_agrees", lambda *_: True)
    assert largest_error(answers(run, hardware, multimodal("smolvlm")), multimodal("smolvlm")) > 10 * BOUND


@only("torch")
def test_the_cache_leaves_room_for_a_picture(run, hardware, multimodal, monkeypatch):
    budgets, budget = [], TorchBackend.cache_budget

    def as_on_a_gpu(backend, _):
        with monkeypatch.context() as patch:
            patch.setattr(backend, "_on_gpu", True)
            budgets.append(budget(backend, lambda: None))
        return budgets[-1]

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (device_module.WORKING_BYTES + 10**8, 2**40))
    monkeypatch.setattr(TorchBackend, "cache_budget", as_on_a_gpu)
    answers(run, hardware, multimodal("smolvlm"))
    assert budgets == [10**7]  # hardware.memory_share is 0.1

    job = f"model={multimodal('smolvlm')}", *hardware.overrides()
    run([{"text": "Hello"}], *job)
    run([{"messages": [{"role": "user", "content": "Hello"}]}], *job, "media.enabled=false")
    assert budgets[1:] == [(device_module.WORKING_BYTES + 10**8) // 10] * 2  # these jobs can have no pictures
