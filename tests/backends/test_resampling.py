"""Resizing on the device gives the host's bytes, with no wait and in bounded memory."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.backends import resampling
from pipeline.backends.resampling import KERNELS, resize_on_host
from pipeline.backends.torch import pictures as module
from tests.support.hardware import TORCH_DEVICES, pictures_on

EDGES = [((1, 1), (9, 5)), ((7, 5), (1, 1)), ((1, 900), (8, 8)), ((900, 2), (8, 8)), ((31, 17), (31, 40))]
EDGES += [((31, 17), (8, 17)), ((2000, 3), (1, 3)), ((64, 48), (32, 32)), ((64, 47), (32, 32))]


def wrong_sizes(pictures, filter_name):
    """On noise, and on black and white, where a filter overshoots."""
    random, wrong = np.random.default_rng(0), []
    drawn = np.exp(random.uniform(0, 5, (40, 2, 2))).astype(int).tolist()
    for number, (old, new) in enumerate([*EDGES, *(map(tuple, pair) for pair in drawn)]):
        pixels = torch.from_numpy(random.integers(0, 256, (*old, 3), np.uint8))
        pixels = pixels // 128 * 255 if number % 3 == 2 else pixels
        found = pictures.resize(pictures.upload(pixels), new, filter_name)
        if not torch.equal(found.cpu(), resize_on_host(pixels, new, filter_name)):
            wrong.append((old, new))
    return wrong


@pytest.mark.parametrize("device", TORCH_DEVICES)
@pytest.mark.parametrize("filter_name", KERNELS)
def test_every_byte_is_the_hosts(device, filter_name):
    pictures = pictures_on(device)
    assert pictures.start(filter_name)
    assert wrong_sizes(pictures, filter_name) == []


@pytest.mark.parametrize("device", TORCH_DEVICES)
def test_neither_bands_nor_autocast_change_a_byte(device, monkeypatch):
    monkeypatch.setattr(module, "BAND_PRODUCTS", 5000)
    with torch.autocast(device, torch.bfloat16):
        assert wrong_sizes(pictures_on(device), "lanczos") == []


@pytest.mark.parametrize(
    ("name", "broken"),
    [
        ("is_vertical_first", lambda *given: not resampling.is_vertical_first(*given)),
        ("taps", lambda old, new, _: resampling.taps(old, new, "lanczos")),
    ],
)
def test_the_trial_drops_a_resize_that_differs(name, broken, monkeypatch, caplog):
    monkeypatch.setattr(module, name, broken)
    pictures = pictures_on("cpu")
    assert wrong_sizes(pictures, "bicubic")
    assert (pictures.start("bicubic"), pictures.working_bytes) == (False, 0)
    assert "picture resizing cannot run: its answers differ" in caplog.text


def test_another_filter_is_left_to_the_host(caplog):
    assert not pictures_on("cpu").start("nearest")
    assert not caplog.text


class PeakMemory(TorchDispatchMode):
    """The most bytes that the results of operators have held at once."""

    def __init__(self):
        super().__init__()
        self.peak, self._sizes = 0, {}

    def __torch_dispatch__(self, operator, types, arguments=(), named=None):
        result = operator(*arguments, **(named or {}))
        if isinstance(result, torch.Tensor):
            storage = result.untyped_storage()
            self._sizes[StorageWeakRef(storage)] = storage.nbytes()
        self._sizes = {storage: size for storage, size in self._sizes.items() if not storage.expired()}
        self.peak = max(self.peak, sum(self._sizes.values()))
        return result


@pytest.mark.parametrize(("old", "new"), [((5792, 5792), (4096, 4096)), ((2048, 16384), (896, 896))])
def test_the_largest_picture_fits_the_room_that_is_left_for_it(old, new):
    pictures = pictures_on("meta")
    assert pictures.has_room_for(old) and not pictures.has_room_for((old[0] + 2, old[1]))
    with PeakMemory() as memory:
        pictures.resize(torch.empty(*old, 3, dtype=torch.uint8, device="meta"), new, "lanczos")
    assert module.WORKING_BYTES / 2 < memory.peak < module.WORKING_BYTES
