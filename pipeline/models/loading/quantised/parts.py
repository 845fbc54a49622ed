"""Reads the parts that several formats have: scales, zero points, FP8 codes and the group of each input."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import SLICE_WEIGHTS, QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import integers, pack_codes
from pipeline.models.loading.quantised.modules import check_shape, damaged, read
from pipeline.models.loading.sources import StoredTensor

Tile = tuple[int | None, int | None]  # the rows and columns that share a scale. None for all of them
WHOLE: Tile = (None, None)
ROW: Tile = (1, None)


class Grid(NamedTuple):
    """The tiles of a matrix, each of which has a scale."""

    rows: int
    columns: int
    height: int
    width: int

    @classmethod
    def of(
        cls, scales: StoredTensor, rows: int, columns: int, tiles: Iterable[Tile], transposed: bool = False
    ) -> "Grid":
        """The one of the config's tiles that gives the scales their shape. Scales may have further axes of size 1."""
        grids = [
            cls(rows, columns, min(height or rows, rows), min(width or columns, columns)) for height, width in tiles
        ]
        shapes: dict[Grid, tuple[int, ...]] = {grid: grid.shape[::-1] if transposed else grid.shape for grid in grids}
        if len(scales.shape) != 2:
            shapes = {
                grid: scales.shape if _squeezed(shape) == _squeezed(scales.shape) else shape
                for grid, shape in shapes.items()
            }
        check_shape(scales, shapes.values())
        grid, *others = (grid for grid, shape in shapes.items() if shape == scales.shape)
        if others:
            raise damaged(scales, "fits several of the config's sizes of group")
        return grid

    @property
    def shape(self) -> tuple[int, int]:
        return math.ceil(self.rows / self.height), math.ceil(self.columns / self.width)

    def by_row(self, values: Tensor) -> Tensor:
        """From a number for each tile to one for each block of each row."""
        values = values.reshape(self.shape)
        return values.contiguous() if self.height == 1 else values[torch.arange(self.rows) // self.height]


def tile(height: object, width: object) -> Tile:
    """From a config's numbers, where -1 is all."""
    if not all(type(size) is int and (size > 0 or size == -1) for size in (height, width)):
        raise ValueError(f"a group cannot be {height!r} by {width!r}")
    return tuple(None if size == -1 else size for size in (height, width))  # type: ignore[return-value]


def read_scales(tensor: StoredTensor) -> Tensor:
    """Read scales. Those stored as bytes are powers of two, as in the microscaling formats."""
    scales = read(tensor)
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    if not all(part.float().isfinite().all() for part in scales.reshape(-1).split(SLICE_WEIGHTS)):
        raise damaged(tensor, "has a scale that is infinite or not a number")
    return scales


def read_float_codes(tensor: StoredTensor) -> Tensor:
    """FP8, or pairs of FP4."""
    codes = read(tensor).view(torch.uint8)
    if tensor.dtype == torch.float8_e4m3fn and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
        raise damaged(tensor, "has a weight that is not a number")
    return codes


def read_input_order(groups: StoredTensor, size: int) -> Tensor | None:
    """The inputs in the order of their groups, or None if they are in it already."""
    numbers = read(groups).long()
    in_order = torch.arange(len(numbers)) // size
    if torch.equal(numbers, in_order) or (numbers == -1).all():  # the second is how it starts out
        return None
    if (outside := numbers[(numbers < 0) | (numbers > in_order[-1])]).numel():
        raise damaged(groups, f"names the group {outside[0]}, and the groups are 0 to {in_order[-1]}")
    ordered, order = numbers.sort(stable=True)
    if not torch.equal(ordered, in_order):
        raise damaged(groups, f"does not put {size} inputs in each group")
    return order


def integer_blocks(
    codes: Tensor, bits: int, grid: Grid, scales: Tensor, zeros: Tensor | None, order: Tensor | None = None
) -> QuantisedBlocks:
    """`(code - zero) * scale`, where the zero is the middle code if there are no `zeros`. `codes` is used up."""
    codes, own = codes[:, : math.ceil(grid.columns * bits / 8)].contiguous(), Scales(grid.by_row(scales))
    levels, offsets = integers(bits, 2 ** (bits - 1)), None
    if zeros is not None:
        negated = -grid.by_row(zeros).to(torch.int8 if bits < 8 else torch.int16)
        levels, offsets = integers(bits), Scales(negated, own.values)
    blocks = QuantisedBlocks(codes, grid.columns, levels, grid.width, own, offsets, order)
    if order is not None:
        step = max(1, SLICE_WEIGHTS // grid.columns)
        for rows in (slice(start, start + step) for start in range(0, grid.rows, step)):
            codes[rows] = pack_codes(blocks[rows].unpacked()[:, order], bits)
    return blocks


def words(count: int, bits: int) -> int:
    """The 32-bit words that hold this many codes."""
    return math.ceil(count * bits / 32)


def as_bytes(packed: Tensor) -> Tensor:
    """Rows of words, as rows of their bytes."""
    return packed.contiguous().view(-1).view(torch.uint8).view(len(packed), -1)


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(size for size in shape if size != 1)
