"""Gives a quantised matrix Triton's products if they agree with stock PyTorch's on it, and otherwise those."""

import logging
import os
from collections.abc import Callable, Hashable, Iterator
from operator import methodcaller
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks
from pipeline.backends.torch.products import PlainProducts, Spans
from pipeline.errors import first_line

if TYPE_CHECKING:
    from pipeline.backends.torch.kernels.products import TritonProducts

# Shares of the largest result. That of float32 is too small for TF32 to pass.
TOLERANCES = {torch.float32: 5e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
log = logging.getLogger("prefold")


class ProductChooser:
    """A kernel is compiled for each layout and shape, so each has a trial. They run while the model loads."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._tries_triton = device.type == "cuda" or os.environ.get("TRITON_INTERPRET") == "1"
        self._faults: dict[Hashable, str] = {}

    def products(self, blocks: QuantisedBlocks, count: int, grouped: bool) -> PlainProducts:
        """`blocks` is one matrix, or a stack of `count` for `grouped` products."""
        plain, kind = PlainProducts(blocks, count), (blocks.layout, len(blocks), count, grouped)
        if not self._tries_triton:
            return plain
        if kind not in self._faults:
            fault = self._fault(plain, grouped)
            if fault and not any(self._faults.values()):
                effect = "Quantised weights are dequantised in PyTorch at each step, which is slower"
                log.warning(f"Warning: the Triton kernels cannot run: {fault}. {effect}.")
            self._faults[kind] = fault
        return plain if self._faults[kind] else _in_triton(plain)

    def _fault(self, plain: PlainProducts, grouped: bool) -> str:
        """Why Triton cannot serve these matrices, or an empty string if it can."""
        try:
            kernels = _in_triton(plain)
            if all(_agree(trial(kernels), trial(plain)) for trial in self._trials(kernels, grouped)):
                return ""
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a missing package, no C compiler, a GPU that it does not know
            return first_line(error).rstrip(".")
        return "their answers differ from stock PyTorch's"

    def _trials(self, kernels: "TritonProducts", grouped: bool) -> Iterator[Callable[[PlainProducts], Tensor]]:
        blocks, device, noise = kernels.blocks, kernels.blocks.codes.device, torch.Generator().manual_seed(0)
        indexes = torch.randint(len(blocks), (19,), generator=noise).to(device)
        yield methodcaller("dequantise", indexes, self._dtype)
        for rows in kernels.trial_rows:
            x = torch.randn(rows, blocks.columns, generator=noise).to(device, self._dtype)
            if grouped:
                sizes = torch.randint(kernels.count, (rows,), generator=noise).bincount(minlength=kernels.count)
                sizes = sizes.to(device, torch.int32)
                ends = sizes.cumsum(0, dtype=torch.int32)
                yield methodcaller("multiply_spans", x, Spans(ends - sizes, ends))
            else:
                yield methodcaller("multiply", x)


def _in_triton(plain: PlainProducts) -> "TritonProducts":
    from pipeline.backends.torch.kernels.products import TritonProducts

    return TritonProducts(plain.blocks, plain.count)


def _agree(found: Tensor, expected: Tensor) -> bool:
    return bool((found - expected).abs().max() <= TOLERANCES[expected.dtype] * expected.abs().max())
