"""How the kernels that are bound by memory cut rows into tiles."""

from typing import NamedTuple

import triton
from torch import Tensor

TILE_NUMBERS = 2048  # narrow rows share a program up to this
WARP_NUMBERS = 512  # 16 for each thread, which is two wide loads of 16-bit numbers
MAX_WARPS = 16


class RowTile(NamedTuple):
    height: int
    width: int
    warps: int


def row_tile(size: int) -> RowTile:
    """A tile of whole rows of `size` numbers."""
    width = triton.next_power_of_2(size)
    height = max(1, TILE_NUMBERS // width)
    return RowTile(height, width, min(height * width // WARP_NUMBERS, MAX_WARPS))


def strided_rows(x: Tensor) -> Tensor:
    """The rows may lie apart, as some columns of a wider array do, but each is in one piece."""
    return x if x.stride(1) == 1 else x.contiguous()
