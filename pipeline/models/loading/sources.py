"""What every kind of weight file gives: named tensors that are read only when asked for."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Protocol

import torch

from pipeline.backends.quantised.blocks import Weight

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)


class StoredTensor(NamedTuple):
    """A weight that has not been read yet. A quantised matrix is one of these, however many tensors hold it."""

    name: str  # as transformers would save it
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # None for a quantised matrix
    nbytes: int  # once it is read
    read: Callable[[], Weight]
    # Its slices along the first axis, each of which is read without the others. A tensor in safetensors has this.
    unstack: Callable[[], list["StoredTensor"]] | None = None

    @classmethod
    def plain(cls, name: str, shape: tuple[int, ...], dtype: torch.dtype, read: Callable[[], Weight]) -> "StoredTensor":
        return cls(name, shape, dtype, math.prod(shape) * dtype.itemsize, read)

    def slices(self) -> list["StoredTensor"]:
        assert self.unstack
        return self.unstack()

    @property
    def is_quantised(self) -> bool:
        return self.dtype is None

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOAT_TYPES


class WeightSource(Protocol):
    """A checkpoint's weight files. It can be pickled, so that each rank of tensor parallelism opens them for itself."""

    @property
    def files(self) -> list[Path]: ...

    def open(self) -> dict[str, StoredTensor]:
        """The weights by name. Only headers are read, and whatever is inconsistent in them is refused.

        Quantised experts come apart, as `experts.N.` and the family's names for an MLP's matrices.
        """
