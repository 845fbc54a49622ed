"""The arithmetic on each token in few launches: Triton's kernels where they passed a trial, and torch's own fusions."""

from typing import cast

import torch
from torch import Tensor

from pipeline.backends.device.operations import DeviceOperations, Matrix, Norm
from pipeline.backends.specs import GateActivation
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.backends.torch.matrices import DenseWeights, QuantisedWeights
from pipeline.backends.torch.trials import Trials, agree, noise

TRIAL_ROWS = 5


class FusedOperations(DeviceOperations):
    """A norm or gate of a size that was not expected while the model loaded has had no trial, and is left to torch."""

    xp: TorchArrays

    def __init__(self, xp: TorchArrays, dtype: str, trials: Trials) -> None:
        super().__init__(xp, dtype)
        self.stock, self._trials = DeviceOperations(xp, dtype), trials
        self._norms: set[int] = set()
        self._gates: set[tuple[GateActivation, int]] = set()

    def expect_norm(self, norm: Norm) -> None:
        size = len(norm.weight)

        def agrees() -> bool:
            from pipeline.backends.torch.kernels.norms import rms_norm

            x, residual, weights = self._noise(3, TRIAL_ROWS, size)
            own = norm._replace(weight=weights[0].clone())  # the trial is for every norm of this size
            added = self.stock.add_residual(residual, x, own, 0.5)
            return agree(rms_norm(x, own), self.stock.normalise(x, own)) and agree(
                rms_norm(x, own, residual, 0.5), added
            )

        if norm.bias is None and self._trials.tries_triton and self._trials.passes("Triton's RMS norm", size, agrees):
            self._norms.add(size)

    def expect_gate(self, activation: GateActivation, size: int) -> None:
        def agrees() -> bool:
            from pipeline.backends.torch.kernels.gates import gate

            gates, values = (4 * self._noise(TRIAL_ROWS, 2 * size)).chunk(2, 1)
            forms = [gates, gates[:, :1].clone()] if activation == "sigmoid" else [gates]
            return all(agree(gate(x, activation, values), self.stock.gate(x, activation, values)) for x in forms)

        if self._trials.tries_triton and self._trials.passes("Triton's gated activation", (activation, size), agrees):
            self._gates.add((activation, size))

    def linear(self, x: Tensor, matrix: Matrix, norm: Norm | None = None, add_to: Tensor | None = None) -> Tensor:
        x = self.normalise(x, norm) if norm else x
        weights, *others = cast(list[DenseWeights | QuantisedWeights], matrix.parts)
        if add_to is not None and not others and matrix.bias is None and not matrix.gated:
            return weights.add_product(x, add_to)
        if others or not isinstance(weights, DenseWeights):
            return cast(Tensor, super().linear(x, matrix, None, add_to))
        y = torch.nn.functional.linear(x, weights.tensor, matrix.bias)
        y = self.gate(y, "silu") if matrix.gated else y
        return y if add_to is None else add_to + y

    def normalise(self, x: Tensor, norm: Norm) -> Tensor:
        if not self._has_kernel(norm):
            return cast(Tensor, super().normalise(x, norm))
        from pipeline.backends.torch.kernels.norms import rms_norm

        return rms_norm(x, norm)

    def add_residual(self, x: Tensor, y: Tensor, norm: Norm | None = None, scale: float | None = None) -> Tensor:
        if not (norm and self._has_kernel(norm)):
            return x.add(self.normalise(y, norm) if norm else y, alpha=scale or 1)
        from pipeline.backends.torch.kernels.norms import rms_norm

        return rms_norm(y, norm, x, scale or 1)

    def gate(self, x: Tensor, activation: GateActivation, values: Tensor | None = None) -> Tensor:
        if values is None:
            x, values = x.chunk(2, 1)
        if (activation, values.shape[1]) not in self._gates:
            return cast(Tensor, super().gate(x, activation, values))
        from pipeline.backends.torch.kernels.gates import gate

        return gate(x, activation, values)

    def _has_kernel(self, norm: Norm) -> bool:
        return norm.bias is None and len(norm.weight) in self._norms

    def _noise(self, *shape: int) -> Tensor:
        return noise(shape, self.xp.device, getattr(torch, self.dtype))
