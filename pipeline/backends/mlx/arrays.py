"""`Arrays` in MLX."""

from collections.abc import Callable, Sequence
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.mlx.fusion import Fusion
from pipeline.backends.mlx.stream import StepStream, evaluate, to_mlx, to_torch


class MlxArrays:
    where, broadcast_to, exp = staticmethod(mx.where), staticmethod(mx.broadcast_to), staticmethod(mx.exp)
    tanh, sigmoid, clip = staticmethod(mx.tanh), staticmethod(mx.sigmoid), staticmethod(mx.clip)
    concatenate = staticmethod(mx.concatenate)
    rms_norm, layer_norm = staticmethod(mx.fast.rms_norm), staticmethod(mx.fast.layer_norm)
    to_torch = staticmethod(to_torch)

    def __init__(self, stream: StepStream, fused: Fusion, writes: Callable[[], list[mx.array]]) -> None:
        """MLX is lazy, so nothing runs until a download, which ends a step and computes its `writes` too."""
        self._stream, self.fused, self._writes = stream, fused, writes

    def from_torch(self, tensor: Tensor, dtype: str) -> mx.array:
        array = self.cast(to_mlx(tensor), dtype)
        evaluate(array)
        return array

    def upload(self, values: NDArray[Any]) -> mx.array:
        return mx.array(values.astype(np.int32) if values.dtype == np.int64 else values)

    def download(self, arrays: Sequence[mx.array]) -> Callable[[], list[NDArray[Any]]]:
        return self._stream.finish(arrays, self._writes())

    def launch(self, arrays: Sequence[mx.array]) -> None:
        self._stream.launch(arrays)

    def cast(self, x: mx.array, dtype: str) -> mx.array:
        return x.astype(getattr(mx, dtype))

    def arange(self, count: int) -> mx.array:
        return mx.arange(count)

    def silu(self, x: mx.array) -> mx.array:
        return x * mx.sigmoid(x)

    def gelu(self, x: mx.array) -> mx.array:
        return self.fused(_gelu, x)

    def max(self, x: mx.array) -> mx.array:
        return x.max(-1, keepdims=True)

    def argmax(self, x: mx.array) -> mx.array:
        return x.argmax(-1, keepdims=True).astype(mx.int32)

    def argsort(self, x: mx.array) -> mx.array:
        return mx.argsort(-x, axis=-1).astype(mx.int32)

    def top(self, x: mx.array, count: int) -> mx.array:
        unordered = mx.argpartition(-x, count - 1, axis=-1)[:, :count]
        return self.take(unordered, self.argsort(self.take(x, unordered)))

    def take(self, x: mx.array, indexes: mx.array) -> mx.array:
        return mx.take_along_axis(x, indexes, -1)

    def attend(self, queries: mx.array, keys: mx.array, values: mx.array, mask: mx.array, scale: float) -> mx.array:
        return mx.fast.scaled_dot_product_attention(queries, keys, values, scale=scale, mask=mask)

    def after(self, x: mx.array, earlier: Sequence[mx.array]) -> mx.array:
        return mx.depends([x], list(earlier))[0] if earlier else x

    def put(self, x: mx.array, indexes: mx.array, values: mx.array) -> mx.array:
        return mx.put_along_axis(x, indexes, values, -1)


def _gelu(x: mx.array) -> mx.array:
    return x * (1 + mx.erf(x * 0.5**0.5)) / 2
