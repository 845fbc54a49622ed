"""Matrices as MLX holds them: plain, or quantised in groups along each row."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import mlx.core as mx

from pipeline.backends.bridge import to_mlx
from pipeline.backends.protocol import Quantised, Weight

BITS_AND_GROUP_SIZES = {"int8": (8, 64), "int4": (4, 32)}


@dataclass(frozen=True)
class Weights:
    arrays: tuple[mx.array, ...]  # the matrix; or its codes, its scales and, in the affine mode, its offsets
    bits: int | None = None
    group_size: int | None = None
    mode: str = "affine"
    padding: int = 0  # zeros that fill a row's last group

    @classmethod
    def load(cls, weight: Weight, dtype: mx.Dtype, precision: str = "full") -> "Weights":
        if isinstance(weight, Quantised):
            arrays = (to_mlx(tensor) for tensor in weight.tensors)
            cast = (each.astype(dtype) if mx.issubdtype(each.dtype, mx.floating) else each for each in arrays)
            return cls(tuple(cast), weight.bits, weight.group_size, weight.mode)
        matrix = to_mlx(weight).astype(dtype)
        if precision == "full":
            return cls((matrix,))
        bits, group_size = BITS_AND_GROUP_SIZES[precision]
        padding = -matrix.shape[1] % group_size
        quantised = mx.quantize(mx.pad(matrix, [(0, 0), (0, padding)]), group_size, bits)
        return cls(tuple(quantised), bits, group_size, padding=padding)

    def multiply(self, x: mx.array) -> mx.array:
        if self.bits is None:
            return x @ self.arrays[0].T
        if self.padding:
            x = mx.pad(x, [(0, 0), (0, self.padding)])
        return mx.quantized_matmul(x, *_unpacked(self.arrays), True, self.group_size, self.bits, self.mode)

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        """Of `grouped` weights. `groups` names each row's matrix, and ascends."""
        rows = mx.pad(x, [(0, 0), (0, self.padding)])[:, None]
        if self.bits is None:
            return mx.gather_mm(rows, self.arrays[0].swapaxes(1, 2), rhs_indices=groups, sorted_indices=True)[:, 0]
        format = {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}
        return mx.gather_qmm(rows, *_unpacked(self.arrays), rhs_indices=groups, sorted_indices=True, **format)[:, 0]  # type: ignore[arg-type]

    def rows(self, indexes: mx.array) -> mx.array:
        rows = [array[indexes] for array in self.arrays]
        if self.bits is None:
            return rows[0]
        return mx.dequantize(*_unpacked(rows), self.group_size, self.bits, self.mode)


def _unpacked(arrays: Sequence[mx.array]) -> tuple[mx.array, mx.array, mx.array | None]:
    return arrays[0], arrays[1], arrays[2] if len(arrays) > 2 else None


def stacked(parts: Sequence[Weights]) -> list[Weights]:
    """One matrix, unless a checkpoint has given its parts different formats."""
    if len({replace(part, arrays=()) for part in parts}) > 1:
        return list(parts)
    columns = zip(*(part.arrays for part in parts), strict=True)
    return [replace(parts[0], arrays=tuple(mx.concatenate(list(column)) for column in columns))]


def grouped(parts: Sequence[Weights]) -> Weights:
    columns = zip(*(part.arrays for part in parts), strict=True)
    return replace(parts[0], arrays=tuple(mx.stack(list(column)) for column in columns))
