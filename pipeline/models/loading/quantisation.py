"""Recognises quantised checkpoints, and the format of each of their matrices. So far these are MLX's."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# Formats by their bits and block size. The affine one has float scales and offsets, and the others 8-bit scales.
MLX_AFFINE = {(bits, size): "mlx_affine" for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128)}
MLX_FLOAT = {(4, 16): "mlx_nvfp4", (4, 32): "mlx_mxfp4", (8, 32): "mlx_mxfp8"}


class Quantisation(NamedTuple):
    """A kind of quantised checkpoint."""

    maker: str
    formats: frozenset[str]  # those that its matrices may have. A backend must run them all
    hardware: str  # to suggest when it does not


MLX = Quantisation("MLX", frozenset([*MLX_AFFINE.values(), *MLX_FLOAT.values()]), "metal or mlx")


def is_quantised(config: Any) -> bool:
    return any(getattr(config, key, None) for key in ("quantization", "quantization_config"))


def known_quantisation(config: Any) -> Quantisation | None:
    return MLX if getattr(config, "quantization", None) else None


def mlx_format(codes: Tensor, scales: Tensor, rows: int, inputs: int, has_offsets: bool) -> tuple[str, int, int] | None:
    """A matrix's format, bits and block size. They may differ within a checkpoint, and the shapes tell which it is."""
    for (bits, size), name in (MLX_AFFINE if has_offsets else MLX_FLOAT).items():
        shapes = (rows, inputs * bits / 32), (rows, inputs / size)
        if codes.dtype == torch.uint32 and (codes.shape, scales.shape) == shapes:
            return name, bits, size
    return None
