"""Packs a checkpoint's weights for the native kernels."""

import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import groupby
from typing import Any, NamedTuple, cast

import numpy as np
import prefold_native as native
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from pipeline.backends.cpu.blocks import pack_blocks
from pipeline.backends.device.arrays import Arrays
from pipeline.backends.host_sampling import Floats
from pipeline.backends.moe_routing import Router
from pipeline.backends.quantised.blocks import QuantisedBlocks, Weight, layout_of
from pipeline.backends.quantised.codes import E4M3
from pipeline.backends.specs import Activation, EncoderLayers, Expert, ExpertBiases, Int8Form, MoeRouting

SHORT_FORMATS = {"int8": "int8_short", "int4": "int4_short"}


class Table(NamedTuple):
    """Numbers in the checkpoint's own type. NumPy has no bfloat16, so 16-bit ones are held as their bits."""

    raw: NDArray[Any]
    dtype: str

    @classmethod
    def of(cls, weight: Tensor) -> "Table":
        bits = weight if weight.dtype == torch.float32 else weight.view(torch.uint16)
        return cls(bits.numpy(), str(weight.dtype).removeprefix("torch."))

    def floats(self) -> Floats:
        """Widen it to float32. Not with torch, whose idle threads would spin against ours."""
        if self.dtype == "bfloat16":
            return (self.raw.astype(np.uint32) << 16).view(np.float32)
        return self.raw.view(self.dtype).astype(np.float32)


class LayerNorm(NamedTuple):
    weight: Floats
    epsilon: float
    bias: Floats


class Experts(NamedTuple):
    router_matrix: native.Matrix
    router: Router
    matrices: list[tuple[native.Matrix, native.Matrix]]  # each expert's gate and up, and its down
    activation: Activation | None  # None if it is fused into the first product


Norm = native.Norm | LayerNorm


class _RoutingArrays:
    """The part of `Arrays` that `Router` uses, in NumPy."""

    upload, concatenate, where = staticmethod(np.asarray), staticmethod(np.concatenate), staticmethod(np.where)
    exp, broadcast_to = staticmethod(np.exp), staticmethod(np.broadcast_to)

    def max(self, x: Floats) -> Floats:
        return np.asarray(x.max(1, keepdims=True))

    def top(self, x: Floats, count: int) -> NDArray[np.intp]:
        return np.argsort(-x, 1, kind="stable")[:, :count]

    def take(self, x: Floats, indexes: NDArray[np.intp]) -> Floats:
        return np.take_along_axis(x, indexes, 1)


class CpuWeightLoader:
    quantised_precisions = ("full", "int8")

    def __init__(
        self,
        kernels: native.Device,
        precision: str,
        short_sums: bool = True,
        cache_dtype: str = "float16",
        threads: int = 1,
    ) -> None:
        self._kernels, self._precision, self._threads = kernels, precision, threads
        # Whether products and attention both are. Only then may a speed-up change a media model's released bits.
        self.in_integers = precision in ("int8", "int4") and cache_dtype == "k16v8"
        self.has_short_sums = precision in SHORT_FORMATS and kernels.instruction_set == "avx2"
        self.sums_short = short_sums and self.has_short_sums
        self._has_noted_fp8 = False
        self.torch_threads = ExitStack()  # closing it gives torch back the threads that `place` took

    def table(self, weight: Weight, tied_to: native.Matrix | None = None) -> Table | native.Matrix:
        """A quantised table is a packed matrix, whose rows the kernels dequantise."""
        return Table.of(weight.contiguous()) if isinstance(weight, Tensor) else tied_to or self.matrix([weight])

    def matrix(
        self,
        parts: Sequence[Weight],
        biases: Sequence[Tensor] = (),
        gated: bool = False,
        exact: bool = False,
        int8_form: Int8Form = "int8",
    ) -> native.Matrix:
        bias = np.concatenate([Table.of(bias).floats() for bias in biases]) if biases else None
        precision = "full" if exact else self._precision
        if precision == "int8" and all(isinstance(part, Tensor) for part in parts):
            precision = int8_form
        runs = [list(run) for _, run in groupby(parts, layout_of)]
        if len(runs) == 1:
            return self._pack(runs[0], precision, bias, gated)
        ends = np.cumsum([sum(map(len, run)) for run in runs])
        own_biases = [None] * len(runs) if bias is None else np.split(bias, ends[:-1])
        matrices = [self._pack(run, precision, own) for run, own in zip(runs, own_biases, strict=True)]
        return self._kernels.stack(matrices, gated)

    def experts(
        self,
        router: Tensor,
        weights: Iterable[Expert],
        routing: MoeRouting,
        activation: Activation = "silu",
        biases: ExpertBiases | None = None,
    ) -> Experts:
        fused, matrices = activation == "silu", []
        for number, (gate, up, down) in enumerate(weights):
            own = [bias[number] for bias in biases or ()]
            matrices.append((self.matrix([gate, up], own[:2], gated=fused), self.matrix([down], own[2:])))
        routes = Router(cast(Arrays, _RoutingArrays()), routing, len(matrices))
        return Experts(self.matrix([router], exact=True), routes, matrices, None if fused else activation)

    def head_matrices(self, weights: Tensor) -> list[native.Matrix]:
        return [self.matrix([head], exact=True) for head in weights]

    def norm(self, weight: Tensor, epsilon: float, bias: Tensor | None = None) -> Norm:
        scales = Table.of(weight).floats()
        return native.Norm(scales, epsilon) if bias is None else LayerNorm(scales, epsilon, Table.of(bias).floats())

    def sinks(self, scores: Tensor) -> Floats:
        return Table.of(scores).floats()

    def place(
        self, modules: nn.Module, encoder_layers: EncoderLayers | None = None
    ) -> tuple[torch.device, torch.dtype]:
        if encoder_layers is not None:
            from pipeline.backends.cpu.media_encoder.swap import Swapper  # slow to import, and only media needs it

            precision = "int8" if self._precision == "int4" else self._precision
            pack = CpuWeightLoader(self._kernels, precision, self.sums_short).matrix
            Swapper(self._kernels, pack, self._threads, self.in_integers, encoder_layers).swap_within(modules)
        # torch's idle threads would spin against ours, and their number would change the bits.
        self.torch_threads.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        modules.float()
        return torch.device("cpu"), torch.float32

    def _pack(self, parts: list[Any], precision: str, bias: Floats | None, gated: bool = False) -> native.Matrix:
        """The parts are all plain, or all quantised in one layout."""
        if isinstance(parts[0], QuantisedBlocks):
            if precision == "int8" and parts[0].levels == E4M3:
                self._note_fp8()
            return pack_blocks(self._kernels, parts, precision == "int8", bias, gated)
        if len({part.dtype for part in parts}) > 1:
            parts = [part.float() for part in parts]
        raw, (dtype, *_) = zip(*map(Table.of, parts), strict=True)
        format = SHORT_FORMATS.get(precision, precision) if self.sums_short else precision
        return self._kernels.pack(list(raw), dtype, dtype if precision == "full" else format, bias, gated)

    def _note_fp8(self) -> None:
        if not self._has_noted_fp8:
            self._has_noted_fp8 = True
            logging.getLogger("prefold").warning(
                "Note: FP8 weights have no integer product, so model.precision=int8 leaves their activations as "
                "floats. It is faster with integer or 4-bit weights, such as Q8_0's or W8A8's."
            )
