"""A mixture of experts (MoE), and the MLP that some models run beside it for every token."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from pipeline.backends.protocols import Activations, Experts, Matrix, Norm, Operations
from pipeline.backends.quantised.blocks import QuantisedBlocks, split
from pipeline.backends.specs import Activation, Expert, ExpertBiases, MoeRouting
from pipeline.errors import Refusal
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.mlp import Mlp, MlpSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import Linear

LINEAR_EXPERTS = WeightNames()  # quantisers give each expert modules with the usual names, whatever its family


@dataclass(frozen=True)
class SharedMlpSpec:
    """A shared expert of any size, run as a plain MLP. Its modules are named within the layer."""

    mlp: MlpSpec
    module: str
    gate: str | None = None  # a projection to one number, whose sigmoid multiplies the MLP's result

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        gate = [Stack({self.gate: 1}, hidden)] if self.gate else []
        return [*self.mlp.stacks(hidden, replace(names, mlp=self.module)), *gate]

    def load(self, loader: LayerLoader) -> "SharedMlp":
        mlp = self.mlp.load(replace(loader, names=replace(loader.names, mlp=self.module)))
        if not self.gate:
            return SharedMlp(mlp, None)
        loader.backend.ops.expect_gate("sigmoid", loader.hidden_size)
        return SharedMlp(mlp, loader.matrix(Stack({self.gate: 1}, loader.hidden_size), exact=True))


class SharedMlp(NamedTuple):
    mlp: Mlp
    gate: Matrix | None

    def forward(self, x: Activations, norm: Norm, linear: Linear, add_to: Activations) -> Activations:
        if self.gate is None:
            return self.mlp.forward(x, norm, linear, add_to)
        return add_to + self.mlp.ops.gate(
            linear(x, self.gate, norm), "sigmoid", self.mlp.forward(x, norm, linear, None)
        )


@dataclass(frozen=True)
class MoeSpec:
    """Experts that are each a gated MLP."""

    experts: int  # not counting the shared ones
    size: int
    routing: MoeRouting
    routing_bias: str | None = None  # the weight in the MoE's module that has the values of `MoeRouting.bias`
    activation: Activation = "silu"
    bias: bool = False  # in the router and in the experts
    interleaved_gate: bool = False  # the outputs of a fused expert alternate between gate and up
    shared: SharedMlpSpec | None = None

    @property
    def routed_size(self) -> int:
        return self.routing.per_token * self.size

    @property
    def held(self) -> range:
        """The routed experts that are loaded."""
        return range(self.experts)

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        return self.shared.stacks(hidden, names) if self.shared else []

    def load(self, loader: LayerLoader) -> "Moe":
        return Moe(self.load_experts(loader), self.shared.load(loader) if self.shared else None, loader.backend.ops)

    def load_experts(self, loader: LayerLoader) -> Experts:
        if loader.names.moe != "mlp" and "mlp.experts.gate_up_proj" in loader:
            raise Refusal("The checkpoint's experts are fused. Save it again with save_original_format=True.")
        loader, router, routing, biases = loader.within(loader.names.moe), loader.names.router, self.routing, None
        if self.routing_bias:
            routing = replace(routing, bias=tuple(loader.tensor(self.routing_bias, self.experts).tolist()))
        if self.bias:
            routing = replace(routing, logit_bias=tuple(loader.tensor(f"{router}.bias", self.experts).tolist()))
            biases = self._biases(loader)
        return self._place(loader, loader.tensor(f"{router}.weight", self.experts, loader.hidden_size), routing, biases)

    def _place(self, loader: LayerLoader, router: Tensor, routing: MoeRouting, biases: ExpertBiases | None) -> Experts:
        return loader.backend.weights.experts(router, self._experts(loader), routing, self.activation, biases)

    def _biases(self, loader: LayerLoader) -> ExpertBiases:
        if f"experts.0.{LINEAR_EXPERTS.down}.bias" in loader:
            experts = [loader.within(f"experts.{number}") for number in self.held]
            sizes = dict.fromkeys(LINEAR_EXPERTS.gate_up, self.size) | {LINEAR_EXPERTS.down: loader.hidden_size}
            biases = ([expert.tensor(f"{name}.bias", size) for expert in experts] for name, size in sizes.items())
            return ExpertBiases(*map(torch.stack, biases))
        (gate_up, down), count = (f"{name}_bias" for name in loader.names.fused_experts), len(self.held)
        gates, ups = self._gates_and_ups(loader, gate_up, 1, count, self.size)
        return ExpertBiases(gates.contiguous(), ups.contiguous(), loader.tensor(down, count, loader.hidden_size))

    def _experts(self, loader: LayerLoader) -> Iterator[Expert]:
        """The routed experts, and then `routing.shared` of the same size, cut from one MLP to join their product."""
        if loader.names.fused_experts[0] in loader:
            yield from self._fused_experts(loader)
        else:
            yield from (_expert(loader.within(f"experts.{number}"), self.size) for number in self.held)
        if self.routing.shared:
            gate, up, down = _expert(loader.within(loader.names.shared_expert), self.routing.shared * self.size)
            if (
                self.routing.shared > 1
                and isinstance(down, QuantisedBlocks)
                and (order := down.input_order) is not None
            ):
                # Its blocks can be cut only in the codes' order, so the gate and the up take that order too.
                gate, up, down = gate[order], up[order], replace(down, input_order=None)
            sizes = [self.size] * self.routing.shared
            downs = (part.contiguous() for part in split(down, sizes, 1))
            yield from zip(split(gate, sizes), split(up, sizes), downs, strict=True)

    def _fused_experts(self, loader: LayerLoader) -> Iterator[Expert]:
        (gate_up, down), count, hidden = loader.names.fused_experts, len(self.held), loader.hidden_size
        if _is_transposed(loader):
            gates, ups = self._gates_and_ups(loader, gate_up, 2, count, hidden, self.size)
            tensors = gates.mT, ups.mT, loader.tensor(down, count, self.size, hidden).mT
        else:
            gates, ups = self._gates_and_ups(loader, gate_up, 1, count, self.size, hidden)
            tensors = gates, ups, loader.tensor(down, count, hidden, self.size)
        for one_gate, one_up, one_down in zip(*tensors, strict=True):
            yield one_gate.contiguous(), one_up.contiguous(), one_down.contiguous()

    def _gates_and_ups(self, loader: LayerLoader, name: str, axis: int, *shape: int) -> list[Tensor]:
        return loader.weights.halves(f"{loader.module}.{name}", shape, axis, self.interleaved_gate)


class Moe(NamedTuple):
    experts: Experts
    shared: SharedMlp | None
    ops: Operations

    def forward(self, x: Activations, norm: Norm, linear: Linear, add_to: Activations | None) -> Activations:
        y = self.ops.moe(self.ops.normalise(x, norm), self.experts)
        y = self.shared.forward(x, norm, linear, y) if self.shared else y
        return y if add_to is None else add_to + y


def _expert(loader: LayerLoader, size: int) -> Expert:
    names = LINEAR_EXPERTS if f"{LINEAR_EXPERTS.down}.weight" in loader else loader.names
    modules, hidden = [f"{loader.module}.{name}" for name in names.gate_up], loader.hidden_size
    rows = [size, size] if len(modules) == 1 else [size]
    gate, up = (part for module in modules for part in loader.weights.matrices(module, rows, hidden))
    return gate, up, loader.weight(names.down, hidden, size)


def _is_transposed(loader: LayerLoader) -> bool:
    """Whether fused experts are [experts, inputs, outputs]. A family may be published one way and saved the other."""
    gate_up, down = (loader.weights.shape(f"{loader.module}.{name}") for name in loader.names.fused_experts)
    return gate_up[1:2] == down[2:] == (loader.hidden_size,)  # at most one of the two is square, so both are needed
