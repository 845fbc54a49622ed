"""Weight-only products in stock PyTorch: a slice of the codes is dequantised on the device, multiplied and dropped."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from pipeline.backends.quantised.blocks import SLICE_WEIGHTS, QuantisedBlocks

WORKING_BYTES = 24 * SLICE_WEIGHTS  # a bound on what any product holds for its weights while it runs


class Spans(NamedTuple):
    """The rows of the activations that each matrix of a stack multiplies. They ascend, and may leave gaps."""

    starts: Tensor
    ends: Tensor

    @staticmethod
    def of(groups: Tensor, members: Tensor) -> "Spans":
        """The rows of each of `members`, given the group of each row. Both ascend."""
        return Spans(*(torch.searchsorted(groups, members, right=right, out_int32=True) for right in (False, True)))

    def owners(self, rows: int) -> Tensor:
        """The matrix of each row. A row in a gap is given a neighbour's."""
        places = torch.arange(rows, device=self.ends.device)
        return torch.searchsorted(self.ends, places, right=True).clamp_(max=len(self.ends) - 1)


def most_tiles(rows: int, spans: int, height: int) -> int:
    """However the rows fall into spans."""
    return (rows + min(spans, rows) * (height - 1)) // height


class PlainProducts:
    """The products of `count` matrices of one layout, whose contiguous blocks are stacked by rows on the device.

    The blocks have no `input_order`. Nothing here waits for the device.
    """

    slice_weights = SLICE_WEIGHTS

    def __init__(self, blocks: QuantisedBlocks, count: int = 1) -> None:
        self.blocks, self.count, self.outputs = blocks, count, len(blocks) // count
        self._levels = torch.tensor(blocks.levels, device=blocks.codes.device)

    def dequantise(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        columns = self.blocks.columns
        weights = rows.new_empty((len(rows), columns), dtype=dtype)
        for part in self._slices(len(rows), columns):
            blocks = self.blocks[rows[part]]
            numbers = self._levels.index_select(0, _unpacked(blocks).flatten()).view(len(blocks), -1)[:, :columns]
            numbers *= _spread(blocks.scales.float(), blocks.block_size, columns)
            if blocks.offsets:
                numbers += _spread(blocks.offsets.float(), blocks.block_size, columns)
            weights[part] = numbers
        return weights

    def multiply(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        """The product is added to `add_to`, which is contiguous, in place."""
        y = x.new_empty(len(x), self.outputs) if add_to is None else add_to
        outputs = torch.arange(self.outputs, device=x.device)
        for part in self._slices(self.outputs, self.blocks.columns):
            y[:, part].addmm_(x, self.dequantise(outputs[part], x.dtype).T, beta=0 if add_to is None else 1)
        return y

    def multiply_spans(self, x: Tensor, spans: Spans, covered: float = 1.0) -> Tensor:
        """Multiply each span by its matrix. The rows of a gap come back with any numbers in them.

        Only the device knows the spans, so they are padded to tiles of one height, and each tile gathers its matrix.
        All the tiles run, so it saves nothing to know the fraction of the rows that is `covered`.
        """
        (rows, inputs), height = x.shape, max(1, math.ceil(len(x) / self.count))
        counts = (spans.ends - spans.starts + height - 1) // height
        tile_ends = counts.cumsum(0)
        tiles = Spans(tile_ends - counts, tile_ends)
        matrices = tiles.owners(most_tiles(rows, self.count, height))
        within = torch.arange(len(matrices), device=x.device) - tiles.starts[matrices]
        places = (spans.starts[matrices] + within * height)[:, None] + torch.arange(height, device=x.device)
        places = torch.where(places < spans.ends[matrices, None], places, rows)  # padding goes to a spare row

        y, outputs = x.new_empty(rows + 1, self.outputs), torch.arange(self.outputs, device=x.device)
        for batch in self._slices(len(matrices), self.outputs * inputs):
            tile_inputs = x[places[batch].clamp(max=rows - 1)]
            for part in self._slices(self.outputs, inputs):
                chosen = matrices[batch, None] * self.outputs + outputs[part]
                y[places[batch], part] = (
                    tile_inputs @ self.dequantise(chosen.flatten(), x.dtype).view(*chosen.shape, -1).mT
                )
        return y[:rows]

    def _slices(self, count: int, weights_each: int) -> list[slice]:
        step = max(1, self.slice_weights // weights_each)
        step = step // 64 * 64 or step  # cuBLAS is fastest on aligned pieces
        return [slice(start, start + step) for start in range(0, count, step)]


def _unpacked(blocks: QuantisedBlocks) -> Tensor:
    """The codes in int32, with any that pad a row. Each period's bytes are joined into a word, which is cut up."""
    bits, packed = blocks.bits, blocks.codes
    size = math.lcm(bits, 8) // 8
    periods = pad(packed, (0, -packed.shape[1] % size)).view(len(packed), -1, size, 1)
    words = periods[:, :, 0].to(torch.int64 if size > 3 else torch.int32)
    for byte in range(1, size):
        words |= periods[:, :, byte].to(words.dtype) << 8 * byte
    shifts = torch.arange(0, 8 * size, bits, dtype=words.dtype, device=words.device)
    return (words >> shifts).bitwise_and_(2**bits - 1).int()


def _spread(numbers: Tensor, times: int, columns: int) -> Tensor:
    """Repeat each column, and keep the first `columns`."""
    return numbers[:, :, None].expand(-1, -1, min(times, columns)).flatten(1)[:, :columns]
