"""Loads the matrices and norms of one layer, and remembers which of the checkpoint's projections each matrix holds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from pipeline.backends.protocols import Backend, Matrix, Norm
from pipeline.backends.quantised.blocks import Weight, take_rows
from pipeline.backends.specs import Int8Form
from pipeline.models.layers.names import WeightNames
from pipeline.models.loading.weights import Weights


@dataclass(frozen=True)
class Stack:
    """Projections of the checkpoint that have the same input, and are stacked into one matrix."""

    # Each projection's module within the layer, and its rows. One that fuses several gives the rows of each.
    projections: Mapping[str, int | tuple[int, ...]]
    inputs: int
    bias: bool = False
    order: Sequence[int] | None = None  # the stacked rows that the matrix has, if it rearranges or repeats them

    @property
    def pieces(self) -> dict[str, tuple[int, ...]]:
        return {module: rows if isinstance(rows, tuple) else (rows,) for module, rows in self.projections.items()}

    @property
    def shapes(self) -> dict[str, tuple[int, int]]:
        """The outputs and inputs of each projection."""
        return {module: (sum(rows), self.inputs) for module, rows in self.pieces.items()}

    def within(self, module: str) -> "Stack":
        return replace(self, projections={f"{module}.{name}": rows for name, rows in self.projections.items()})

    def ordered(self, rows: Tensor) -> Tensor:
        return rows if self.order is None else rows[torch.as_tensor(self.order)]


@dataclass(frozen=True)
class LayerLoader:
    """Every name that its methods take is within `module`."""

    weights: Weights
    backend: Backend
    hidden_size: int
    names: WeightNames
    norm_epsilon: float
    norm_offset: int
    fuses_gate: bool
    module: str = "model"
    loaded: list[tuple[Matrix, Stack]] = field(default_factory=list)  # with the projections' full names

    def within(self, module: str) -> "LayerLoader":
        """A loader for a module inside this one. The two share `loaded`."""
        return replace(self, module=f"{self.module}.{module}") if module else self

    def __contains__(self, name: str) -> bool:
        return f"{self.module}.{name}" in self.weights

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.weights.get(f"{self.module}.{name}", *shape)

    def weight(self, module: str, rows: int, inputs: int) -> Weight:
        """A module's matrix as the checkpoint has it, which may be quantised."""
        return self.weights.matrix(f"{self.module}.{module}", rows, inputs)

    def norm(self, module: str, size: int) -> Norm:
        """An RMS norm, with the model's epsilon and offset."""
        weight = self.tensor(f"{module}.weight", size)
        weight = weight.float() + self.norm_offset if self.norm_offset else weight
        return self.backend.weights.norm(weight, self.norm_epsilon)

    def unweighted_norm(self, size: int) -> Norm:
        return self.backend.weights.norm(torch.ones(size), self.norm_epsilon)

    def matrix(self, stack: Stack, gated: bool = False, exact: bool = False, int8_form: Int8Form = "int8") -> Matrix:
        """The other arguments are as in `WeightLoader.matrix`."""
        stack = stack.within(self.module)
        parts: list[Weight] = []
        biases: list[Tensor] = []
        for module, rows in stack.pieces.items():
            parts += self.weights.matrices(module, rows, stack.inputs)
            if stack.bias:
                biases += self.weights.pieces(f"{module}.bias", rows)
        if stack.order is not None:
            parts = take_rows(parts, torch.as_tensor(stack.order))
            biases = [stack.ordered(torch.cat(biases))] if biases else []
        matrix = self.backend.weights.matrix(parts, biases, gated, exact, int8_form)
        self.loaded.append((matrix, stack))
        return matrix
