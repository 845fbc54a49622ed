"""A gated MLP."""

from dataclasses import dataclass
from typing import NamedTuple

from pipeline.backends.protocols import Activations, Matrix, Norm, Operations
from pipeline.backends.specs import Activation
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import Linear


@dataclass(frozen=True)
class MlpSpec:
    size: int
    activation: Activation
    bias: bool = False
    routed_size = 0

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        rows = (self.size, self.size) if len(names.gate_up) == 1 else self.size
        gate_up = Stack(dict.fromkeys(names.gate_up, rows), hidden, self.bias)
        return [gate_up.within(names.mlp), Stack({names.down: hidden}, self.size, self.bias).within(names.mlp)]

    def load(self, loader: LayerLoader) -> "Mlp":
        gate_up, down = self.stacks(loader.hidden_size, loader.names)
        fused = loader.fuses_gate and self.activation == "silu"
        activation = None if fused else self.activation
        loader.backend.ops.expect_gate(self.activation, self.size)
        return Mlp(loader.matrix(gate_up, gated=fused), loader.matrix(down), activation, loader.backend.ops)


class Mlp(NamedTuple):
    gate_up: Matrix
    down: Matrix
    activation: Activation | None  # None if the first product applies it
    ops: Operations

    def forward(self, x: Activations, norm: Norm, linear: Linear, add_to: Activations | None) -> Activations:
        inner = linear(x, self.gate_up, norm)
        return linear(self.ops.gate(inner, self.activation) if self.activation else inner, self.down, add_to=add_to)
