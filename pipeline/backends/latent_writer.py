"""The native kernel that writes an MLA cache, for use by itself on torch tensors or NumPy arrays."""

from typing import Any

import prefold_native as native
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from pipeline.core import machine

Buffer = Tensor | NDArray[Any]


class LatentWriter:
    def __init__(self, threads: int | None = None) -> None:
        self._write = native.Device(threads or machine.usable_cores()).write_latent

    def __call__(self, latent: Buffer, rotary: Buffer, cache: Buffer, slots: Buffer) -> None:
        """Put each token's `latent`, and then its `rotary`, in the row of `cache` that its slot numbers.

        `cache` is [blocks, block size, width]. A negative slot is skipped. If one is past the end, nothing is written.
        """
        self._write(*[to_dlpack(x) if isinstance(x, Tensor) else x for x in (latent, rotary, cache, slots)])
