"""The checkpoints that mlx-lm quantises."""

from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, E4M3, Levels, integers
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.sources import StoredTensor

FLOAT_MODES = {
    "mxfp4": (E2M1, torch.float8_e8m0fnu),
    "mxfp8": (E4M3, torch.float8_e8m0fnu),
    "nvfp4": (E2M1, torch.float8_e4m3fn),
}


class Mlx:
    def __init__(self, settings: dict[str, Any], config: Any, architecture: Architecture) -> None:
        self._settings = settings

    def decode(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        decoded = dict(tensors)
        for module in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
            parts = [
                decoded.pop(name) for end in ("weight", "scales", "biases") if (name := f"{module}.{end}") in tensors
            ]
            own = self._settings.get(module)
            settings = own if isinstance(own, dict) else self._settings
            bits, size, mode = settings["bits"], settings["group_size"], settings.get("mode", "affine")
            rows, columns = parts[0].shape[0], parts[0].shape[1] * 32 // bits
            if parts[1].shape != (rows, columns / size):
                raise Refusal(f"{module} is not a {rows} by {columns} matrix in any of MLX's quantised formats.")
            levels, scale_type = FLOAT_MODES.get(mode, (integers(bits), parts[1].dtype))
            read, name = partial(_read, parts, columns, levels, size, scale_type), f"{module}.weight"
            decoded[name] = StoredTensor(name, (rows, columns), None, sum(part.nbytes for part in parts), read)
        return decoded


def _read(parts: list[StoredTensor], columns: int, levels: Levels, size: int, scale_type: Any) -> QuantisedBlocks:
    codes, scales, *offsets = (cast(Tensor, part.read()) for part in parts)
    both = Scales(scales.view(scale_type)), *map(Scales, offsets)
    return QuantisedBlocks(codes.view(torch.uint8), columns, levels, size, *both)  # type: ignore[arg-type]
