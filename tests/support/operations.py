"""Inputs for a backend's operations, and the distance of its results from torch's."""

from array import array

import torch

from pipeline.backends.bridge import to_mlx, to_numpy, to_torch
from pipeline.backends.select import open_backend
from pipeline.config.validate import validate
from pipeline.core.step import Step
from tests.support.engines import merged
from tests.support.hardware import MLX, TORCH


def backend_on(hardware, layers=(), dtype="float32", **groups):
    return open_backend(validate(merged(hardware.groups(dtype), groups)), layers)


def given(hardware, tensor, dtype="float32"):
    tensor = tensor.to(getattr(torch, dtype), copy=True)
    if hardware.name in TORCH:
        return tensor.to("cuda" if "cuda" in hardware.name else "cpu")
    return (to_mlx if hardware.name in MLX else to_numpy)(tensor)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + sum(shape)))


def distance(found, expected):
    return (to_torch(found).cpu().float() - expected).abs().max().item()


def one_row(tokens, **fields):
    places = array("i", range(tokens))
    return Step(tokens, places, places, places, array("i", [0] * tokens), array("i", [0]), **fields)
