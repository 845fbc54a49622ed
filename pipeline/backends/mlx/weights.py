"""Loads weights as MLX holds them: plain, or quantised in groups along each row."""

import logging
from collections.abc import Iterable, Sequence
from itertools import accumulate, groupby

import mlx.core as mx
import torch
from torch import Tensor, nn

from pipeline.backends.device.operations import DeviceWeights, Experts, GroupedWeights, Matrix, Norm, move_modules
from pipeline.backends.mlx.arrays import MlxArrays
from pipeline.backends.mlx.blocks import load_blocks, needs_dequantising
from pipeline.backends.mlx.matrices import Format, Joined, MlxMatrix, Plain, Quantised, Reordered, Runs, map_arrays
from pipeline.backends.mlx.stream import evaluate, to_mlx
from pipeline.backends.moe_routing import Router
from pipeline.backends.quantised.blocks import QuantisedBlocks, Weight, joined
from pipeline.backends.specs import Activation, EncoderLayers, Expert, ExpertBiases, Int8Form, MoeRouting

FORMATS = {"int8": Format(64, 8), "int4": Format(32, 4)}


class MlxWeightLoader:
    """Evaluates each weight as it loads, so that its source is freed and any thread may use it."""

    quantised_precisions = ("full",)  # MLX's products do not round activations to integers
    has_short_sums = False

    def __init__(self, xp: MlxArrays, dtype: str, precision: str, on_gpu: bool, on_metal: bool) -> None:
        self._xp, self._dtype, self._precision, self._on_gpu, self._on_metal = xp, dtype, precision, on_gpu, on_metal
        self._has_noted_dequantising = False

    def table(self, weight: Weight, tied_to: Matrix | None = None) -> DeviceWeights:
        return tied_to.parts[0] if tied_to and self._precision == "full" else self._load(weight, "full", is_table=True)

    def matrix(
        self,
        parts: Sequence[Weight],
        biases: Sequence[Tensor] = (),
        gated: bool = False,
        exact: bool = False,
        int8_form: Int8Form = "int8",
    ) -> Matrix:
        bias = self._xp.from_torch(torch.cat(list(biases)), self._dtype) if biases else None
        return Matrix(self._joined(parts, "full" if exact else self._precision), sum(map(len, parts)), bias, gated)

    def experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        precision, load = self._precision, self._xp.from_torch
        gates_and_ups, downs = [], []
        for gate, up, down in weights:
            gates_and_ups.append(Joined(self._joined([gate, up], precision)))
            downs.append(self._load(down, precision))
        router_matrix = Plain(load(router, "float32"), self._on_gpu)
        loaded = (load(torch.cat(biases[:2], 1), self._dtype), load(biases.down, self._dtype)) if biases else None
        stacks = _stacked(gates_and_ups), _stacked(downs)
        return Experts(router_matrix, Router(self._xp, routing, len(downs)), *stacks, activation, loaded)

    def head_matrices(self, weights: Tensor) -> mx.array:
        return self._xp.from_torch(weights, self._dtype)

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        shift = None if bias is None else self._xp.from_torch(bias, self._dtype)
        return Norm(self._xp.from_torch(weight, self._dtype), epsilon, shift)

    def sinks(self, scores: Tensor) -> mx.array:
        return self._xp.from_torch(scores, self._dtype)

    def place(
        self, modules: nn.Module, encoder_layers: EncoderLayers | None = None
    ) -> tuple[torch.device, torch.dtype]:
        """The modules stay in torch: on the same GPU if torch can reach it, and otherwise on the CPU."""
        if self._on_metal and torch.backends.mps.is_available():
            return move_modules(modules, torch.device("mps"), self._dtype)
        return move_modules(modules, torch.device("cpu"), "float32")

    def _joined(self, parts: Sequence[Weight], precision: str) -> tuple[MlxMatrix, ...]:
        """Join matrices by rows into one, unless the checkpoint gave them different layouts."""
        whole = joined(parts)
        return tuple(self._load(part, precision) for part in (whole if len(whole) == 1 else parts))

    def _load(self, weight: Weight, precision: str, is_table: bool = False) -> MlxMatrix:
        if isinstance(weight, Tensor):
            loaded = self._load_plain(weight, precision)
        else:
            loaded = self._load_quantised(weight, is_table)
        evaluate(loaded)
        return loaded

    def _load_plain(self, weight: Tensor, precision: str) -> MlxMatrix:
        matrix = to_mlx(weight).astype(getattr(mx, self._dtype))
        if precision == "full":
            return Plain(matrix, self._on_gpu)
        format, columns = FORMATS[precision], matrix.shape[1]
        codes, scales, offsets = mx.quantize(mx.pad(matrix, [(0, 0), (0, -columns % format.group_size)]), *format)
        return Quantised(codes, scales, offsets, None, format, columns, self._on_gpu)

    def _load_quantised(self, weight: QuantisedBlocks, is_table: bool) -> MlxMatrix:
        matrix = load_blocks(weight, getattr(mx, self._dtype), self._on_gpu)
        if needs_dequantising(matrix) and not (is_table or self._has_noted_dequantising):
            self._has_noted_dequantising = True
            logging.getLogger("prefold").warning(
                f"Note: MLX has no product for some of the model's matrices, such as those with {weight.bits}-bit "
                f"codes in blocks of {weight.block_size}. They stay quantised, and each step dequantises them one at "
                "a time. That is slower than Q8_0, Q4_0 or one of MLX's own formats."
            )
        return matrix if weight.input_order is None else Reordered(matrix, to_mlx(weight.input_order.int()))


def _stacked(experts: Sequence[GroupedWeights]) -> GroupedWeights:
    """The experts' matrices as one stack, or as several if their layouts differ."""
    alike = groupby(experts, lambda expert: map_arrays(lambda array: (array.shape, str(array.dtype)), expert))
    runs = [list(run) for _, run in alike]
    stacks = tuple(map_arrays(lambda *arrays: mx.stack(list(arrays)), *run) for run in runs)
    evaluate(stacks)
    starts = tuple(accumulate(map(len, runs[:-1]), initial=0))
    return stacks[0] if len(stacks) == 1 else Runs(stacks, starts)
