"""Loads weights as torch tensors on the device."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pipeline.backends.device.operations import DeviceWeights, Experts, Matrix, Norm, move_modules
from pipeline.backends.moe_routing import Router
from pipeline.backends.specs import Activation, Expert, ExpertBiases, MoeRouting
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.errors import Refusal, first_line


class DenseWeights(NamedTuple):
    tensor: Tensor

    def multiply(self, x: Tensor) -> Tensor:
        return nn.functional.linear(x, self.tensor)

    def multiply_groups(self, x: Tensor, groups: Tensor) -> Tensor:
        ends = torch.searchsorted(groups, torch.arange(len(self.tensor), device=x.device), right=True, out_int32=True)
        return nn.functional.grouped_mm(x, self.tensor.transpose(1, 2), offs=ends)

    def rows(self, indexes: Tensor) -> Tensor:
        return self.tensor[indexes]


class TorchWeightLoader:
    quantised_precisions = ("full",)

    def __init__(self, xp: TorchArrays, dtype: str) -> None:
        self._xp, self._dtype = xp, dtype

    def table(self, weight: Tensor, tied_to: Matrix | None = None) -> DeviceWeights:
        return (tied_to or self.matrix([weight])).parts[0]

    def matrix(
        self, parts: Sequence[Tensor], biases: Sequence[Tensor] = (), gated: bool = False, exact: bool = False
    ) -> Matrix:
        weights = self._stacked(parts)
        return Matrix([DenseWeights(weights)], len(weights), self._stacked(biases) if biases else None, gated)

    def experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        pairs = [(self._stacked([gate, up]), self._stacked([down])) for gate, up, down in weights]
        gate_up, down = (DenseWeights(torch.stack(matrices)) for matrices in zip(*pairs, strict=True))
        if any(size % 8 for size in down.tensor.shape[1:]):
            raise Refusal("torch's grouped products need experts whose sizes are multiples of 8. Use hardware=cpu.")
        try:
            gate_up.multiply_groups(gate_up.tensor[0, :8].clone(), self._xp.arange(8) // 8)
        except (AttributeError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            mend = "Try a newer torch, or hardware.dtype=bfloat16"
            raise Refusal(f"Experts need torch's grouped_mm, which fails here: {first_line(error)}. {mend}.") from None
        router_matrix = DenseWeights(router.to(self._xp.device, torch.float32, copy=True))
        loaded = (self._stacked([torch.cat(biases[:2], 1)]), self._stacked([biases.down])) if biases else None
        return Experts(router_matrix, Router(self._xp, routing, len(pairs)), gate_up, down, activation, loaded)

    def head_matrices(self, weights: Tensor) -> Tensor:
        return self._stacked([weights])

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        return Norm(self._stacked([weight]), epsilon, None if bias is None else self._stacked([bias]))

    def sinks(self, scores: Tensor) -> Tensor:
        return self._stacked([scores])

    def place(self, modules: nn.Module, is_encoder: bool = False) -> tuple[torch.device, torch.dtype]:
        return move_modules(modules, self._xp.device, self._dtype)

    def _stacked(self, parts: Sequence[Tensor]) -> Tensor:
        parts = [part if isinstance(part, Tensor) else part.float() for part in parts]
        return torch.cat([part.to(self._xp.device, getattr(torch, self._dtype)) for part in parts])
