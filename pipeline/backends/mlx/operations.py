"""The arithmetic on each token, with each activation as one kernel."""

from typing import Literal

import mlx.core as mx

from pipeline.backends.device.arrays import Array
from pipeline.backends.device.operations import DeviceOperations, Norm
from pipeline.backends.specs import EncoderActivation, GateActivation


class MlxOperations(DeviceOperations):
    def gate(self, x: mx.array, activation: GateActivation, values: mx.array | None = None) -> Array:
        if values is None:  # a kernel for every shape can take no slice itself
            x, values = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
        return self.xp.fused(super().gate, x, activation, values)

    def activate(self, x: mx.array, activation: EncoderActivation | Literal["sigmoid"]) -> Array:
        return self.xp.fused(super().activate, x, activation)

    def add_residual(self, x: mx.array, y: mx.array, norm: Norm | None = None, scale: float | None = None) -> Array:
        y = self.normalise(y, norm) if norm else y
        return self.xp.fused(super().add_residual, x, y, None, scale) if scale else x + y
