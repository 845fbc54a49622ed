"""Resizes images on the device. It sums integers, so it matches the host exactly, even under TF32 or autocast."""

from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from pipeline.backends.resampling import KERNELS, Size, is_vertical_first, resize_on_host, taps
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.trials import Trials

MAX_PIXELS, MAX_SIDE = 2**25, 2**14  # of one picture
BAND_PRODUCTS = 2**25  # that are made at once. Each takes five bytes
WORKING_BYTES = 2**29  # for the largest picture, the results of its two passes, and a band
TRIAL_SIZES = [((37, 90), (64, 23)), ((90, 37), (23, 64)), ((61, 83), (20, 31))]


class TorchPictures:
    def __init__(self, xp: TorchArrays, trials: Trials, active: Callable[[], AbstractContextManager[None]]) -> None:
        self.working_bytes = 0  # until a model wants pictures resized
        self._xp, self._trials, self._active = xp, trials, active
        self._pins = xp.device.type == "cuda"

    def start(self, filter_name: str) -> bool:
        if filter_name not in KERNELS:
            return False
        with self._active():
            passes = self._trials.passes("picture resizing", filter_name, lambda: self._agrees(filter_name))
        self.working_bytes = WORKING_BYTES if passes else 0
        return passes

    def has_room_for(self, size: Size) -> bool:
        return size[0] * size[1] <= MAX_PIXELS and max(size) <= MAX_SIDE

    def stage(self, picture: Image) -> Tensor:
        with self._active():
            staged = self._empty_on_host((picture.height, picture.width, 3))
        staged.numpy()[:] = np.asarray(picture)
        return staged

    def upload(self, tensor: Tensor) -> Tensor:
        if tensor.is_cpu and self._pins:
            with suppress(RuntimeError):  # the host can pin no more, so this upload will wait
                tensor = tensor.pin_memory()  # which copies nothing that is staged
        return tensor.to(self._xp.device, non_blocking=True)

    def resize(self, pixels: Tensor, size: Size, filter_name: str) -> Tensor:
        old = pixels.shape[0], pixels.shape[1]
        for axis in (0, 1) if is_vertical_first(old, size, filter_name) else (1, 0):
            if size[axis] != old[axis]:
                pixels = self._with_height(pixels.transpose(0, axis), size[axis], filter_name).transpose(0, axis)
        return pixels

    def _empty_on_host(self, shape: tuple[int, ...]) -> Tensor:
        """Bytes in pinned memory, or in ordinary memory if the host can pin no more."""
        with suppress(RuntimeError):
            return torch.empty(shape, dtype=torch.uint8, pin_memory=self._pins)
        return torch.empty(shape, dtype=torch.uint8)

    def _with_height(self, pixels: Tensor, height: int, filter_name: str) -> Tensor:
        """One pass, over a band of columns at a time."""
        table, bits = taps(len(pixels), height, filter_name)
        places, weights = self._xp.upload(table)
        result = pixels.new_empty(height, *pixels.shape[1:])
        columns = max(BAND_PRODUCTS // (3 * places.numel()), 1)
        for band, target in zip(pixels.split(columns, 1), result.split(columns, 1), strict=True):
            rows = band.contiguous().flatten(1).index_select(0, places.flatten()).unflatten(0, places.shape)
            sums = (rows * weights[..., None]).sum(1, dtype=torch.int32)
            target.copy_(sums.add_(1 << bits - 1).bitwise_right_shift_(bits).clamp_(0, 255).view(target.shape))
        return result

    def _agrees(self, filter_name: str) -> bool:
        def is_equal(old: Size, new: Size) -> bool:
            pixels = torch.randint(256, (*old, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
            found = self.resize(self.upload(pixels), new, filter_name)
            return torch.equal(found.cpu(), resize_on_host(pixels, new, filter_name))

        return all(is_equal(*sizes) for sizes in TRIAL_SIZES)
