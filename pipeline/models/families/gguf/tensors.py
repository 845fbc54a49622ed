"""Hands out a GGUF file's tensors once each, checking their shapes, and rearranges them without reading them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import Weight
from pipeline.errors import Refusal
from pipeline.models.families.gguf.metadata import ORIGINAL
from pipeline.models.loading.sources import StoredTensor

Named = dict[str, StoredTensor]
FIX = "Download or convert it again."


@dataclass(frozen=True)
class Tensors:
    """The tensors that have not been taken yet. Every name that its methods take comes after `prefix`."""

    left: Named
    prefix: str = ""

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.left or f"{self.prefix}{name}.0" in self.left

    def layer(self, index: int) -> "Tensors":
        return Tensors(self.left, f"blk.{index}.")

    def shape(self, name: str) -> tuple[int, ...]:
        if self.prefix + name not in self.left:
            raise Refusal(f"The GGUF file has no tensor {self.prefix}{name}, which its metadata calls for. {FIX}")
        return self.left[self.prefix + name].shape

    def take(self, name: str, *shape: int) -> StoredTensor:
        """The tensor in this shape. llama.cpp's tools add and drop axes of length one, so those do not count."""
        if f"{self.prefix}{name}.0" in self.left:
            parts = [self.take(f"{name}.{index}", *shape[1:]) for index in range(shape[0])]
            return computed(lambda *slices: torch.stack(slices), shape, *parts)
        found = self.shape(name)
        if [size for size in found if size != 1] != [size for size in shape if size != 1]:
            raise Refusal(
                f"The tensor {self.prefix}{name} has shape {found}, but the file's metadata implies {shape}. {FIX}"
            )
        stored = self.left.pop(self.prefix + name)
        return stored if found == shape else reshaped(stored, *shape)

    def take_fused(self, fused: str, rows: Mapping[str, int], end: str, *shape: int) -> list[StoredTensor]:
        """Tensors with these numbers of rows, which some files stack into one. `end` follows each name."""
        if f"{fused}.{end}" not in self:
            return [self.take(f"{name}.{end}", count, *shape) for name, count in rows.items()]
        whole = self.take(f"{fused}.{end}", sum(rows.values()), *shape)
        ends = accumulate(rows.values())
        return [rows_of(whole, range(last - count, last)) for count, last in zip(rows.values(), ends, strict=True)]

    def drop(self, *starts: str) -> None:
        """Leave out the tensors whose names start so, which the model's answers do not depend on."""
        prefixes = tuple(self.prefix + start for start in starts)
        for name in [name for name in self.left if name.startswith(prefixes)]:
            del self.left[name]

    def check_all_taken(self) -> None:
        if self.left:
            name = next(iter(self.left))
            raise Refusal(f"The GGUF file has a tensor {name}, which the built-in model has no place for. {ORIGINAL}")


def within(module: str, weights: Named) -> Named:
    return {f"{module}.{name}": stored for name, stored in weights.items()} if module else weights


def rows_of(stored: StoredTensor, rows: Tensor | range) -> StoredTensor:
    """These rows, in this order. They are copied, so that they do not keep the others in memory."""
    shape, nbytes = (len(rows), *stored.shape[1:]), stored.nbytes * len(rows) // stored.shape[0]
    return stored._replace(shape=shape, nbytes=nbytes, read=partial(_read_rows, stored, rows))


def with_columns(stored: StoredTensor, order: Tensor) -> StoredTensor:
    def read() -> Weight:
        weight = stored.read()
        return weight[:, order] if isinstance(weight, Tensor) else weight.take_columns(order)

    return stored._replace(read=read)


def computed(function: Callable[..., Tensor], shape: tuple[int, ...], *parts: StoredTensor) -> StoredTensor:
    """A function of small tensors, in float32."""

    def read() -> Tensor:
        return function(*(part.read().float() for part in parts))

    return StoredTensor.plain(parts[0].name, shape, torch.float32, read)


def reshaped(stored: StoredTensor, *shape: int) -> StoredTensor:
    return computed(lambda tensor: tensor.reshape(shape), shape, stored)


def log_of_rates(stored: StoredTensor) -> StoredTensor:
    """A recurrent layer's `A_log`, from the negative rates that GGUF holds."""
    return computed(lambda rates: (-rates).log(), stored.shape, stored)


def transposed_order(groups: int, outer: int, inner: int, size: int = 1) -> Tensor:
    """The order of rows that turns [groups, outer, inner, size] into [groups, inner, outer, size]."""
    return torch.arange(groups * outer * inner * size).view(groups, outer, inner, size).transpose(1, 2).flatten()


def _read_rows(stored: StoredTensor, rows: Tensor | range) -> Weight:
    return stored.read()[torch.arange(rows.start, rows.stop) if isinstance(rows, range) else rows]
