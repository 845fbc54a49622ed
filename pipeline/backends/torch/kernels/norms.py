"""The RMS norm in Triton, with the add to the residual stream that follows a sandwich norm."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.device.operations import Norm
from pipeline.backends.torch.kernels.rows import row_tile, strided_rows


def rms_norm(x: Tensor, norm: Norm, add_to: Tensor | None = None, scale: float = 1.0) -> Tensor:
    """The norm of the last axis. With `add_to`, that plus `scale` times the norm."""
    size = len(norm.weight)
    rows, y = strided_rows(x.reshape(-1, size)), torch.empty(x.shape, dtype=x.dtype, device=x.device)
    height, width, warps = row_tile(size)
    residual = None if add_to is None else add_to.contiguous()
    arguments = rows, rows.stride(0), norm.weight, residual, y, len(rows), float(norm.epsilon), float(scale)
    _rms_norm[(triton.cdiv(len(rows), height),)](*arguments, size, height, width, num_warps=warps)
    return y


@triton.jit(do_not_specialize=["count"])
def _rms_norm(
    x, stride, weight, residual, y, count, epsilon, scale, size: tl.constexpr, height: tl.constexpr, width: tl.constexpr
):
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)[:, None]
    columns = tl.arange(0, width)[None, :]
    inside = (rows < count) & (columns < size)
    numbers = tl.load(x + rows * stride + columns, inside, 0).to(tl.float32)
    result = unit_rms(numbers, size, epsilon) * tl.load(weight + columns, columns < size, 0).to(tl.float32)
    if residual is not None:
        result = tl.load(residual + rows * size + columns, inside, 0).to(tl.float32) + result * scale
    tl.store(y + rows * size + columns, result, inside)


@triton.jit
def unit_rms(rows, size: tl.constexpr, epsilon):
    """Each row over its root mean square. Its columns past `size` must be zero."""
    return rows * tl.rsqrt(tl.sum(rows * rows, 1) / size + epsilon)[:, None]
