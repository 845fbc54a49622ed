from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from pipeline.backends.protocol import Quantised
from pipeline.errors import Refusal

FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
# MLX's modes, by bits and group size.
AFFINE_FORMATS = {(bits, size): "affine" for bits in (2, 3, 4, 5, 6, 8) for size in (32, 64, 128)}
FLOAT_FORMATS = {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}


class Weights:
    """Named tensors in safetensors files.

    Each tensor maps its file anew, so the pages that it touched leave memory with it.
    """

    def __init__(self, files: list[Path], renames: Mapping[str, str]) -> None:
        """A name takes the first of `renames` that it starts with. Of two files that have it, the later counts."""
        self.files = files
        self.shapes: dict[str, tuple[int, ...]] = {}  # by the names on disk
        self._places: dict[str, tuple[Path, str]] = {}
        for file in files:
            try:
                with safe_open(file, "pt") as tensors:
                    names = tensors.keys()
                    self.shapes |= {name: tuple(tensors.get_slice(name).get_shape()) for name in names}
            except (SafetensorError, OSError) as error:
                raise Refusal(f"Cannot read {file}: {error}. Copy or download it again.") from None
            for name in names:
                start = next((start for start in renames if name.startswith(start)), "")
                self._places[renames.get(start, "") + name.removeprefix(start)] = file, name

        self._stamps = _stamps(files)

    def check_unchanged(self) -> None:
        if _stamps(self.files) != self._stamps:
            raise Refusal(f"The weights in {self.files[0].parent} have changed since they were first read.")

    def __contains__(self, name: str) -> bool:
        return name in self._places

    @property
    def quantised(self) -> bool:
        return any(name.endswith(".scales") for name in self._places)

    def get(self, name: str, *shape: int) -> torch.Tensor:
        return self._checked(name, self._read(name), shape)

    def halves(self, name: str, *shape: int) -> list[torch.Tensor]:
        """Of one that has two tensors of this shape side by side."""
        return [self._checked(name, half, shape) for half in self._read(name).chunk(2, -1)]

    def matrix(self, module: str, rows: int, inputs: int) -> torch.Tensor | Quantised:
        if f"{module}.scales" not in self:
            return self.get(f"{module}.weight", rows, inputs)
        # Formats may differ from one matrix to the next, and the shapes tell which it is.
        codes, scales = self._read(f"{module}.weight"), self._read(f"{module}.scales")
        affine = scales.dtype in FLOAT_TYPES
        for (bits, group_size), mode in (AFFINE_FORMATS if affine else FLOAT_FORMATS).items():
            shapes = (rows, inputs * bits / 32), (rows, inputs / group_size)
            if (codes.shape, scales.shape) == shapes and codes.dtype == torch.uint32:
                offsets = [self.get(f"{module}.biases", *scales.shape)] if affine else []
                return Quantised((codes, scales, *offsets), bits, group_size, mode)
        raise Refusal(f"{module} is not a {rows} by {inputs} matrix in any of MLX's quantised formats.")

    def everything(self) -> dict[str, torch.Tensor]:
        """By the names on disk."""
        return {name: _aligned(each) for file in self.files for name, each in load_file(file).items()}

    def _read(self, name: str) -> torch.Tensor:
        if name not in self:
            raise Refusal(f"The checkpoint has no weight {name}, which its config.json calls for.")
        file, stored_name = self._places[name]
        with safe_open(file, "pt") as tensors:
            return _aligned(tensors.get_tensor(stored_name))

    def _checked(self, name: str, tensor: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
        if tensor.shape != shape:
            raise Refusal(f"The weight {name} has shape {tuple(tensor.shape)}, but config.json implies {shape}.")
        if tensor.dtype not in FLOAT_TYPES:
            raise Refusal(f"The weight {name} is {tensor.dtype}. Use a float32, float16 or bfloat16 checkpoint.")
        return tensor


def _aligned(tensor: torch.Tensor) -> torch.Tensor:
    """Early safetensors files start their data at any byte."""
    return tensor.clone() if tensor.data_ptr() % tensor.element_size() else tensor


def _stamps(files: list[Path]) -> list[tuple[int, int] | None]:
    return [(file.stat().st_size, file.stat().st_mtime_ns) if file.exists() else None for file in files]
