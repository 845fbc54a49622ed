"""Grouped products of plain weights in Triton. The host never learns how many rows an expert has.

Tiles are fixed and one program makes each sum, so a run repeats to the bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.torch.kernels.gates import Gate, gated
from pipeline.backends.torch.kernels.spans import find_tile
from pipeline.backends.torch.matrices import DenseWeights
from pipeline.backends.torch.products import Spans, most_tiles
from pipeline.backends.torch.trials import AMPERE


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int


# By the mean rows of an expert. With few the product is bound by memory, and wants many programs with long reads.
TILES = Tile(16, 64, 128, 4, 4), Tile(64, 128, 64, 4, 3), Tile(128, 128, 64, 8, 3)
# Triton uses no tensor cores in float32 or before Ampere, and a thread then holds the whole depth of its operands.
SHALLOW = Tile(32, 64, 16, 4, 2)
BAND = tl.constexpr(8)  # tiles of rows that run together, so that both they and their weights stay in the L2 cache


class Fused(NamedTuple):
    """What a product does besides. Each part may be None."""

    sources: Tensor | None = None  # for each row of the result, the row of `x` that it multiplies
    factors: Tensor | None = None  # for each row of the result, one that scales that input
    biases: Tensor | None = None  # a row for each matrix


class TritonStack(DenseWeights):
    """A stack of plain matrices, one for each expert."""

    def multiply_members(self, x: Tensor, groups: Tensor, members: Tensor) -> Tensor:
        return self.multiply_spans(x, Spans.of(groups, members), Fused())

    def multiply_spans(
        self, x: Tensor, spans: Spans, fused: Fused, gate: Gate | None = None, covered: float = 1.0
    ) -> Tensor:
        """With a `gate`, the result is that of the product's first half and its second.

        `covered` is the fraction of the rows that the spans are likely to have. It only chooses the tile.
        """
        (count, outputs, inputs), rows = self.tensor.shape, len(x if fused.sources is None else fused.sources)
        tiles = self.tiles
        tile = next((tile for tile in tiles if rows * covered <= tile.rows * count), tiles[-1])
        y = x.new_empty(rows, outputs // 2 if gate else outputs)
        bands = triton.cdiv(most_tiles(rows, count, tile.rows), BAND.value)
        grid = (bands * BAND.value * triton.cdiv(outputs, tile.outputs),)
        constants = gate, count, triton.next_power_of_2(count), outputs, inputs, tile
        _multiply_spans[grid](
            x.contiguous(), self.tensor, y, spans, fused, *constants, num_warps=tile.warps, num_stages=tile.stages
        )
        return y

    @property
    def tiles(self) -> tuple[Tile, ...]:
        is_old = self.tensor.is_cuda and torch.cuda.get_device_capability(self.tensor.device)[0] < AMPERE
        return (SHALLOW,) if is_old or self.tensor.dtype == torch.float32 else TILES


@triton.jit
def _multiply_spans(
    x,
    stack,
    y,
    spans,
    fused,
    gate: tl.constexpr,
    count: tl.constexpr,
    padded: tl.constexpr,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    tile: tl.constexpr,
):
    across: tl.constexpr = (outputs + tile.outputs - 1) // tile.outputs
    program = tl.program_id(0)
    row_tile, column_tile = program // (BAND * across) * BAND + program % BAND, program // BAND % across
    matrix, start, end = find_tile(spans, row_tile, count, padded, tile.rows)
    if start < end:
        # Rows and columns past the edge repeat the last one, which spares the loop its masks.
        rows = start + tl.arange(0, tile.rows)
        real_rows = tl.minimum(rows, end - 1)
        sources = real_rows
        if fused.sources is not None:
            sources = tl.load(fused.sources + real_rows)
        columns = tl.minimum(column_tile * tile.outputs + tl.arange(0, tile.outputs), outputs - 1)
        if gate is not None:  # a gate and its value become neighbours, which one thread holds
            columns = columns // 2 + columns % 2 * (outputs // 2)
        weight_rows = matrix.to(tl.int64) * outputs + columns
        sums = _product(x + sources.to(tl.int64) * inputs, stack + weight_rows * inputs, inputs, tile)
        if fused.factors is not None:
            sums *= tl.load(fused.factors + real_rows)[:, None]
        if fused.biases is not None:
            sums += tl.load(fused.biases + weight_rows).to(tl.float32)[None, :]
        if gate is not None:
            gates, values = tl.split(tl.reshape(sums, (tile.rows, tile.outputs // 2, 2)))
            _store(y, gated(gates, values, gate), rows, end, column_tile, outputs // 2)
        else:
            _store(y, sums, rows, end, column_tile, outputs)


@triton.jit
def _product(x_rows, weight_rows, inputs: tl.constexpr, tile: tl.constexpr):
    depths = tl.arange(0, tile.inputs)
    left, right = x_rows[:, None] + depths[None, :], weight_rows[None, :] + depths[:, None]
    sums = tl.full((tile.rows, tile.outputs), 0, tl.float32)
    for first in range(0, inputs, tile.inputs):
        if inputs % tile.inputs:
            inside = first + depths < inputs
            numbers, weights = tl.load(left + first, inside[None, :], 0), tl.load(right + first, inside[:, None], 0)
        else:
            numbers, weights = tl.load(left + first), tl.load(right + first)
        sums = tl.dot(numbers, weights, sums, input_precision="ieee")
    return sums


@triton.jit
def _store(y, results, rows, end, column_tile, size: tl.constexpr):
    rows, columns = rows[:, None], column_tile * results.shape[1] + tl.arange(0, results.shape[1])[None, :]
    tl.store(y + rows.to(tl.int64) * size + columns, results, (rows < end) & (columns < size))
