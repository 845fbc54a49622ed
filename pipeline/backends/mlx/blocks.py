"""Quantised blocks in MLX: in one of its own formats where one holds the same numbers, and otherwise as they are."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import mlx.core as mx
import numpy as np
import torch
from mlx.utils import tree_flatten
from torch import Tensor
from torch.nn.functional import pad

from pipeline.backends.mlx.matrices import Format, Plain, Quantised, map_arrays
from pipeline.backends.mlx.stream import to_mlx, values_of
from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, E4M3, Levels, integers, pack_codes

# What MLX has Metal kernels for.
BITS = (2, 3, 4, 5, 6, 8)
GROUP_SIZES = (128, 64, 32)
FLOAT_FORMATS = {
    (E2M1, torch.float8_e8m0fnu): Format(32, 4, "mxfp4"),
    (E4M3, torch.float8_e8m0fnu): Format(32, 8, "mxfp8"),
    (E2M1, torch.float8_e4m3fn): Format(16, 4, "nvfp4"),
}
ALIGNMENT = 32  # of a row's codes, which then fill whole words whatever their bits
E8M0_ONE = 127

# How many weights are dequantised at once. On a CPU, MLX unpacks codes through many temporaries of that size.
SLICE_WEIGHTS = {"gpu": 2**23, "cpu": 2**20}
MOST_GROWTH = 1.15  # in a matrix's size, for holding its scales as MLX reads them


class BlockScales(NamedTuple):
    """`Scales`, on the device."""

    values: mx.array
    factors: mx.array | None
    span: int

    def float(self) -> mx.array:
        values = self.values.astype(mx.float32)
        if self.factors is None:
            return values
        return values * mx.repeat(self.factors, self.span, -1)[..., : values.shape[-1]]


@dataclass(frozen=True)
class Layout:
    levels: Levels
    bits: int
    block_size: int
    columns: int
    dtype: mx.Dtype  # of the activations
    on_gpu: bool

    @property
    def slice_rows(self) -> int:
        return max(1, SLICE_WEIGHTS["gpu" if self.on_gpu else "cpu"] // self.columns)

    @cached_property
    def zero(self) -> int | None:
        """The code that stands for 0, if the levels are consecutive integers."""
        zero = -int(self.levels[0])
        return zero if self.levels == integers(len(self.levels).bit_length() - 1, zero) else None

    @cached_property
    def affine_format(self) -> Format | None:
        size = next((size for size in GROUP_SIZES if self.block_size % size == 0), None)
        return Format(size, self.bits) if size and self.zero is not None else None


class Blocks(NamedTuple):
    """A matrix as its checkpoint holds it. Each product first makes, and then drops, something that MLX multiplies.

    That is its scales in MLX's affine format, or if it does not fit that format, a slice of its numbers at a time.
    """

    codes: mx.array
    scales: BlockScales
    offsets: BlockScales | None
    layout: Layout

    def multiply(self, x: mx.array) -> mx.array:
        if self.layout.affine_format:
            return self._after(x).affine().multiply(x)
        step, results = self.layout.slice_rows, [x]
        for start in range(0, len(self.codes), step):
            results.append(self._after(results[-1])._take(slice(start, start + step))._dequantised().multiply(x))
        return mx.concatenate(results[1:], 1)

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        """To dequantise only the experts in use, this waits for `groups`."""
        if self.layout.affine_format:
            return self._after(x).affine().multiply_groups(x, groups)
        used, places = np.unique(values_of(groups), return_inverse=True)
        step, results = max(1, self.layout.slice_rows // self.codes.shape[1]), [x]
        for start in range(0, len(used), step):
            at, end = np.searchsorted(places, [start, start + step]).tolist()
            stack = self._after(results[-1])._take(mx.array(used[start : start + step]))._dequantised()
            results.append(stack.multiply_groups(x[at:end], mx.array(places[at:end] - start, mx.int32)))
        return mx.concatenate(results[1:])

    def rows(self, indexes: mx.array) -> mx.array:
        return self._take(indexes)._dequantised().matrix

    def affine(self) -> Quantised:
        """MLX takes scales and offsets in the activations' type. They are worked out in float32, and rounded once."""
        layout, scales = self.layout, self.scales.float()
        assert layout.affine_format and layout.zero is not None
        offsets = self.offsets.float() if self.offsets else mx.zeros_like(scales)
        offsets = offsets - layout.zero * scales if layout.zero else offsets
        groups = layout.block_size // layout.affine_format.group_size
        scales, offsets = (mx.repeat(array.astype(layout.dtype), groups, -1) for array in (scales, offsets))
        return Quantised(self.codes, scales, offsets, None, layout.affine_format, layout.columns, layout.on_gpu)

    def _dequantised(self) -> Plain:
        layout = self.layout
        dtype = mx.float32 if layout.dtype == mx.float16 else layout.dtype  # float16 would lose small scales
        *outer, blocks = self.scales.values.shape
        levels = self._levels(dtype)[..., : blocks * layout.block_size].reshape(*outer, blocks, -1)
        numbers = levels * self.scales.float().astype(dtype)[..., None]
        if self.offsets:
            numbers = numbers + self.offsets.float().astype(dtype)[..., None]
        return Plain(numbers.reshape(*outer, -1)[..., : layout.columns].astype(layout.dtype), layout.on_gpu)

    def _levels(self, dtype: mx.Dtype) -> mx.array:
        """Each code's level. Dequantising with scales of one is the only way to unpack codes in one kernel."""
        layout = self.layout
        if layout.bits == 8 and layout.zero is None:
            return mx.array(layout.levels, dtype)[self.codes.view(mx.uint8)]
        ones = mx.ones((*self.codes.shape[:-1], self.codes.shape[-1] // layout.bits), dtype)
        numbers = mx.dequantize(self.codes, ones, ones * -(layout.zero or 0), ALIGNMENT, layout.bits)
        return mx.array(layout.levels, dtype)[numbers.astype(mx.uint8)] if layout.zero is None else numbers

    def _take(self, rows: slice | mx.array) -> "Blocks":
        return map_arrays(lambda array: array[rows], self)

    def _after(self, earlier: mx.array) -> "Blocks":
        """Make the unpacking wait for the input.

        MLX would otherwise be free to unpack every layer's matrices at once.
        """
        return map_arrays(lambda array: mx.depends([array], [earlier])[0], self)


def load_blocks(weight: QuantisedBlocks, dtype: mx.Dtype, on_gpu: bool) -> Quantised | Blocks:
    """The matrix with its columns in the codes' order."""
    blocks, bits = weight.scales.values.shape[1], next(bits for bits in BITS if bits >= weight.bits)
    size = _aligned(weight.columns) if blocks == 1 else weight.block_size
    width = _aligned(blocks * size)
    codes = weight.codes if bits == weight.bits else pack_codes(weight.unpacked(), bits)
    words = to_mlx(_padded(codes, width * bits // 8)).view(mx.uint32)
    if found := _float_format(weight, size, width):
        format, scales, factors = found
        by_row = None if factors is None else to_mlx(factors)
        return Quantised(words, to_mlx(scales), None, by_row, format, weight.columns, on_gpu)
    layout = Layout(weight.levels, bits, size, weight.columns, dtype, on_gpu)
    offsets = _load_scales(weight.offsets) if weight.offsets else None
    loaded = Blocks(words, _load_scales(weight.scales), offsets, layout)
    if layout.affine_format and _nbytes(affine := loaded.affine()) <= MOST_GROWTH * _nbytes(loaded):
        return affine
    return loaded


def needs_dequantising(matrix: Quantised | Blocks) -> bool:
    return isinstance(matrix, Blocks) and not matrix.layout.affine_format


def _float_format(weight: QuantisedBlocks, size: int, width: int) -> tuple[Format, Tensor, Tensor | None] | None:
    """The one of MLX's float formats that holds these numbers, if any, with its scales and any factor for each row."""
    values, factors = weight.scales.values, weight.scales.factors
    if weight.offsets or (factors is not None and factors.shape[1] > 1):
        return None
    format = FLOAT_FORMATS.get((weight.levels, values.dtype))
    if format and size % format.group_size == 0:
        scales = values.view(torch.uint8).repeat_interleave(size // format.group_size, 1)
        return format, _padded(scales, width // format.group_size), None if factors is None else factors[:, 0].float()
    format = FLOAT_FORMATS.get((weight.levels, torch.float8_e8m0fnu))
    if format and values.shape[1] == 1:
        ones = torch.full((len(weight), width // format.group_size), E8M0_ONE, dtype=torch.uint8)
        return format, ones, weight.scales.float()[:, 0]
    return None


def _load_scales(scales: Scales) -> BlockScales:
    def load(tensor: Tensor) -> mx.array:
        is_small_float = tensor.is_floating_point() and tensor.itemsize == 1  # MLX has none, and bfloat16 holds all
        array: mx.array = to_mlx(tensor.bfloat16() if is_small_float else tensor)
        return array

    return BlockScales(load(scales.values), None if scales.factors is None else load(scales.factors), scales.span)


def _aligned(columns: int) -> int:
    return math.ceil(columns / ALIGNMENT) * ALIGNMENT


def _padded(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[1] == width else pad(tensor, [0, width - tensor.shape[1]])


def _nbytes(matrix: Quantised | Blocks) -> int:
    return sum(leaf.nbytes for leaf in dict(tree_flatten(matrix)).values() if isinstance(leaf, mx.array))
