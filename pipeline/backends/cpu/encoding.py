"""A text encoder's attention, norms and activations on the CPU."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import prefold_native as native
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.cpu.weights import LayerNorm, Norm, Table
from pipeline.backends.host_sampling import Floats
from pipeline.backends.positions import positions_in
from pipeline.backends.specs import EncoderActivation, TextAttention


class Plan(NamedTuple):
    attention: TextAttention
    lengths: NDArray[np.int32]
    angles: Floats  # with no RoPE, it has no columns
    bias: Floats | None


class CpuEncoding:
    def __init__(self, kernels: native.Device) -> None:
        self._kernels = kernels

    def distance_bias(self, scores: Tensor) -> Floats:
        return Table.of(scores.contiguous()).floats()

    def plan(self, lengths: Sequence[int], attention: TextAttention, bias: Floats | None) -> Plan:
        angles = np.empty((sum(lengths), 0), np.float32)
        if rope := attention.rope:
            angles = self._kernels.angles(positions_in(lengths), np.array(rope.frequencies, np.float32), rope.scale)
        return Plan(attention, np.array(lengths, np.int32), angles, bias)

    def attend(self, qkv: Floats, plan: Plan, norms: Sequence[native.Norm] = ()) -> Floats:
        attention, size = plan.attention, plan.attention.head_size
        if norms or attention.rope:
            queries, keys, _ = np.split(qkv, [attention.heads * size, -attention.kv_heads * size], 1)
            for heads, norm in zip((queries, keys), norms or (None, None), strict=True):
                self._kernels.rotate(heads, size, plan.angles, norm)
        return self._kernels.attend_texts(
            qkv, plan.lengths, attention.heads, attention.kv_heads, attention.scale, attention.radius, plan.bias
        )

    def normalise(self, x: Floats, norm: Norm, add_to: Floats | None = None) -> Floats:
        bias = norm.bias if isinstance(norm, LayerNorm) else None
        return self._kernels.normalise(x, norm.weight, norm.epsilon, bias, add_to)

    def activate(self, x: Floats, activation: EncoderActivation, gated: bool) -> Floats:
        self._kernels.activate(x, activation, gated)
        return x[:, : x.shape[1] // 2] if gated else x

    def download(self, x: Floats) -> Callable[[], Floats]:
        return lambda: x
