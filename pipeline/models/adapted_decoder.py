"""The decoder with LoRA adapters. They are never merged, so one step may hold rows of several adapters, and of none."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch

from pipeline.backends.protocols import Activations, Backend, Matrix, Norm
from pipeline.core.step import Step
from pipeline.models.architecture import Architecture
from pipeline.models.decoder import Decoder
from pipeline.models.layers.loader import Stack
from pipeline.models.layers.parts import Linear
from pipeline.models.loading.adapter import Adapter, Factors
from pipeline.models.loading.weights import Weights

IDLE_ADAPTERS = 8  # kept on the device beside those in use

Pairs = dict[int, tuple[Matrix, Matrix]]  # an adapter's down and up matrices, by the `id` of the matrix they add to


class AdaptedDecoder(Decoder):
    fuses_gate = False  # an adapter adds to the product before the gate

    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        super().__init__(architecture, weights, backend)
        self._loaded: OrderedDict[Adapter, Pairs] = OrderedDict()

    def _linear(self, step: Step, tokens: Sequence[int]) -> Linear:
        ops, groups = self.backend.ops, []
        for adapter, indexes in step.adapters.items():
            own = set(indexes)
            if rows := [row for row, token in enumerate(tokens) if token in own]:
                groups.append((self._pairs(adapter), None if len(rows) == len(tokens) else ops.upload(np.array(rows))))
        while len(self._loaded) > len(step.adapters) + IDLE_ADAPTERS:
            self._loaded.popitem(last=False)

        def linear(
            x: Activations, matrix: Matrix, norm: Norm | None = None, add_to: Activations | None = None
        ) -> Activations:
            y = ops.linear(x, matrix, norm, add_to)
            for pairs, rows in groups:
                if id(matrix) in pairs:
                    down, up = pairs[id(matrix)]
                    if rows is None:
                        y = ops.linear(ops.linear(x, down, norm), up, add_to=y)
                    else:
                        y[rows] = ops.linear(ops.linear(x[rows], down, norm), up, add_to=y[rows])
            return y

        return linear

    def _pairs(self, adapter: Adapter) -> Pairs:
        if adapter not in self._loaded:
            factors = adapter.factors(self.architecture)
            self._loaded[adapter] = {
                id(matrix): self._stacked(factors, stack)
                for matrix, stack in self._matrices
                if any(module in factors for module in stack.projections)
            }
        self._loaded.move_to_end(adapter)
        return self._loaded[adapter]

    def _stacked(self, factors: Factors, stack: Stack) -> tuple[Matrix, Matrix]:
        """One pair of matrices for several stacked projections. One that the adapter leaves alone has rank zero."""
        pairs = [
            factors.get(module, (torch.zeros(0, inputs), torch.zeros(outputs, 0)))
            for module, (outputs, inputs) in stack.shapes.items()
        ]
        (downs, ups), matrix = zip(*pairs, strict=True), self.backend.weights.matrix
        return matrix([torch.cat(downs)], exact=True), matrix([stack.ordered(torch.block_diag(*ups))], exact=True)
