"""Runs dense layers in one native call.

Between two kernels, Python would run with cold processor caches while the other cores wait.
"""

from collections.abc import Sequence
from typing import Any

import prefold_native as native

from pipeline.backends.cpu.attention import Batch, Plan
from pipeline.backends.cpu.weights import LayerNorm
from pipeline.backends.host_sampling import Floats


class CpuFusion:
    def __init__(self, kernels: native.Device) -> None:
        self._kernels = kernels

    def fuse(self, layers: Sequence[tuple[Any, ...]]) -> list[native.DenseLayer] | None:
        """Fuse the layers, or return None unless all their norms are RMS norms."""
        if any(isinstance(part, LayerNorm) for layer in layers for part in layer):
            return None
        return [native.DenseLayer(cache.memory, *weights) for cache, *weights in layers]

    def run(self, layers: list[native.DenseLayer], x: Floats, batch: Batch, rope: Floats, plan: Plan) -> None:
        self._kernels.run_layers(x, layers, rope, batch.slots, batch.copy_from, batch.copy_to, plan)
