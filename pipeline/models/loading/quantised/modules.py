"""Gathers the tensors of each quantised module, so that a format's reader only has to say what they mean."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from typing import Any, cast

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.quantised.experts import Experts
from pipeline.models.loading.sources import StoredTensor

# A module that has one of these is quantised.
PARTS = {"qweight", "qzeros", "g_idx", "blocks", "scales", "weight_packed", "weight_scale", "weight_scale_inv"}
# For rounding activations and the KV cache. We do not round those as the checkpoint did, so these are not needed.
OF_ACTIVATIONS = re.compile(r"(input|output|activation|q|k|v|kv)_(global_)?(scale|scale_ub|zero_point)")
SCALE_TYPES = (torch.float32, torch.float16, torch.bfloat16)
FIX = "Download the checkpoint again, or use another quantisation of the model."


class Module:
    """The tensors of one quantised module. A reader takes those that it uses."""

    def __init__(self, name: str, parts: dict[str, StoredTensor]) -> None:
        self.name, self.parts = name, parts

    def __contains__(self, part: str) -> bool:
        return part in self.parts

    def take(self, part: str, types: Collection[torch.dtype], axes: int | None = None) -> StoredTensor:
        if part not in self:
            raise Refusal(f"The checkpoint has no {self.name}.{part}, which its quantisation calls for. {FIX}")
        tensor = self.parts.pop(part)
        if tensor.dtype not in types:
            raise damaged(tensor, f"is {tensor.dtype}, and its format has {' or '.join(map(str, types))}")
        if axes and (len(tensor.shape) != axes or 0 in tensor.shape):
            raise damaged(tensor, f"has shape {tensor.shape}, and its format has {axes} axes, none of them empty")
        return tensor

    def matrix(self, shape: tuple[int, int], nbytes: int, read: Callable[[], QuantisedBlocks]) -> StoredTensor:
        """The module's weight. A tensor that is left over might change its meaning, so it is refused."""
        for part, tensor in self.parts.items():
            if not part.endswith("bias") and not OF_ACTIVATIONS.fullmatch(part):
                raise damaged(tensor, "has no place in the quantisation that the config declares")
        return StoredTensor(f"{self.name}.weight", shape, None, nbytes, read)


class ModuleReader(ABC):
    """A format that stores each quantised matrix as a few tensors of its module.

    Which modules are quantised, and in which of the config's schemes, is told from their tensors. The patterns in a
    config match the names that some version of transformers had in memory, which are often not those on disk.
    """

    def __init__(self, settings: dict[str, Any], config: Any, architecture: Architecture) -> None:
        self._experts = Experts.of(architecture)
        self.configure(settings)

    @abstractmethod
    def configure(self, settings: dict[str, Any]) -> None:
        """Take what is needed from the settings, and refuse those that cannot be read."""

    @abstractmethod
    def matrix(self, module: Module) -> StoredTensor:
        """Check the module's headers, and say how to read it."""

    def decode(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        modules: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in self._experts.unstacked(tensors).items():
            module, _, part = name.rpartition(".")
            modules[module][part] = tensor
        decoded: dict[str, StoredTensor] = {}
        for name, parts in modules.items():
            if PARTS & parts.keys() or ("weight" in parts and not parts["weight"].is_float):
                weight = self.matrix(Module(name, parts))
                parts = {"weight": weight} | {part: tensor for part, tensor in parts.items() if part.endswith("bias")}
            decoded |= {f"{name}.{part}" if name else part: tensor for part, tensor in parts.items()}
        return self._experts.with_gates_apart(decoded)


def damaged(tensor: StoredTensor, fault: str) -> Refusal:
    return Refusal(f"The tensor {tensor.name} {fault}. {FIX}")


def unsupported(what: str) -> Refusal:
    return Refusal(f"This checkpoint {what}, which cannot be read. Use another quantisation of the model.")


def check_shape(tensor: StoredTensor, shapes: Iterable[tuple[int, ...]]) -> None:
    if tensor.shape not in (shapes := list(dict.fromkeys(shapes))):
        implied = " or ".join(map(str, shapes))
        raise damaged(
            tensor, f"has shape {tensor.shape}, but the config and the module's other tensors imply {implied}"
        )


def read(tensor: StoredTensor) -> Tensor:
    return cast(Tensor, tensor.read())
