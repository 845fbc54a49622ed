"""Reads a checkpoint's weights by name, as tensors or as quantised blocks, and checks them against its config."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import Weight, split
from pipeline.errors import Refusal
from pipeline.models.loading.file_versions import FileVersions
from pipeline.models.loading.sources import FLOAT_TYPES, StoredTensor, WeightSource


class ReadProgress:
    """How many bytes of the weights have been read. A tensor that is read again counts once."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._unread = {name: stored.nbytes for name, stored in tensors.items()}
        self.done, self.total = 0, sum(self._unread.values())

    @property
    def unread(self) -> set[str]:
        return set(self._unread)

    def add(self, name: str) -> None:
        self.done += self._unread.pop(name, 0)


class Weights:
    """`matrix` and `matrices` keep a quantised weight's codes. The other methods give it in float32."""

    def __init__(self, source: WeightSource, renames: Mapping[str, str]) -> None:
        """`renames` replaces the first prefix that a name has."""
        self.files = source.files
        self._source, self._renames, self._versions = source, renames, FileVersions(source.files)
        self._open()

    def __getstate__(self) -> dict[str, Any]:
        """Each rank of tensor parallelism opens the files for itself."""
        return vars(self) | {"tensors": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._open()

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    def have_changed(self) -> bool:
        return self._versions.have_changed()

    def check_unchanged(self) -> None:
        self._versions.check(self.files)

    def restart_progress(self) -> ReadProgress:
        self._progress = ReadProgress(self.tensors)
        return self._progress

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape in the checkpoint, which is empty if there is no such tensor."""
        return self.tensors[name].shape if name in self else ()

    def get(self, name: str, *shape: int) -> Tensor:
        return _dense(self._checked(name, self._stored(name), shape))

    def halves(self, name: str, shape: tuple[int, ...], axis: int, interleaved: bool) -> list[Tensor]:
        """The two tensors of this shape that are stored under one name: side by side on `axis`, or in turns."""
        whole = self.read(name)
        if whole.dim() != len(shape) or whole.shape[axis] % 2:
            raise Refusal(f"The weight {name} has shape {tuple(whole.shape)}, but config.json implies two of {shape}.")
        halves = torch.unflatten(whole, axis, (-1, 2)).unbind(axis + 1) if interleaved else whole.chunk(2, axis)
        return [_dense(self._checked(name, half, shape)) for half in halves]

    def pieces(self, name: str, rows: Sequence[int], *shape: int) -> list[Tensor]:
        """The tensors with these numbers of rows that are stacked under one name. `shape` is that of a row."""
        return [_dense(piece) for piece in self._pieces(name, rows, shape)]

    def matrix(self, module: str, rows: int, inputs: int) -> Weight:
        return self.matrices(module, [rows], inputs)[0]

    def matrices(self, module: str, rows: Sequence[int], inputs: int) -> list[Weight]:
        """The matrices with these numbers of rows that one module fuses."""
        return self._pieces(f"{module}.weight", rows, (inputs,))

    def read(self, name: str) -> Tensor:
        """A tensor of any shape and type."""
        return _dense(self._stored(name))

    def _open(self) -> None:
        found = self._source.open()
        self.shapes = {name: stored.shape for name, stored in found.items()}  # by the names before `renames`
        self.tensors: dict[str, StoredTensor] = {}
        for name, stored in found.items():
            start = next((start for start in self._renames if name.startswith(start)), "")
            self.tensors[self._renames.get(start, "") + name.removeprefix(start)] = stored
        self.restart_progress()

    def _stored(self, name: str) -> Weight:
        if name not in self:
            raise Refusal(f"The checkpoint has no weight {name}, which its config.json calls for.")
        try:
            return self.tensors[name].read()
        finally:  # a change is also the likeliest cause of a failure
            self.check_unchanged()
            self._progress.add(name)

    def _pieces(self, name: str, rows: Sequence[int], shape: tuple[int, ...]) -> list[Weight]:
        if name not in self and f"{name}.0" in self:  # the pieces are stored apart
            names = [f"{name}.{index}" for index in range(len(rows))]
            return [
                self._checked(part, self._stored(part), (size, *shape)) for part, size in zip(names, rows, strict=True)
            ]
        return split(self._checked(name, self._stored(name), (sum(rows), *shape)), rows)

    def _checked(self, name: str, weight: Weight, shape: tuple[int, ...]) -> Weight:
        if weight.shape != shape:
            raise Refusal(f"The weight {name} has shape {tuple(weight.shape)}, but config.json implies {shape}.")
        if isinstance(weight, Tensor) and weight.dtype not in FLOAT_TYPES:
            raise Refusal(f"The weight {name} is {weight.dtype}. Use a float32, float16 or bfloat16 checkpoint.")
        return weight


def _dense(weight: Weight) -> Tensor:
    return weight if isinstance(weight, Tensor) else weight.float()
