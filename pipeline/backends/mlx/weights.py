"""Loads weights as MLX holds them: plain, or quantised in groups along each row."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import mlx.core as mx
import torch
from torch import Tensor, nn

from pipeline.backends.bridge import to_mlx
from pipeline.backends.device.operations import DeviceWeights, Experts, Matrix, Norm, move_modules
from pipeline.backends.mlx.arrays import MlxArrays
from pipeline.backends.moe_routing import Router
from pipeline.backends.quantised.blocks import QuantisedBlocks, Weight
from pipeline.backends.specs import Activation, Expert, ExpertBiases, MoeRouting

BITS_AND_GROUP_SIZES = {"int8": (8, 64), "int4": (4, 32)}


@dataclass(frozen=True)
class MlxWeights:
    arrays: tuple[mx.array, ...]  # the matrix; or its codes, its scales and, in the affine mode, its offsets
    bits: int | None = None
    group_size: int | None = None
    mode: str = "affine"
    padding: int = 0  # zeros that fill a row's last group
    groups_in_float32: bool = False  # the only type in which MLX has a grouped product on a CPU

    def multiply(self, x: mx.array) -> mx.array:
        if self.bits is None:
            return x @ self.arrays[0].T
        if self.padding:
            x = mx.pad(x, [(0, 0), (0, self.padding)])
        return mx.quantized_matmul(x, *_unpacked(self.arrays), True, self.group_size, self.bits, self.mode)

    def multiply_groups(self, x: mx.array, groups: mx.array) -> mx.array:
        rows = mx.pad(x.astype(mx.float32) if self.groups_in_float32 else x, [(0, 0), (0, self.padding)])[:, None]
        if self.bits is None:
            y = mx.gather_mm(rows, self.arrays[0].swapaxes(1, 2), rhs_indices=groups, sorted_indices=True)
        else:
            format = {"group_size": self.group_size, "bits": self.bits, "mode": self.mode}
            y = mx.gather_qmm(rows, *_unpacked(self.arrays), rhs_indices=groups, sorted_indices=True, **format)  # type: ignore[arg-type]
        return y[:, 0].astype(x.dtype)

    def rows(self, indexes: mx.array) -> mx.array:
        rows = [array[indexes] for array in self.arrays]
        return rows[0] if self.bits is None else mx.dequantize(*_unpacked(rows), self.group_size, self.bits, self.mode)


def _unpacked(arrays: Sequence[mx.array]) -> tuple[mx.array, mx.array, mx.array | None]:
    return arrays[0], arrays[1], arrays[2] if len(arrays) > 2 else None


class MlxWeightLoader:
    """Evaluates each weight as it loads, so that its source is freed and any thread may use it."""

    quantised_precisions = ("full",)

    def __init__(self, xp: MlxArrays, dtype: str, precision: str, on_gpu: bool, on_metal: bool) -> None:
        self._xp, self._dtype, self._precision, self._on_gpu, self._on_metal = xp, dtype, precision, on_gpu, on_metal

    def table(self, weight: Weight, tied_to: Matrix | None = None) -> DeviceWeights:
        return (tied_to if tied_to and self._precision == "full" else self.matrix([weight], exact=True)).parts[0]

    def matrix(
        self, parts: Sequence[Weight], biases: Sequence[Tensor] = (), gated: bool = False, exact: bool = False
    ) -> Matrix:
        bias = self._xp.from_torch(torch.cat(list(biases)), self._dtype) if biases else None
        stacked = self._stacked(parts, "full" if exact else self._precision)
        return Matrix(stacked, sum(part.arrays[0].shape[0] for part in stacked), bias, gated)

    def experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        precision, load = self._precision, self._xp.from_torch
        pairs = [self._stacked([gate, up], precision) + self._stacked([down], precision) for gate, up, down in weights]
        gate_up, down = (self._grouped(matrices) for matrices in zip(*pairs, strict=True))
        router_matrix = MlxWeights((load(router, "float32"),))
        loaded = (load(torch.cat(biases[:2], 1), self._dtype), load(biases.down, self._dtype)) if biases else None
        return Experts(router_matrix, Router(self._xp, routing, len(pairs)), gate_up, down, activation, loaded)

    def head_matrices(self, weights: Tensor) -> mx.array:
        return self._xp.from_torch(weights, self._dtype)

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        shift = None if bias is None else self._xp.from_torch(bias, self._dtype)
        return Norm(self._xp.from_torch(weight, self._dtype), epsilon, shift)

    def sinks(self, scores: Tensor) -> mx.array:
        return self._xp.from_torch(scores, self._dtype)

    def place(self, modules: nn.Module, is_encoder: bool = False) -> tuple[torch.device, torch.dtype]:
        """The modules stay in torch: on the same GPU if torch can reach it, and otherwise on the CPU."""
        if self._on_metal and torch.backends.mps.is_available():
            return move_modules(modules, torch.device("mps"), self._dtype)
        return move_modules(modules, torch.device("cpu"), "float32")

    def _load(self, weight: Weight, precision: str) -> MlxWeights:
        dtype = getattr(mx, self._dtype)
        if isinstance(weight, QuantisedBlocks):
            weight = weight.float()
        matrix = to_mlx(weight).astype(dtype)
        if precision == "full":
            return MlxWeights((matrix,))
        bits, group_size = BITS_AND_GROUP_SIZES[precision]
        padding = -matrix.shape[1] % group_size
        quantised = mx.quantize(mx.pad(matrix, [(0, 0), (0, padding)]), group_size, bits)
        return MlxWeights(tuple(quantised), bits, group_size, padding=padding)

    def _stacked(self, weights: Sequence[Weight], precision: str) -> list[MlxWeights]:
        """Join matrices by rows into one, unless the checkpoint gave them different formats."""
        parts = [self._load(weight, precision) for weight in weights]
        if len({replace(part, arrays=()) for part in parts}) == 1:
            columns = zip(*(part.arrays for part in parts), strict=True)
            parts = [replace(parts[0], arrays=tuple(mx.concatenate(list(column)) for column in columns))]
        mx.eval([part.arrays for part in parts])
        return parts

    def _grouped(self, experts: Sequence[MlxWeights]) -> MlxWeights:
        arrays = tuple(mx.stack(list(column)) for column in zip(*(expert.arrays for expert in experts), strict=True))
        mx.eval(arrays)
        return replace(experts[0], arrays=arrays, groups_in_float32=not self._on_gpu)
