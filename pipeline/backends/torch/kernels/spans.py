"""Finds a program's rows in a grouped product, where only the device knows how many rows each matrix has."""

import triton
import triton.language as tl


@triton.jit
def find_tile(spans, number, count: tl.constexpr, padded: tl.constexpr, height: tl.constexpr):
    """The matrix of this tile of rows, its first row, and the end of its span. A tile past the last gets no rows."""
    matrices = tl.arange(0, padded)
    starts = tl.load(spans.starts + matrices, matrices < count, 0)
    ends = tl.load(spans.ends + matrices, matrices < count, 0)
    tiles = (ends - starts + height - 1) // height
    within = number - (tl.cumsum(tiles, 0) - tiles)
    is_mine = (within >= 0) & (within < tiles)
    start, end = tl.sum(tl.where(is_mine, starts + within * height, 0)), tl.sum(tl.where(is_mine, ends, 0))
    return tl.sum(tl.where(is_mine, matrices, 0)), start, end
