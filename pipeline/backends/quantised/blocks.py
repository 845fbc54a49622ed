"""A matrix as blocks of codes with scales and offsets. It can be cut and rearranged without changing a number."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from pipeline.backends.quantised.codes import Levels, pack_codes, unpack_codes

SLICE_WEIGHTS = 2**22  # dequantised at once, which bounds the temporaries
Rows = slice | Tensor


@dataclass(frozen=True, eq=False)
class Scales:
    """A number for each block of each row: its entry in `values`, times any factor that `span` blocks share.

    Both keep the checkpoint's own types, such as small integers under float16 factors, or 8-bit floats.
    """

    values: Tensor  # [rows, blocks]
    factors: Tensor | None = None  # [rows, blocks / span], rounded up
    span: int = 1

    @property
    def tensors(self) -> list[Tensor]:
        return [self.values] if self.factors is None else [self.values, self.factors]

    def float(self) -> Tensor:
        values = self.values.float()
        if self.factors is None:
            return values
        return values * self.factors.float().repeat_interleave(self.span, 1)[:, : values.shape[1]]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Scales":
        """Apply a function that only moves rows to both tensors."""
        factors = None if self.factors is None else _as_bytes(function, self.factors)
        return Scales(_as_bytes(function, self.values), factors, self.span)

    def of_blocks(self, blocks: Tensor) -> "Scales":
        """The scales of these blocks, in this order. A block may come several times."""
        values = _as_bytes(lambda tensor: tensor[:, blocks], self.values)
        if self.factors is None:
            return Scales(values)
        owners = blocks // self.span
        span = math.gcd(*(owners.diff().nonzero()[:, 0] + 1).tolist()) or len(blocks)
        return Scales(values, _as_bytes(lambda tensor: tensor[:, owners[::span]], self.factors), span)


@dataclass(frozen=True, eq=False)
class QuantisedBlocks:
    """A matrix whose every number is `levels[code] * scale + offset`, with a scale and an offset for each block.

    A block is `block_size` neighbouring codes of a row. A row's last block may be shorter.
    """

    codes: Tensor  # uint8, with a row for each output, as `pack_codes` makes them
    columns: int
    levels: Levels
    block_size: int
    scales: Scales
    offsets: Scales | None = None
    input_order: Tensor | None = None  # the input that each column of codes multiplies, if they are not in order

    def __post_init__(self) -> None:
        assert self.codes.dtype == torch.uint8 and self.codes.shape[1] == math.ceil(self.columns * self.bits / 8)
        blocks = math.ceil(self.columns / self.block_size)
        for scales in filter(None, (self.scales, self.offsets)):
            assert scales.values.shape == (len(self), blocks)
            assert scales.factors is None or scales.factors.shape == (len(self), math.ceil(blocks / scales.span))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: Rows) -> "QuantisedBlocks":
        return self._map(lambda tensor: tensor[rows])

    @property
    def bits(self) -> int:
        return len(self.levels).bit_length() - 1

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.columns

    @property
    def tensors(self) -> list[Tensor]:
        """Those that have a row for each output."""
        return [self.codes, *self.scales.tensors, *(self.offsets.tensors if self.offsets else [])]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def layout(self) -> Hashable:
        """Equal for matrices that can be stacked into one."""
        order = None if self.input_order is None else self.input_order.long().numpy().tobytes()
        both = filter(None, (self.scales, self.offsets))
        types = tuple((scales.span, *(tensor.dtype for tensor in scales.tensors)) for scales in both)
        return self.columns, self.levels, self.block_size, types, order

    def contiguous(self) -> "QuantisedBlocks":
        return self._map(Tensor.contiguous)

    def copy_to(self, device: torch.device) -> "QuantisedBlocks":
        """A contiguous copy. `input_order` stays on the host."""
        return self._map(lambda tensor: tensor.to(device, copy=True, memory_format=torch.contiguous_format))

    def unpacked(self) -> Tensor:
        """The codes, a byte for each."""
        return unpack_codes(self.codes, self.bits, self.columns)

    def float(self) -> Tensor:
        """The matrix in float32, with its columns in the inputs' order."""
        levels, result = torch.tensor(self.levels), torch.empty(self.shape)
        blocks = torch.arange(self.columns) // self.block_size
        for rows in self._slices():
            part = self[rows]
            numbers = levels[part.unpacked().int()] * part.scales.float()[:, blocks]
            if part.offsets:
                numbers += part.offsets.float()[:, blocks]
            result[rows, slice(None) if self.input_order is None else self.input_order] = numbers
        return result

    def take_columns(self, columns: Tensor) -> "QuantisedBlocks":
        """These columns, in this order. Blocks become as short as they must, so it suits long runs of columns."""
        assert self.input_order is None
        blocks = columns // self.block_size
        size = math.gcd(*(blocks.diff().nonzero()[:, 0] + 1).tolist()) or len(columns)
        codes = torch.cat([pack_codes(self[rows].unpacked()[:, columns], self.bits) for rows in self._slices()])
        offsets = self.offsets.of_blocks(blocks[::size]) if self.offsets else None
        return QuantisedBlocks(codes, len(columns), self.levels, size, self.scales.of_blocks(blocks[::size]), offsets)

    def _slices(self) -> list[slice]:
        step = max(1, SLICE_WEIGHTS // self.columns)
        return [slice(start, start + step) for start in range(0, len(self), step)]

    def _map(self, function: Callable[[Tensor], Tensor]) -> "QuantisedBlocks":
        offsets = self.offsets.map(function) if self.offsets else None
        return replace(self, codes=function(self.codes), scales=self.scales.map(function), offsets=offsets)


Weight = Tensor | QuantisedBlocks


def narrow(weight: Weight, axis: int, start: int, length: int) -> Weight:
    """`Tensor.narrow`, for either kind of weight."""
    if isinstance(weight, Tensor):
        return weight.narrow(axis, start, length)
    if length == weight.shape[axis]:
        return weight
    return weight.take_columns(torch.arange(start, start + length)) if axis else weight[start : start + length]


def split(weight: Weight, sizes: Sequence[int], axis: int = 0) -> list[Weight]:
    return [narrow(weight, axis, sum(sizes[:index]), size) for index, size in enumerate(sizes)]


def layout_of(weight: Weight) -> Hashable:
    """`QuantisedBlocks.layout`, which is None for every plain weight."""
    return None if isinstance(weight, Tensor) else weight.layout


def joined(parts: Sequence[Weight]) -> list[Weight]:
    """The same rows, with each run of parts that are alike stacked into one."""
    return [_stacked(list(run)) for _, run in groupby(parts, layout_of)]


def take_rows(parts: Sequence[Weight], rows: Tensor) -> list[Weight]:
    """These rows of the parts' stack, in this order, in as few parts as their layouts allow."""
    parts = joined(parts)
    starts = torch.tensor([0, *map(len, parts)]).cumsum(0)
    owners, counts = (torch.searchsorted(starts, rows, right=True) - 1).unique_consecutive(return_counts=True)
    runs = zip(owners.tolist(), rows.split(counts.tolist()), strict=True)
    return joined([parts[owner][run - starts[owner]] for owner, run in runs])


def _stacked(parts: list[Any]) -> Weight:
    first: Weight = parts[0]
    if len(parts) == 1:
        return first
    if isinstance(first, Tensor):
        return torch.cat(parts)

    def stack(scales: list[Scales]) -> Scales:
        columns = zip(*(scale.tensors for scale in scales), strict=True)
        values, *factors = (_as_bytes(lambda *tensors: torch.cat(tensors), *column) for column in columns)
        return Scales(values, factors[0] if factors else None, scales[0].span)

    codes, scales = torch.cat([part.codes for part in parts]), stack([part.scales for part in parts])
    offsets = stack([part.offsets for part in parts]) if first.offsets else None
    return replace(first, codes=codes, scales=scales, offsets=offsets)


def _as_bytes(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Call a function that only moves numbers. torch has few of those for 8-bit floats, so they pass as bytes."""
    if tensors[0].itemsize > 1:
        return function(*tensors)
    return function(*(tensor.view(torch.uint8) for tensor in tensors)).view(tensors[0].dtype)
