"""The matrices that MLX multiplies by itself, and the ways in which several make one.

Each is a named tuple of arrays and settings. A stack of experts is the same tuple with one more axis on every array.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from pipeline.backends.device.operations import DeviceWeights, GroupedWeights
from pipeline.backends.mlx.stream import values_of

Tree = TypeVar("Tree")


class MlxMatrix(DeviceWeights, GroupedWeights, Protocol):
    """One matrix, which can also be stacked with others like it."""


def map_arrays(function: Callable[..., Any], *trees: Tree) -> Tree:
    """Apply a function to the arrays at each place in matrices that are alike. The rest is as in the first."""
    mapped = tree_map(lambda *leaves: function(*leaves) if isinstance(leaves[0], mx.array) else leaves[0], *trees)
    return cast(Tree, mapped)


class Plain(NamedTuple):
    matrix: mx.array
    on_gpu: bool  # on a CPU, MLX has a grouped product only in float32

    def multiply(self, x: mx.array) -> mx.array:
        return x @ self.matrix.T

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        rows = (x if self.on_gpu else x.astype(mx.float32))[:, None]
        y = mx.gather_mm(rows, self.matrix.swapaxes(1, 2), rhs_indices=groups, sorted_indices=True)
        return y[:, 0].astype(x.dtype)

    def rows(self, indexes: mx.array) -> mx.array:
        return self.matrix[indexes]


class Format(NamedTuple):
    """One of MLX's quantised formats, under the names of its arguments."""

    group_size: int
    bits: int
    mode: str = "affine"


class Quantised(NamedTuple):
    """A matrix in one of MLX's quantised formats. Its rows may be longer than its inputs, to fill their last group."""

    codes: mx.array
    scales: mx.array
    offsets: mx.array | None  # in the affine mode
    factors: mx.array | None  # in float32, one for each row, which MLX's formats have no place for
    format: Format
    columns: int
    on_gpu: bool

    def multiply(self, x: mx.array) -> mx.array:
        y = mx.quantized_matmul(self._inputs(x), self.codes, self.scales, self.offsets, True, *self.format)
        return y if self.factors is None else (y * self.factors).astype(x.dtype)

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        rows = self._inputs(x if self.on_gpu else x.astype(mx.float32))[:, None]
        settings = {"rhs_indices": groups, "sorted_indices": True, **self.format._asdict()}
        y = mx.gather_qmm(rows, self.codes, self.scales, self.offsets, **settings)[:, 0]
        return (y if self.factors is None else y * self.factors[groups]).astype(x.dtype)

    def rows(self, indexes: mx.array) -> mx.array:
        some = map_arrays(lambda array: array[indexes], self)
        rows = mx.dequantize(some.codes, some.scales, some.offsets, *self.format)[:, : self.columns]
        return rows if some.factors is None else rows * some.factors[:, None]

    def _inputs(self, x: mx.array) -> mx.array:
        if self.factors is not None and x.dtype == mx.float16:  # the sums would overflow before their factors apply
            x = x.astype(mx.float32)
        padding = self.scales.shape[-1] * self.format.group_size - self.columns
        return mx.pad(x, [(0, 0), (0, padding)]) if padding else x


class Reordered(NamedTuple):
    """A matrix whose columns are not in the order of its inputs."""

    matrix: MlxMatrix
    order: mx.array  # the input that each column multiplies

    def multiply(self, x: mx.array) -> mx.array:
        return cast(mx.array, self.matrix.multiply(x[:, self.order]))

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        return cast(mx.array, self.matrix.multiply_groups(mx.take_along_axis(x, self.order[groups], 1), groups))

    def rows(self, indexes: mx.array) -> mx.array:
        return cast(mx.array, self.matrix.rows(indexes)[:, mx.argsort(self.order)])


class Joined(NamedTuple):
    """Matrices of different layouts with the same inputs, whose outputs go side by side."""

    parts: tuple[GroupedWeights, ...]

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        return mx.concatenate([part.multiply_groups(x, groups) for part in self.parts], 1)


class Runs(NamedTuple):
    """Experts of different layouts, as a stack for each run of them that are alike."""

    stacks: tuple[GroupedWeights, ...]
    starts: tuple[int, ...]  # the first expert of each

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        """This waits for `groups`. Without them, every stack would have to multiply every row."""
        bounds = [*np.searchsorted(values_of(groups), self.starts).tolist(), len(x)]
        runs = zip(self.stacks, self.starts, pairwise(bounds), strict=True)
        return mx.concatenate(
            [stack.multiply_groups(x[at:end], groups[at:end] - first) for stack, first, (at, end) in runs if at < end]
        )
