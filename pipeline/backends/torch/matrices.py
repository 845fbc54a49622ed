"""The forms of a matrix on the device: plain or quantised, and alone or in a stack with one for each expert."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.backends.torch.products import PlainProducts, Spans


class DenseWeights(NamedTuple):
    tensor: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def multiply(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.tensor)

    def add_product(self, x: Tensor, add_to: Tensor) -> Tensor:
        return add_to.addmm_(x, self.tensor.T)

    def multiply_members(self, x: Tensor, groups: Tensor, members: Tensor) -> Tensor:
        ends = torch.searchsorted(groups, members, right=True, out_int32=True)
        return nn.functional.grouped_mm(x, self.tensor.transpose(1, 2), offs=ends)

    def rows(self, indexes: Tensor) -> Tensor:
        return self.tensor[indexes]


class QuantisedWeights(NamedTuple):
    products: PlainProducts
    dtype: torch.dtype
    input_orders: Tensor | None  # a row for each matrix

    @property
    def shape(self) -> tuple[int, ...]:
        """A stack's matrices follow each other by rows."""
        return len(self.products.blocks), self.products.blocks.columns

    def multiply(self, x: Tensor) -> Tensor:
        return self.products.multiply(self._ordered(x))

    def add_product(self, x: Tensor, add_to: Tensor) -> Tensor:
        return self.products.multiply(self._ordered(x), add_to.contiguous())

    def multiply_members(self, x: Tensor, groups: Tensor, members: Tensor) -> Tensor:
        return self.multiply_spans(x, Spans.of(groups, members))

    def multiply_spans(self, x: Tensor, spans: Spans, covered: float = 1.0) -> Tensor:
        if self.input_orders is not None:
            x = x.gather(1, self.input_orders[spans.owners(len(x))])
        return self.products.multiply_spans(x, spans, covered)

    def rows(self, indexes: Tensor) -> Tensor:
        rows = self.products.dequantise(indexes, self.dtype)
        return rows if self.input_orders is None else torch.empty_like(rows).index_copy_(1, self.input_orders[0], rows)

    def _ordered(self, x: Tensor) -> Tensor:
        return x if self.input_orders is None else x[:, self.input_orders[0]]


class Stack(NamedTuple):
    """The matrices of those experts that have one layout."""

    weights: DenseWeights | QuantisedWeights
    members: Tensor  # their numbers, which ascend
    is_member: Tensor  # for each expert of the layer, and for a pick of none

    def multiply(self, x: Tensor, groups: Tensor) -> Tensor:
        """The rows of other experts come back with any numbers in them."""
        return self.weights.multiply_members(x, groups, self.members)


class ExpertWeights(NamedTuple):
    """A matrix for each expert. Nearly always there is one part, with one stack."""

    parts: Sequence[Sequence[Stack]]  # their results lie side by side

    @property
    def stacks(self) -> list[Stack]:
        return [stack for part in self.parts for stack in part]

    def with_plain_stacks(self, form: Callable[[Tensor], DenseWeights]) -> "ExpertWeights":
        def changed(stack: Stack) -> Stack:
            weights = stack.weights
            return stack._replace(weights=form(weights.tensor)) if isinstance(weights, DenseWeights) else stack

        return ExpertWeights([[changed(stack) for stack in part] for part in self.parts])

    def multiply_groups(self, x: Tensor, groups: Tensor) -> Tensor:
        results = []
        for first, *others in self.parts:
            y = first.multiply(x, groups)
            for stack in others:
                y = torch.where(stack.is_member[groups, None], stack.multiply(x, groups), y)
            results.append(y)
        return torch.cat(results, 1) if len(results) > 1 else results[0]
