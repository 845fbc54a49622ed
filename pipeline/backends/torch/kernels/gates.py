"""Gated activations in Triton. Their arithmetic is in float32, and is rounded once."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.specs import GELU_TANH, ClampedSwiglu, GateActivation
from pipeline.backends.torch.kernels.rows import TILE_NUMBERS, row_tile, strided_rows

GELU_LINEAR, GELU_CUBIC = map(tl.constexpr, GELU_TANH)


class Gate(NamedTuple):
    """An activation in the form that a kernel is compiled for."""

    name: str
    alpha: float = 0.0
    limit: float = 0.0

    @staticmethod
    def of(activation: GateActivation) -> "Gate":
        if isinstance(activation, ClampedSwiglu):
            return Gate("clamped_swiglu", activation.alpha, activation.limit)
        return Gate(activation)


def gate(x: Tensor, activation: GateActivation, values: Tensor) -> Tensor:
    """The activation of `x`, which may be one column, times `values`."""
    x, values, (count, size) = strided_rows(x), strided_rows(values), values.shape
    y, (height, width, warps) = values.new_empty(count, size), row_tile(min(size, TILE_NUMBERS))
    grid = triton.cdiv(count, height), triton.cdiv(size, width)
    constants = Gate.of(activation), x.shape[1] < size, size, height, width
    _gate[grid](x, x.stride(0), values, values.stride(0), y, count, *constants, num_warps=warps)
    return y


@triton.jit(do_not_specialize=["count"])
def _gate(
    x,
    x_stride,
    values,
    values_stride,
    y,
    count,
    kind: tl.constexpr,
    one_column: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    columns = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    inside = (rows < count) & (columns < size)
    if one_column:
        gates = tl.load(x + rows * x_stride, rows < count, 0)
    else:
        gates = tl.load(x + rows * x_stride + columns, inside, 0)
    numbers = tl.load(values + rows * values_stride + columns, inside, 0)
    tl.store(y + rows * size + columns, gated(gates.to(tl.float32), numbers.to(tl.float32), kind), inside)


@triton.jit
def gated(x, values, kind: tl.constexpr):
    if kind.name == "clamped_swiglu":
        x = clipped(x, -float("inf"), kind.limit)
        values = clipped(values, -kind.limit, kind.limit) + 1
        factors = x * tl.sigmoid(x * kind.alpha)
    elif kind.name == "silu":
        factors = silu(x)
    elif kind.name == "sigmoid":
        factors = tl.sigmoid(x)
    elif kind.name == "gelu_tanh":
        factors = x * tl.sigmoid(x * (x * x * GELU_CUBIC + GELU_LINEAR))
    elif kind.name == "gelu":
        factors = x * 0.5 * (1 + tl.erf(x * 0.5**0.5))
    else:
        tl.static_assert(kind.name == "relu")
        factors = tl.where(x < 0, 0, x)
    return factors * values


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


@triton.jit
def clipped(x, low, high):
    """NaN stays NaN, so that its row fails. A GPU's minimum and maximum would hide it."""
    return tl.where(x < low, low, tl.where(x > high, high, x))
