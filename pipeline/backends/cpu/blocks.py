"""Hands quantised blocks to the native kernels, which repack the codes and keep every weight as it is."""

from collections.abc import Sequence

import numpy as np
import prefold_native as native
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.host_sampling import Floats
from pipeline.backends.quantised.blocks import QuantisedBlocks


def pack_blocks(
    kernels: native.Device, parts: Sequence[QuantisedBlocks], round_inputs: bool, bias: Floats | None, gated: bool
) -> native.Matrix:
    """The parts have one layout."""
    first = parts[0]
    types = [
        ([str(tensor.dtype).removeprefix("torch.") for tensor in scales.tensors], scales.span)
        for scales in filter(None, (first.scales, first.offsets))
    ]
    order = None if first.input_order is None else first.input_order.numpy().astype(np.int32)
    layout = first.columns, np.array(first.levels, np.float32), first.block_size, types, order
    arrays = [[_bytes(tensor) for tensor in part.tensors] for part in parts]
    return kernels.pack_blocks(arrays, layout, round_inputs, bias, gated)


def _bytes(tensor: Tensor) -> NDArray[np.uint8]:
    """Copies only if a row's numbers lie apart. Not with torch, whose idle threads would spin against ours."""
    numbers = tensor.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]).numpy()
    return (numbers if numbers.strides[1] == numbers.itemsize else numbers.copy()).view(np.uint8)
