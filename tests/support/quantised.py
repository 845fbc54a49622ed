"""Random matrices in each layout of quantised blocks that a checkpoint's reader makes."""

import math
from typing import NamedTuple

import torch

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, E4M3, integers, pack_codes

F16, BF16, F32, INT8, UINT8 = torch.float16, torch.bfloat16, torch.float32, torch.int8, torch.uint8
UNEVEN = tuple(map(float, (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)))


class Layout(NamedTuple):
    levels: tuple
    block_size: int | None  # None for a whole row
    scales: tuple  # the type of the values; then any type of the factors, and their span (None for a whole row)
    offsets: tuple | None = None
    reordered: bool = False


LAYOUTS = {
    "Q8_0": Layout(integers(8, 128), 32, (F16,)),
    "Q4_0": Layout(integers(4, 8), 32, (F16,)),
    "Q4_1": Layout(integers(4), 32, (F16,), (F16,)),
    "Q5_0": Layout(integers(5, 16), 32, (F16,)),
    "Q5_1": Layout(integers(5), 32, (F16,), (F16,)),
    "Q2_K": Layout(integers(2), 16, (UINT8, F16, 16), (UINT8, F16, 16)),
    "Q3_K": Layout(integers(3, 4), 16, (INT8, F16, 16)),
    "Q4_K": Layout(integers(4), 32, (UINT8, F16, 8), (UINT8, F16, 8)),
    "Q5_K": Layout(integers(5), 32, (UINT8, F16, 8), (UINT8, F16, 8)),
    "Q6_K": Layout(integers(6, 32), 16, (INT8, F16, 16)),
    # With the columns put back in order by heads of 128, fewer blocks share a factor.
    "Q4_K by head": Layout(integers(4), 32, (UINT8, F16, 4), (UINT8, F16, 4)),
    "Q6_K by head": Layout(integers(6, 32), 16, (INT8, F16, 8)),
    "IQ4_NL": Layout(UNEVEN, 32, (F16,)),
    "IQ4_XS": Layout(UNEVEN, 32, (INT8, F16, 8)),
    "MXFP4": Layout(E2M1, 32, (torch.float8_e8m0fnu,)),
    "MXFP8": Layout(E4M3, 32, (torch.float8_e8m0fnu,)),
    "NVFP4": Layout(E2M1, 16, (torch.float8_e4m3fn, F32, None)),
    "NVFP4 of MLX": Layout(E2M1, 16, (torch.float8_e4m3fn,)),
    "block FP8": Layout(E4M3, 128, (F32,)),
    "FP8 by row": Layout(E4M3, None, (BF16,)),
    "W8A8": Layout(integers(8, 128), None, (BF16,)),
    "W4A16": Layout(integers(4, 8), 128, (BF16,)),
    "zero points": Layout(integers(4), 128, (F16,), (INT8, F16, 1)),
    "8-bit zero points": Layout(integers(8), 64, (F16,), (torch.int16, F16, 1)),
    "activation order": Layout(integers(4, 8), 32, (F16,), reordered=True),
    **{f"affine {bits}": Layout(integers(bits), 64, (BF16,), (BF16,)) for bits in (2, 3, 4, 5, 6, 8)},
    "affine float32": Layout(integers(4), 32, (F32,), (F32,)),
}


def random_blocks(name, rows, columns, seed=0):
    """Its numbers are of the order of one."""
    layout, generator = LAYOUTS[name], torch.Generator().manual_seed(seed)
    bits, size = len(layout.levels).bit_length() - 1, layout.block_size or columns
    codes = torch.randint(2**bits, (rows, columns), generator=generator, dtype=UINT8)
    if layout.levels == E4M3:
        codes[codes % 128 == 127] = 0  # NaN
    shape, largest = (rows, math.ceil(columns / size)), max(map(abs, layout.levels))
    scales = _random_scales(generator, shape, 2 / largest, *layout.scales)
    offsets = _random_scales(generator, shape, -1, *layout.offsets) if layout.offsets else None
    if offsets and offsets.factors is not None and offsets.span == 1:  # a zero point is a code, under the block's scale
        offsets = Scales(-torch.randint(2**bits, shape, generator=generator, dtype=layout.offsets[0]), scales.values)
    order = torch.randperm(columns, generator=generator) if layout.reordered else None
    return QuantisedBlocks(pack_codes(codes, bits), columns, layout.levels, size, scales, offsets, order)


def _random_scales(generator, shape, size, dtype, factor_type=None, span=None):
    def near(number, shape):
        return (torch.rand(shape, generator=generator) + 0.5) * number

    if factor_type is None:
        return Scales(near(size, shape).to(dtype))
    span = span or shape[1]
    low, high = (0, 64) if dtype == UINT8 else (-128, 128)
    values = near(high, shape) if dtype.is_floating_point else torch.randint(low, high, shape, generator=generator)
    return Scales(values.to(dtype), near(size / high, (shape[0], math.ceil(shape[1] / span))).to(factor_type), span)
