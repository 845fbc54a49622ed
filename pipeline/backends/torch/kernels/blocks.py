"""Quantised blocks as a kernel's arguments, and the function with which a kernel dequantises a tile of them."""

import math
import struct
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, E4M3, Levels, integers

MANTISSA_BITS = {E2M1: 1, E4M3: 3}


class Pointers(NamedTuple):
    """A table gives the number for each code. Triton has no 8-bit floats before Ada, so such scales have one too."""

    codes: Tensor
    level_table: Tensor | None  # None if the levels can be computed
    scales: Tensor
    scale_table: Tensor | None
    scale_factors: Tensor | None
    offsets: Tensor | None
    offset_table: Tensor | None
    offset_factors: Tensor | None


class Layout(NamedTuple):
    """What a kernel is compiled for."""

    outputs: int  # of one matrix of a stack
    inputs: int
    bits: int
    period_codes: int  # the fewest that fill whole bytes
    block_size: int
    run: int  # the largest power of two such that each aligned run of so many codes lies within one block
    scale_span: int
    offset_span: int
    # How the levels are computed, since a table in memory is slow to read for every weight.
    zero: int = 0  # the code for 0, if they are even integers
    mantissa_bits: int = 0  # if they are floats
    low_bytes: int = 0  # if they are uneven integers: the first eight, with `zero` added to each
    high_bytes: int = 0


def kernel_arguments(blocks: QuantisedBlocks, outputs: int) -> tuple[Pointers, Layout]:
    bits, size, formula = blocks.bits, blocks.block_size, _formula(blocks.levels, blocks.bits)
    table = None if formula else torch.tensor(blocks.levels, device=blocks.codes.device)
    pointers = Pointers(blocks.codes, table, *_scale_pointers(blocks.scales), *_scale_pointers(blocks.offsets))
    period_codes, run = 8 // math.gcd(bits, 8), size & -size if size < blocks.columns else 2**30
    spans = blocks.scales.span, blocks.offsets.span if blocks.offsets else 1
    return pointers, Layout(outputs, blocks.columns, bits, period_codes, size, run, *spans, **formula)


def _formula(levels: Levels, bits: int) -> dict[str, int]:
    """The fields of `Layout` that give these levels, if any do."""
    if levels == integers(bits, zero := -int(levels[0])):
        return {"zero": zero}
    if levels in MANTISSA_BITS:
        return {"mantissa_bits": MANTISSA_BITS[levels]}
    if bits == 4 and set(levels) <= set(range(-127, 128)):
        low, high = struct.unpack("<2Q", bytes(int(level) + 128 for level in levels))
        return {"zero": 128, "low_bytes": low, "high_bytes": high}
    return {}


def _scale_pointers(scales: Scales | None) -> tuple[Tensor, Tensor | None, Tensor | None] | tuple[None, None, None]:
    if scales is None:
        return None, None, None
    values = scales.values
    if values.itemsize > 1 or not values.is_floating_point():
        return values, None, scales.factors
    table = torch.arange(256, dtype=torch.uint8).view(values.dtype).float()
    return values.view(torch.uint8), table.to(values.device), scales.factors


@triton.jit
def dequantise_tile(pointers, layout: tl.constexpr, rows, first, width: tl.constexpr):
    """`width` columns of these rows in float32, from `first`, a multiple of it. Those past the end hold any number."""
    levels = _levels(_codes(pointers.codes, layout, rows, first, width), pointers.level_table, layout)
    run: tl.constexpr = min(layout.run, width)
    blocks = (first + tl.arange(0, width // run) * run) // layout.block_size
    scales = _scales(
        pointers.scales, pointers.scale_table, pointers.scale_factors, layout.scale_span, layout, rows, blocks
    )
    weights = tl.reshape(levels, (rows.shape[0], width // run, run)) * scales[:, :, None]
    if pointers.offsets is not None:
        span: tl.constexpr = layout.offset_span
        offsets = _scales(pointers.offsets, pointers.offset_table, pointers.offset_factors, span, layout, rows, blocks)
        weights += offsets[:, :, None]
    return tl.reshape(weights, (rows.shape[0], width))


@triton.jit
def _codes(packed, layout: tl.constexpr, rows, first, width: tl.constexpr):
    """Each period's bytes are joined into a word, which is then cut into codes."""
    count: tl.constexpr = layout.period_codes
    size: tl.constexpr = count * layout.bits // 8
    row_bytes: tl.constexpr = (layout.inputs * layout.bits + 7) // 8
    starts = (first // width * (width // count) + tl.arange(0, width // count)[None, :]) * size
    words = tl.full((rows.shape[0], width // count), 0, tl.int64 if size > 3 else tl.int32)
    for byte in tl.static_range(size):
        loaded = tl.load(packed + rows[:, None] * row_bytes + starts + byte, starts + byte < row_bytes, 0)
        words |= loaded.to(words.dtype) << 8 * byte
    # Halving keeps a word's codes in one thread's registers, where a broadcast shift would spread them over threads.
    for step in tl.static_range(1, 4):
        if count >> step:
            words = _halves(words, 8 * size >> step)
    return words


@triton.jit
def _halves(words, bits: tl.constexpr):
    return tl.interleave((words & ((1 << bits) - 1)).to(tl.int32), (words >> bits).to(tl.int32))


@triton.jit
def _levels(codes, table, layout: tl.constexpr):
    if table is not None:
        levels = tl.load(table + codes)
    elif layout.mantissa_bits:
        # With its fields moved into a float16's, a code is its level times a power of two, even if it is subnormal.
        sign: tl.constexpr = 1 << (layout.bits - 1)
        bias: tl.constexpr = (sign >> (layout.mantissa_bits + 1)) - 1
        magnitudes = codes & (sign - 1)
        if layout.bits == 8:
            magnitudes = tl.where(magnitudes == sign - 1, 0, magnitudes)  # NaN
        fields = (magnitudes << (10 - layout.mantissa_bits)) | ((codes & sign) << (16 - layout.bits))
        levels = fields.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << (15 - bias))
    else:
        if layout.low_bytes:
            low, high = tl.full((1, 1), layout.low_bytes, tl.uint64), tl.full((1, 1), layout.high_bytes, tl.uint64)
            codes = (tl.where(codes < 8, low, high) >> ((codes & 7) * 8).to(tl.uint64)).to(tl.int32) & 255
        # A GPU converts integers to floats at a fraction of its rate. These bits are those of 2^23 plus the code.
        levels = (codes | 0x4B000000).to(tl.float32, bitcast=True) - (2**23 + layout.zero)
    return levels


@triton.jit
def _scales(values, table, factors, span: tl.constexpr, layout: tl.constexpr, rows, blocks):
    count: tl.constexpr = (layout.inputs + layout.block_size - 1) // layout.block_size
    rows, blocks = rows[:, None], blocks[None, :]
    numbers = tl.load(values + rows * count + blocks, blocks < count, 0)
    if table is not None:
        numbers = tl.load(table + numbers.to(tl.int32))
    numbers = numbers.to(tl.float32)
    if factors is not None:
        numbers *= tl.load(factors + rows * ((count + span - 1) // span) + blocks // span, blocks < count, 0).to(
            tl.float32
        )
    return numbers
