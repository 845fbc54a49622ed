"""Chooses a quantised matrix's products: Triton's if they agree with stock PyTorch, and otherwise PyTorch's."""

from collections.abc import Callable, Iterator
from functools import partial
from operator import methodcaller
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks
from pipeline.backends.torch.products import PlainProducts, Spans
from pipeline.backends.torch.trials import Trials, agree

if TYPE_CHECKING:
    from pipeline.backends.torch.kernels.products import TritonProducts


class ProductChooser:
    """A kernel is compiled for each layout and shape, so each has a trial. They run while the model loads."""

    def __init__(self, trials: Trials, dtype: torch.dtype) -> None:
        self._record, self._dtype = trials, dtype

    def products(self, blocks: QuantisedBlocks, count: int, grouped: bool) -> PlainProducts:
        """`blocks` is one matrix, or a stack of `count` for `grouped` products."""
        plain, shape = PlainProducts(blocks, count), (blocks.layout, len(blocks), count, grouped)

        def agrees() -> bool:
            kernels = _in_triton(plain)
            return all(agree(trial(kernels), trial(plain)) for trial in self._trials(kernels, grouped))

        passes = self._record.tries_triton and self._record.passes("Triton's quantised product", shape, agrees)
        return _in_triton(plain) if passes else plain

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
                yield partial(_doubled, x)


def _doubled(x: Tensor, products: PlainProducts) -> Tensor:
    return products.multiply(x, products.multiply(x))


def _in_triton(plain: PlainProducts) -> "TritonProducts":
    from pipeline.backends.torch.kernels.products import TritonProducts

    return TritonProducts(plain.blocks, plain.count)
