"""transformers' own Llama 4 image processor, with torch in place of the three torchvision calls that it makes."""

import runpy
import sys
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
from transformers.image_utils import SizeDict


class _Backend:
    def __init__(self):
        pass

    def resize(self, images, size, resample):
        shape = int(size.height), int(size.width)
        return torch.nn.functional.interpolate(images, shape, mode="bilinear", antialias=True)

    def normalize(self, images, mean, std):
        mean, std = (torch.tensor(values, dtype=images.dtype)[:, None, None] for values in (mean, std))
        return (images - mean) / std


@cache
def _processor():
    functional = SimpleNamespace(
        pad=lambda x, padding, fill: torch.nn.functional.pad(x, [0, padding[2], 0, padding[3]])
    )
    modules = dict.fromkeys(
        ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"], SimpleNamespace(functional=functional)
    )
    with (
        patch("transformers.image_processing_backends.TorchvisionBackend", _Backend),
        patch("transformers.utils.auto_docstring", lambda target: target),
        patch.dict(sys.modules, modules),
    ):
        return runpy.run_module("transformers.models.llama4.image_processing_llama4")["Llama4ImageProcessor"]()


def tiles_of(pictures, side, most):
    images = [torch.from_numpy(np.array(picture)).permute(2, 0, 1).contiguous() for picture in pictures]
    size, half = SizeDict(height=side, width=side), [0.5] * 3
    return _processor()._preprocess(images, True, size, 2, True, 1 / 255, True, half, half, most, False, True, "pt")
