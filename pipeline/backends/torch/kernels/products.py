"""Weight-only products in Triton: a tile of codes is dequantised in registers, and multiplied at once.

Tiles are fixed and one program makes each sum, so a run repeats to the bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks
from pipeline.backends.torch.kernels.blocks import dequantise_tile, kernel_arguments
from pipeline.backends.torch.kernels.spans import find_tile
from pipeline.backends.torch.products import PlainProducts, Spans, most_tiles
from pipeline.backends.torch.trials import AMPERE


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int


# Few rows are bound by memory, and want many programs with long reads. Many rows want each weight used often.
FEW_ROWS, MANY_ROWS = Tile(16, 32, 256), Tile(64, 64, 64)
# Triton uses no tensor cores in float32 or before Ampere, and a thread then holds the whole depth of its operands.
SHALLOW = Tile(16, 32, 32)
DEQUANTISED_TILE = 16, 128
WARPS, STAGES = 4, 3
MAX_ROW_TILES = 4  # past this, dequantising once for cuBLAS costs less than doing so for each tile of rows


class TritonProducts(PlainProducts):
    slice_weights = 2**24  # enough for cuBLAS to fill a GPU

    def __init__(self, blocks: QuantisedBlocks, count: int = 1) -> None:
        super().__init__(blocks, count)
        self._pointers, self._layout = kernel_arguments(blocks, self.outputs)
        self._generation = torch.cuda.get_device_capability(blocks.codes.device)[0] if blocks.codes.is_cuda else AMPERE

    @property
    def trial_rows(self) -> list[int]:
        """A number of rows for each way to multiply."""
        return [3, FEW_ROWS.rows * self.count + 3, MAX_ROW_TILES * MANY_ROWS.rows + 3]

    def dequantise(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        (height, width), inputs = DEQUANTISED_TILE, self.blocks.columns
        weights = rows.new_empty((len(rows), inputs), dtype=dtype)
        grid = triton.cdiv(len(rows), height), triton.cdiv(inputs, width)
        _dequantise[grid](rows.contiguous(), weights, len(rows), self._pointers, self._layout, height, width)
        return weights

    def multiply(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        is_long = len(x) > MAX_ROW_TILES * self._tile(x).rows
        return super().multiply(x, add_to) if is_long else self._launch(x, self._tile(x), None, add_to)

    def multiply_spans(self, x: Tensor, spans: Spans, covered: float = 1.0) -> Tensor:
        return self._launch(x, self._tile(x, covered), spans)

    def _tile(self, x: Tensor, covered: float = 1.0) -> Tile:
        if x.dtype == torch.float32 or self._generation < AMPERE:
            return SHALLOW
        return FEW_ROWS if len(x) * covered <= FEW_ROWS.rows * self.count else MANY_ROWS

    def _launch(self, x: Tensor, tile: Tile, spans: Spans | None, add_to: Tensor | None = None) -> Tensor:
        y = x.new_empty(len(x), self.outputs) if add_to is None else add_to
        grid = most_tiles(len(x), self.count, tile.rows), triton.cdiv(self.outputs, tile.outputs)
        constants = self._layout, self.count, triton.next_power_of_2(self.count), tile
        arguments = x.contiguous(), y, len(x), int(add_to is not None), spans, self._pointers
        _multiply[grid](*arguments, *constants, num_warps=WARPS, num_stages=STAGES)
        return y


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["indexes"])
def _dequantise(indexes, weights, count, pointers, layout: tl.constexpr, height: tl.constexpr, width: tl.constexpr):
    places = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    first = tl.program_id(1) * width
    tile = dequantise_tile(pointers, layout, tl.load(indexes + places, places < count, 0).to(tl.int64), first, width)
    places, columns = places[:, None], first + tl.arange(0, width)[None, :]
    tl.store(weights + places * layout.inputs + columns, tile, (places < count) & (columns < layout.inputs))


@triton.jit(do_not_specialize=["end", "adds"])
def _multiply(
    x,
    y,
    end,
    adds,
    spans,
    pointers,
    layout: tl.constexpr,
    count: tl.constexpr,
    padded: tl.constexpr,
    tile: tl.constexpr,
):
    """A tile of `y`. Without `spans` there is one matrix, and it takes all rows up to `end`."""
    matrix, start = 0, tl.program_id(0) * tile.rows
    if spans is not None:
        matrix, start, end = find_tile(spans, tl.program_id(0), count, padded, tile.rows)
    if start < end:
        rows = start.to(tl.int64) + tl.arange(0, tile.rows)[:, None]
        outputs = tl.program_id(1) * tile.outputs + tl.arange(0, tile.outputs)
        weight_rows = (matrix * layout.outputs + tl.minimum(outputs, layout.outputs - 1)).to(tl.int64)
        sums = tl.full((tile.rows, tile.outputs), 0, tl.float32)
        for first in range(0, layout.inputs, tile.inputs):
            columns = first + tl.arange(0, tile.inputs)[None, :]
            inputs = tl.load(x + rows * layout.inputs + columns, (rows < end) & (columns < layout.inputs), 0)
            weights = dequantise_tile(pointers, layout, weight_rows, first, tile.inputs).to(inputs.dtype)
            sums = tl.dot(inputs, tl.trans(weights), sums, input_precision="ieee")
        outputs = outputs[None, :]
        places, inside = y + rows * layout.outputs + outputs, (rows < end) & (outputs < layout.outputs)
        if adds:
            sums += tl.load(places, inside, 0).to(tl.float32)
            tl.debug_barrier()  # two threads may hold one number, and neither may read what the other stored
        tl.store(places, sums, inside)
