"""Takes stacks of quantised experts apart, so that each expert's gate, up and down is a module of its own."""

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.layers.mlp_and_moe import MlpAndMoeSpec
from pipeline.models.layers.moe import LINEAR_EXPERTS, MoeSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.loading.sources import StoredTensor

Parts = dict[str, StoredTensor]
GATE_UP, DOWN = "gate_up_proj", LINEAR_EXPERTS.down
FUSED_EXPERT = re.compile(rf"(?P<expert>.*\.experts\.\d+)\.{GATE_UP}\.weight")


class Experts(NamedTuple):
    names: WeightNames
    hidden_size: int
    number: int  # in a layer
    interleaved: bool  # the rows of a fused expert alternate between gate and up

    @classmethod
    def of(cls, architecture: Architecture) -> "Experts":
        specs = (layer.mlp.moe if isinstance(layer.mlp, MlpAndMoeSpec) else layer.mlp for layer in architecture.layers)
        found = ((spec.experts, spec.interleaved_gate) for spec in specs if isinstance(spec, MoeSpec))
        return cls(architecture.names, architecture.hidden_size, *next(found, (0, False)))

    def unstacked(self, tensors: Parts) -> Parts:
        """The tensors before decoding, with a module for each slice of a quantised stack. Nothing is read."""
        stacks = dict(zip(self.names.fused_experts, (GATE_UP, DOWN), strict=True))
        stacks = {name.removesuffix(".weight"): matrix for name, matrix in stacks.items()}
        pattern = re.compile(
            rf"(?P<moe>.*\.)(?P<stack>{'|'.join(map(re.escape, stacks))})(?:[._](?!bias)(?P<part>\w+))?"
        )
        layers: dict[str, dict[str, Parts]] = defaultdict(lambda: {GATE_UP: {}, DOWN: {}})
        for name, tensor in tensors.items():
            if found := pattern.fullmatch(name):
                layers[found["moe"]][stacks[found["stack"]]][_part_name(found["part"])] = tensor

        result = dict(tensors)
        for moe, matrices in layers.items():
            every = (tensor for parts in matrices.values() for tensor in parts.values())
            if not any(len(tensor.shape) > 2 and not tensor.is_float for tensor in every):
                continue
            transposed = self._is_transposed(matrices)
            for matrix, parts in matrices.items():
                for part, stack in parts.items():
                    del result[stack.name]
                    for number, tensor in enumerate(_slices(stack, self.number, transposed)):
                        result[f"{moe}experts.{number}.{matrix}.{part}"] = tensor
        return result

    def with_gates_apart(self, tensors: Parts) -> Parts:
        """The decoded weights, with each fused expert as its gate and its up."""
        result = dict(tensors)
        for name, tensor in tensors.items():
            if not (found := FUSED_EXPERT.fullmatch(name)):
                continue
            if len(tensor.shape) != 2 or tensor.shape[0] % 2:
                raise Refusal(f"The weight {name} has shape {tensor.shape}, which is not that of a gate and an up.")
            del result[name]
            rows, size = range(tensor.shape[0]), tensor.shape[0] // 2
            halves = (rows[::2], rows[1::2]) if self.interleaved else (rows[:size], rows[size:])
            for matrix, half in zip(LINEAR_EXPERTS.gate_up, halves, strict=True):
                own_name = f"{found['expert']}.{matrix}.weight"
                result[own_name] = _rows(tensor, half)._replace(name=own_name)
        return result

    def _is_transposed(self, matrices: dict[str, Parts]) -> bool:
        """Whether the stacks are [experts, inputs, outputs]. If down is square, gate_up has more outputs."""
        gate_up, down = (parts["weight"].shape[1:] if "weight" in parts else () for parts in matrices.values())
        if len(gate_up) != 2 or down[1:] != (self.hidden_size,):
            return False
        return down[0] != down[1] or gate_up[1] > gate_up[0]


def _part_name(suffix: str | None) -> str:
    """`down_proj_scale_inv` is to the stack `down_proj` what `weight_scale_inv` is to a module's `weight`."""
    if suffix in ("packed", "shape", "scale", "scale_inv", "global_scale", "zero_point"):
        return f"weight_{suffix}"
    return suffix or "weight"


def _slices(stack: StoredTensor, count: int, transposed: bool) -> list[StoredTensor]:
    is_of_the_stack = stack.name.endswith("_shape") and len(stack.shape) == 1
    if is_of_the_stack or (math.prod(stack.shape) == 1 and stack.shape[:1] != (count,)):  # or one scale for all
        return [stack] * count
    if stack.shape[:1] != (count,) or stack.unstack is None:
        raise Refusal(f"The tensor {stack.name} has shape {stack.shape}, but config.json has {count} experts.")
    if not transposed or len(stack.shape) != 3:
        return stack.unstack()
    return [_changed(tensor, tensor.shape[::-1], _transposed) for tensor in stack.unstack()]


def _transposed(matrix: torch.Tensor) -> torch.Tensor:
    return matrix.T.contiguous()


def _rows(tensor: StoredTensor, rows: range) -> StoredTensor:
    return _changed(tensor, (len(rows), tensor.shape[1]), lambda weight: weight[torch.tensor(rows)])


def _changed(tensor: StoredTensor, shape: tuple[int, ...], change: Callable[[Any], Any]) -> StoredTensor:
    nbytes = tensor.nbytes * math.prod(shape) // max(math.prod(tensor.shape), 1)
    return StoredTensor(tensor.name, shape, tensor.dtype, nbytes, lambda: change(tensor.read()))
