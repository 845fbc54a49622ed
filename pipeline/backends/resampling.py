"""Resizes a uint8 image on the host, and gives the same filter as integer tables for a device to match exactly.

A resize is two passes, one along each axis, and each rounds to bytes.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import PIL
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from torch.nn.functional import interpolate

Size = tuple[int, int]  # height and width
Floats = NDArray[np.float64]

TORCH_BILINEAR = "torch bilinear"  # as in torchvision. Any other filter is Pillow's, by its name in lower case
PILLOW_VERSION = tuple(map(int, PIL.__version__.split(".")[:2]))
WEIGHT_BITS = 22  # after the point. Times a byte, that leaves room in 32 bits for a sign and an overshoot


class Kernel(NamedTuple):
    radius: int
    weight: Callable[[Floats], Floats]  # at a distance within the radius


def _cubic(x: Floats) -> Floats:
    return np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, (((x - 5) * x + 8) * x - 4) * -0.5)


KERNELS = {
    "bilinear": Kernel(1, lambda x: 1 - x),
    TORCH_BILINEAR: Kernel(1, lambda x: 1 - x),
    "bicubic": Kernel(2, _cubic),
    "lanczos": Kernel(3, lambda x: np.sinc(x) * np.sinc(x / 3)),
}


def resize_on_host(pixels: Tensor, size: Size, filter_name: str) -> Tensor:
    """`pixels` are bytes of shape [height, width, 3], as is the result."""
    if filter_name == TORCH_BILINEAR:
        resized: Tensor = interpolate(pixels[None].permute(0, 3, 1, 2), size, mode="bilinear", antialias=True)
        return resized[0].permute(1, 2, 0)
    picture = Image.fromarray(pixels.numpy()).resize(size[::-1], Image.Resampling[filter_name.upper()])
    return torch.from_numpy(np.array(picture))


def is_vertical_first(old: Size, new: Size, filter_name: str) -> bool:
    """Whether the vertical pass comes first, which affects the rounding. Pillow has changed its rule twice."""
    if filter_name == TORCH_BILINEAR or PILLOW_VERSION < (12, 2) or new[0] >= old[0]:
        return False
    if PILLOW_VERSION < (13, 0):
        return old[0] > 100 * old[1]
    return old[0] - new[0] > 2 * (old[1] - new[1])


@lru_cache(maxsize=64)
def taps(old: int, new: int, filter_name: str) -> tuple[NDArray[np.int32], int]:
    """The filter of one pass from `old` pixels to `new`, and the number of fractional bits in its weights.

    The array is [2, new, taps]: which old pixels each new one sums, and their weights.
    """
    kernel, scale = KERNELS[filter_name], old / new
    stretch = max(scale, 1.0)  # a shrinking filter is widened, against aliasing
    centres, reach = (np.arange(new)[:, None] + 0.5) * scale, kernel.radius * stretch
    first, end = (np.clip(centres + side + 0.5, 0, old).astype(np.int64) for side in (-reach, reach))
    places = first + np.arange((end - first).max())
    distances = np.abs((places - centres + 0.5) * (1 / stretch))
    weights = np.where((places < end) & (distances < kernel.radius), kernel.weight(distances), 0)
    weights /= weights.cumsum(1)[:, -1:]  # not `sum`, which adds in another order than the host

    bits = WEIGHT_BITS
    if filter_name == TORCH_BILINEAR:  # its weights must fit 16 bits
        bits = max(count for count in range(bits + 1) if weights.max() * 2**count + 0.5 < 2**15)
    rounded = np.trunc(weights * 2**bits + np.copysign(0.5, weights))
    return np.stack([np.minimum(places, old - 1), rounded]).astype(np.int32), bits
