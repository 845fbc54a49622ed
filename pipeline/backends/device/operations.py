"""The arithmetic on each token, for torch and MLX, and the forms in which they hold weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.moe_routing import Router
from pipeline.backends.specs import GELU_TANH, Activation, ClampedSwiglu, EncoderActivation, GateActivation


class DeviceWeights(Protocol):
    """A matrix on the device, plain or quantised."""

    def multiply(self, x: Array) -> Array: ...

    def rows(self, indexes: Array) -> Array: ...


class GroupedWeights(Protocol):
    """A stack of matrices on the device, one for each expert."""

    def multiply_groups(self, x: Array, groups: Array) -> Array:
        """Multiply each row by the matrix of the stack that `groups` names. `groups` must ascend."""


class Matrix(NamedTuple):
    parts: Sequence[DeviceWeights]  # several only if the checkpoint quantised them differently
    outputs: int
    bias: Array | None
    gated: bool


class Norm(NamedTuple):
    weight: Array
    epsilon: float
    bias: Array | None


class Experts(NamedTuple):
    router_matrix: DeviceWeights  # in float32
    router: Router
    gate_up: GroupedWeights
    down: GroupedWeights
    activation: Activation
    biases: tuple[Array, Array] | None  # of `gate_up` and of `down`, with a row for each expert
    kernel: Callable[[Array, "Experts", Array, Array], Array] | None = None  # that takes the place of `mix_experts`
    # Whether these are one rank's experts. A pick of `router.count` then means another rank's, and adds nothing.
    is_share: bool = False
    real_picks: float = 1.0  # the fraction of the picks that a kernel should expect to be of these experts


def move_modules(modules: nn.Module, device: torch.device, dtype: str) -> tuple[torch.device, torch.dtype]:
    """Move transformers' modules, and cast their parameters. Buffers keep their type, for the RoPE frequencies."""
    kept_in_float32 = getattr(modules, "_keep_in_fp32_modules_strict", None) or ()
    for name, parameter in modules.named_parameters():
        kind = "float32" if any(part in name for part in kept_in_float32) else dtype
        parameter.data = parameter.data.to(device, getattr(torch, kind), copy=True)
    modules.to(device)
    return device, getattr(torch, dtype)


@dataclass
class DeviceOperations:
    xp: Arrays
    dtype: str  # of the activations

    def upload(self, values: Array) -> Array:
        return self.xp.upload(values)

    def from_torch(self, tensor: Tensor) -> Array:
        return self.xp.from_torch(tensor, self.dtype)

    def to_torch(self, x: Array) -> Tensor:
        return self.xp.to_torch(x)

    def gelu(self, x: Array) -> Array:
        return self.xp.gelu(x)

    def join(self, parts: Sequence[Array]) -> Array:
        return self.xp.concatenate(list(parts), 1)

    def embed(self, table: DeviceWeights, tokens: Array) -> Array:
        return self.xp.cast(table.rows(tokens), self.dtype)

    def linear(self, x: Array, matrix: Matrix, norm: Norm | None = None, add_to: Array | None = None) -> Array:
        x = self.normalise(x, norm) if norm else x
        y = self.xp.concatenate([part.multiply(x) for part in matrix.parts], 1)
        if matrix.bias is not None:
            y = y + matrix.bias
        y = self.gate(y, "silu") if matrix.gated else y
        return y if add_to is None else add_to + y

    def normalise(self, x: Array, norm: Norm) -> Array:
        if norm.bias is None:
            return self.xp.rms_norm(x, norm.weight, norm.epsilon)
        return self.xp.layer_norm(x, norm.weight, norm.bias, norm.epsilon)

    def add_residual(self, x: Array, y: Array, norm: Norm | None = None, scale: float | None = None) -> Array:
        y = self.normalise(y, norm) if norm else y
        return x + (y * scale if scale else y)

    def expect_gate(self, activation: GateActivation, size: int) -> None:
        pass

    def gate(self, x: Array, activation: GateActivation, values: Array | None = None) -> Array:
        xp = self.xp
        if values is None:
            x, values = x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]
        if isinstance(activation, ClampedSwiglu):
            x, values = xp.clip(x, None, activation.limit), xp.clip(values, -activation.limit, activation.limit)
            return x * xp.sigmoid(x * activation.alpha) * (values + 1)
        return self.activate(x, activation) * values

    def activate(self, x: Array, activation: EncoderActivation | Literal["sigmoid"]) -> Array:
        xp = self.xp
        if activation == "gelu_tanh":
            wide = xp.cast(x, "float32")
            return xp.cast(wide / (1 + xp.exp(-wide * (GELU_TANH[0] + GELU_TANH[1] * wide * wide))), self.dtype)
        if activation == "relu":
            return x * (x > 0)
        return xp.gelu(x) if activation == "gelu" else xp.silu(x) if activation == "silu" else xp.sigmoid(x)

    def multiply_heads(self, x: Array, matrices: Array) -> Array:
        by_head = x.reshape(x.shape[0], matrices.shape[0], -1).swapaxes(0, 1)
        return (by_head @ matrices.swapaxes(1, 2)).swapaxes(0, 1).reshape(x.shape[0], -1)

    def scale_rows(self, x: Array, factors: Array) -> Array:
        return self.xp.cast(x * factors.reshape(-1, *[1] * (x.ndim - 1)), self.dtype)

    def moe(self, x: Array, experts: Experts, router_input: Array | None = None) -> Array:
        logits = experts.router_matrix.multiply(self.xp.cast(x if router_input is None else router_input, "float32"))
        return self.mix_experts(x, experts, *experts.router.route(logits))

    def mix_experts(self, x: Array, experts: Experts, picked: Array, weights: Array) -> Array:
        """The pairs of a row and an expert are sorted by expert, so that each projection is one grouped product."""
        if experts.kernel:
            return experts.kernel(x, experts, picked, weights)
        xp, weighs_inputs = self.xp, experts.router.routing.weighs_inputs
        order = xp.argsort(-picked.reshape(1, -1))
        groups, rows = picked.reshape(-1)[order[0]], x[order[0] // picked.shape[1]]
        weights = xp.cast(weights, self.dtype).reshape(-1, 1)[order[0]]
        inner = experts.gate_up.multiply_groups(rows * weights if weighs_inputs else rows, groups)
        inner = inner + experts.biases[0][groups] if experts.biases else inner
        y = experts.down.multiply_groups(self.gate(inner, experts.activation), groups)
        y = y + experts.biases[1][groups] if experts.biases else y
        y = y if weighs_inputs else y * weights
        y = y[xp.argsort(-order)[0]].reshape(*picked.shape, -1)
        return (xp.where((picked < experts.router.count)[:, :, None], y, 0) if experts.is_share else y).sum(1)
