"""Loads weights onto the device: as torch tensors, or as the codes and scales of quantised blocks."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor, nn

from pipeline.backends.device.operations import DeviceWeights, Experts, Matrix, Norm, move_modules
from pipeline.backends.moe_routing import Router
from pipeline.backends.quantised.blocks import QuantisedBlocks, Weight, joined, layout_of
from pipeline.backends.specs import Activation, EncoderLayers, Expert, ExpertBiases, Int8Form, MoeRouting
from pipeline.backends.torch.choose_experts import ExpertChooser
from pipeline.backends.torch.choose_products import ProductChooser
from pipeline.backends.torch.matrices import DenseWeights, ExpertWeights, QuantisedWeights, Stack
from pipeline.backends.torch.operations import FusedOperations
from pipeline.backends.torch.products import WORKING_BYTES
from pipeline.backends.torch.rounding import rounded
from pipeline.backends.torch.trials import Trials

Pieces = Sequence[Weight]  # of one matrix, in the order of its rows and all of one layout


class TorchWeightLoader:
    quantised_precisions = ("full",)  # `int8` would round the activations, and these products never do
    has_short_sums = False

    def __init__(self, ops: FusedOperations, precision: str, trials: Trials) -> None:
        self._ops, self._xp, self._dtype, self._precision = ops, ops.xp, ops.dtype, precision
        self._chooser, self._expert_chooser = (
            ProductChooser(trials, getattr(torch, ops.dtype)),
            ExpertChooser(ops, trials),
        )
        self.working_bytes = 0  # what a product may need to dequantise the weights that have been loaded

    def table(self, weight: Weight, tied_to: Matrix | None = None) -> DeviceWeights:
        return (tied_to if tied_to and self._precision == "full" else self.matrix([weight], exact=True)).parts[0]

    def matrix(
        self,
        parts: Sequence[Weight],
        biases: Sequence[Tensor] = (),
        gated: bool = False,
        exact: bool = False,
        int8_form: Int8Form = "int8",
    ) -> Matrix:
        runs = joined([self._upload(part, exact) for part in parts])
        weights = [DenseWeights(run) if isinstance(run, Tensor) else self._quantised([[run]]) for run in runs]
        outputs = sum(map(len, runs))
        if gated:
            self._ops.expect_gate("silu", outputs // 2)
        return Matrix(weights, outputs, self._stacked(biases) if biases else None, gated)

    def experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        return self._expert_chooser.choose(self._stock_experts(router, weights, routing, activation, biases))

    def share_of_experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation,
        biases: ExpertBiases | None,
    ) -> Experts:
        """One rank's experts, of a layer that is spread over several."""
        if biases:  # a row of zeros, for the picks of other ranks' experts
            biases = ExpertBiases(*(nn.functional.pad(part, (0, 0, 0, 1)) for part in biases))
        stock = self._stock_experts(router, weights, routing, activation, biases)
        return self._expert_chooser.choose(stock._replace(is_share=True))

    def _stock_experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation,
        biases: ExpertBiases | None,
    ) -> Experts:
        gates, ups, downs = zip(*([self._upload(part) for part in expert] for expert in weights), strict=True)
        gate_up, down = self._grouped(gates, ups), self._grouped(downs)
        loaded = (self._stacked([torch.cat(biases[:2], 1)]), self._stacked([biases.down])) if biases else None
        return Experts(*self.router(router, routing), gate_up, down, activation, loaded)

    def router(self, matrix: Tensor, routing: MoeRouting) -> tuple[DenseWeights, Router]:
        stock = Router(self._xp, routing, len(matrix) + routing.shared)
        return DenseWeights(matrix.to(self._xp.device, torch.float32, copy=True)), self._expert_chooser.router(stock)

    def head_matrices(self, weights: Tensor) -> Tensor:
        return self._stacked([weights])

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        norm = Norm(self._stacked([weight]), epsilon, None if bias is None else self._stacked([bias]))
        self._ops.expect_norm(norm)
        return norm

    def sinks(self, scores: Tensor) -> Tensor:
        return self._stacked([scores])

    def place(
        self, modules: nn.Module, encoder_layers: EncoderLayers | None = None
    ) -> tuple[torch.device, torch.dtype]:
        return move_modules(modules, self._xp.device, self._dtype)

    def _stacked(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.to(self._xp.device, getattr(torch, self._dtype)) for part in parts])

    def _upload(self, weight: Weight, exact: bool = False) -> Weight:
        if isinstance(weight, QuantisedBlocks):
            return weight.copy_to(self._xp.device)
        if exact or self._precision == "full":
            return self._stacked([weight])
        return rounded(weight, self._precision, self._xp.device)

    def _grouped(self, *projections: Sequence[Weight]) -> ExpertWeights:
        """Projections with the same input, each with a matrix for each expert. Where they can, they share a product."""
        experts = list(zip(*projections, strict=True))
        if all(len({layout_of(piece) for piece in pieces}) == 1 for pieces in experts):
            return ExpertWeights([self._stacks(experts)])
        return ExpertWeights([self._stacks([[matrix] for matrix in matrices]) for matrices in projections])

    def _stacks(self, experts: Sequence[Pieces]) -> list[Stack]:
        kinds: dict[Hashable, list[int]] = defaultdict(list)
        for number, (piece, *_) in enumerate(experts):
            kinds[_stack_layout(piece)].append(number)
        stacks, upload = [], self._xp.upload
        for members in kinds.values():
            matrices = [experts[number] for number in members]
            is_plain = isinstance(matrices[0][0], Tensor)
            weights = self._plain(matrices) if is_plain else self._quantised(matrices, grouped=True)
            stacks.append(Stack(weights, upload(np.array(members)), upload(np.isin(range(len(experts) + 1), members))))
        return stacks

    def _plain(self, matrices: Sequence[Pieces]) -> DenseWeights:
        rows = torch.cat([cast(Tensor, piece) for pieces in matrices for piece in pieces])
        return DenseWeights(rows.view(len(matrices), -1, rows.shape[1]))

    def _quantised(self, matrices: Sequence[Pieces], grouped: bool = False) -> QuantisedWeights:
        quantised = cast(Sequence[Sequence[QuantisedBlocks]], matrices)
        (stack,) = joined([replace(piece, input_order=None) for pieces in quantised for piece in pieces])
        orders = [pieces[0].input_order for pieces in quantised if pieces[0].input_order is not None]
        input_orders = torch.stack(orders).to(self._xp.device, torch.int64) if orders else None
        self.working_bytes = WORKING_BYTES
        products = self._chooser.products(cast(QuantisedBlocks, stack), len(matrices), grouped)
        return QuantisedWeights(products, getattr(torch, self._dtype), input_orders)


def _stack_layout(weight: Weight) -> Hashable:
    """The experts of a stack may each order their inputs in their own way."""
    if isinstance(weight, Tensor):
        return None
    return replace(weight, input_order=None).layout, weight.input_order is None
