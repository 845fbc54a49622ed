"""Reads a checkpoint's weights from safetensors files, as tensors or as quantised blocks."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pipeline.backends.specs import QuantisedBlocks, Weight
from pipeline.core import machine
from pipeline.errors import Refusal
from pipeline.models.loading.file_versions import FileVersions
from pipeline.models.loading.quantisation import mlx_format

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOAT_NAMES = ("F32", "F16", "BF16")  # the same, in safetensors


class StoredTensor(NamedTuple):
    file: Path
    name: str  # on disk
    shape: tuple[int, ...]
    item_bytes: int
    is_float: bool  # of one of `FLOAT_TYPES`


class Weights:
    """Named tensors in safetensors files.

    Tensors are read, never mapped. A mapped one changes when its file is rewritten, and raises SIGBUS if that is cut.
    """

    def __init__(self, files: list[Path], renames: Mapping[str, str]) -> None:
        """`renames` replaces the first prefix that a name has. If two files have the same name, the later one wins."""
        self.files = files
        self.shapes: dict[str, tuple[int, ...]] = {}  # by the names on disk
        self.tensors: dict[str, StoredTensor] = {}
        self._versions = FileVersions(files)
        self._readers = {file: _open(file) for file in files}
        for file, reader in self._readers.items():
            for name in reader.offset_keys():
                header = reader.get_slice(name)
                self.shapes[name] = tuple(header.get_shape())
                start = next((start for start in renames if name.startswith(start)), "")
                dtype = header.get_dtype()
                stored = StoredTensor(file, name, self.shapes[name], _item_bytes(dtype), dtype in FLOAT_NAMES)
                self.tensors[renames.get(start, "") + name.removeprefix(start)] = stored

    def __getstate__(self) -> dict[str, Any]:
        """Each rank of tensor parallelism opens the files for itself."""
        return vars(self) | {"_readers": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _readers={file: _open(file) for file in state["files"]})

    def check_unchanged(self) -> None:
        self._versions.check(self.files)

    def __contains__(self, name: str) -> bool:
        return name in self.tensors

    @property
    def quantised(self) -> bool:
        return any(name.endswith(".scales") for name in self.tensors)

    def get(self, name: str, *shape: int) -> torch.Tensor:
        return self._checked(name, self.read(name), shape)

    def shape(self, name: str) -> tuple[int, ...]:
        """The shape on disk, which is empty if there is no such tensor."""
        return self.tensors[name].shape if name in self else ()

    def halves(self, name: str, shape: tuple[int, ...], axis: int, interleaved: bool) -> list[torch.Tensor]:
        """The two tensors of this shape that are stored under one name: side by side on `axis`, or in turns."""
        whole = self.read(name)
        if whole.dim() != len(shape) or whole.shape[axis] % 2:
            raise Refusal(f"The weight {name} has shape {tuple(whole.shape)}, but config.json implies two of {shape}.")
        halves = torch.unflatten(whole, axis, (-1, 2)).unbind(axis + 1) if interleaved else whole.chunk(2, axis)
        return [self._checked(name, half, shape) for half in halves]

    def pieces(self, name: str, rows: Sequence[int], *shape: int) -> list[torch.Tensor]:
        """The tensors with these numbers of rows that are stacked under one name. `shape` is that of a row."""
        return list(torch.split(self.get(name, sum(rows), *shape), list(rows)))

    def matrix(self, module: str, rows: int, inputs: int) -> Weight:
        if f"{module}.scales" not in self:
            return self.get(f"{module}.weight", rows, inputs)
        codes, scales = self.read(f"{module}.weight"), self.read(f"{module}.scales")
        has_offsets = scales.dtype in FLOAT_TYPES
        if not (format := mlx_format(codes, scales, rows, inputs, has_offsets)):
            raise Refusal(f"{module} is not a {rows} by {inputs} matrix in any of MLX's quantised formats.")
        offsets = [self.get(f"{module}.biases", *scales.shape)] if has_offsets else []
        return QuantisedBlocks(*format, (codes, scales, *offsets))

    def read(self, name: str) -> torch.Tensor:
        if name not in self:
            raise Refusal(f"The checkpoint has no weight {name}, which its config.json calls for.")
        stored = self.tensors[name]
        try:
            tensor: torch.Tensor = self._readers[stored.file].get_tensor(stored.name)
        except (SafetensorError, OSError) as error:
            raise _unreadable(stored.file, error) from None
        finally:  # a change is also the likeliest cause of a failure
            self._versions.check([stored.file])
        return tensor

    def _checked(self, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if tensor.shape != shape:
            raise Refusal(f"The weight {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        if tensor.dtype not in FLOAT_TYPES:
            raise Refusal(f"The weight {name} is {tensor.dtype}. Use a float32, float16 or bfloat16 checkpoint.")
        return tensor


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise _unreadable(file, error) from None
    except MemoryError:  # safetensors maps the whole file while it reads the header
        size = machine.format_bytes(file.stat().st_size)
        raise Refusal(f"Opening {file} takes {size}, and {machine.headroom()}. Allow the job more memory.") from None


def _unreadable(file: Path, error: Exception) -> Refusal:
    return Refusal(f"Cannot read {file}: {error}. Copy or download it again.")


def _item_bytes(dtype: str) -> int:
    """The size of a number, from the name of its type in safetensors, such as BF16 or BOOL."""
    bits = re.search("[0-9]+", dtype)
    return int(bits[0]) // 8 if bits else 1
