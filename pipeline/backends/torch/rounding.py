"""Rounds a plain matrix to quantised blocks on the device, as the CPU's formats `int8` and `int4` do."""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.backends.quantised.blocks import SLICE_WEIGHTS, QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import Levels, integers

BLOCK_SIZE = 64
# Weights are bell-shaped, so the levels crowd near zero. The scale's sign puts a block's peak on the longer side.
INT4_LEVELS: Levels = tuple(map(float, (-127, -100, -79, -62, -47, -34, -22, -11, 0, 11, 23, 36, 50, 67, 87, 113)))
PEAK_HEIGHTS = 127, 106, 113, 120, 134, 141, 148
TINY = 1e-30


def rounded(weight: Tensor, precision: str, device: torch.device) -> QuantisedBlocks:
    levels, encode = {"int8": (integers(8, 128), _int8), "int4": (INT4_LEVELS, _int4)}[precision]
    (rows, columns), per_byte = weight.shape, 2 if precision == "int4" else 1
    codes = torch.empty((rows, -(-columns // per_byte)), dtype=torch.uint8, device=device)
    scales = torch.empty((rows, -(-columns // BLOCK_SIZE)), device=device)
    step = max(1, SLICE_WEIGHTS // columns)
    for start in range(0, rows, step):
        part = slice(start, start + step)
        blocks = pad(weight[part].to(device).float(), (0, -columns % BLOCK_SIZE)).unflatten(1, (-1, BLOCK_SIZE))
        packed, scale = encode(blocks)
        codes[part], scales[part] = packed.flatten(1)[:, : codes.shape[1]], scale[..., 0]
    return QuantisedBlocks(codes, columns, levels, BLOCK_SIZE, Scales(scales))


def _int8(blocks: Tensor) -> tuple[Tensor, Tensor]:
    peaks = blocks.abs().amax(2, keepdim=True)
    return (blocks * (127 / peaks.clamp(min=TINY))).round_().add_(128).to(torch.uint8), peaks / 127


def _int4(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Try each block's peak at several heights, and keep the one whose least-squares scale fits best."""
    levels = blocks.new_tensor(INT4_LEVELS)
    edges = blocks.new_tensor([(low + high) / 2 for low, high in pairwise(INT4_LEVELS)])
    peaks = blocks.gather(2, blocks.abs().argmax(2, keepdim=True))
    units = torch.where(peaks.abs() > TINY, -1 / peaks, 0)

    def fit(height: int) -> list[Tensor]:
        """The gain, by which the squared error is less than a constant; the codes; and the scale."""
        codes = torch.bucketize(blocks * (height * units), edges, out_int32=True)
        chosen = levels.index_select(0, codes.flatten()).view_as(blocks)
        products = (blocks * chosen).sum(2, keepdim=True)
        scales = products / chosen.square().sum(2, keepdim=True).clamp(min=1)
        return [scales * products, codes.to(torch.uint8), scales]

    best = fit(PEAK_HEIGHTS[0])
    for other in map(fit, PEAK_HEIGHTS[1:]):
        best = [torch.where(other[0] > best[0], new, old) for new, old in zip(other, best, strict=True)]
    _, codes, scales = best
    return codes[..., ::2] | codes[..., 1::2] << 4, scales
