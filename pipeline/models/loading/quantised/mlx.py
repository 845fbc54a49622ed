"""What mlx-lm and mlx-vlm quantise. A matrix is its packed codes, its scales and, in the affine mode, its offsets."""

from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, E4M3, Levels, integers
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.sources import StoredTensor


class Format(NamedTuple):
    mode: str
    bits: int
    group_size: int
    levels: Levels
    scale_type: torch.dtype | None = None  # of 8-bit scales, which are stored as bytes


AFFINE_FORMATS = [
    Format("affine", bits, size, integers(bits)) for bits in (1, 2, 3, 4, 5, 6, 8) for size in (32, 64, 128)
]
FLOAT_FORMATS = [
    Format("mxfp4", 4, 32, E2M1, torch.float8_e8m0fnu),
    Format("mxfp8", 8, 32, E4M3, torch.float8_e8m0fnu),
    Format("nvfp4", 4, 16, E2M1, torch.float8_e4m3fn),
]
MODES = ["affine", *(format.mode for format in FLOAT_FORMATS)]
PARTS = ("weight", "scales", "biases", "global_scale")
LARGEST_NVFP4 = 448 * 6  # `global_scale` is the number that this stands for
Parts = dict[str, StoredTensor]


class Mlx:
    """Matrices may differ in format. The settings name only some of those that do, so shapes have the last word."""

    def __init__(self, settings: Any, config: Any, architecture: Architecture) -> None:
        if not isinstance(settings, dict):
            raise Refusal(f"In config.json, quantization must hold MLX's bits and group_size, and it is {settings!r}.")
        for own in (settings, *settings.values()):
            if isinstance(own, dict) and (mode := own.get("mode") or "affine") not in MODES:
                known = ", ".join(MODES)
                raise Refusal(f"This checkpoint is quantised in MLX's mode {mode}. Use one in these modes: {known}.")
        vocabulary = architecture.vocabulary_size, architecture.hidden_size
        self._settings = settings
        self._shapes = architecture.projection_shapes | dict.fromkeys(["model.embed_tokens", "lm_head"], vocabulary)

    def decode(self, tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
        decoded = dict(tensors)
        for module in (name.removesuffix(".scales") for name in tensors if name.endswith(".scales")):
            parts = {part: decoded.pop(name) for part in PARTS if (name := f"{module}.{part}") in tensors}
            decoded[f"{module}.weight"] = _stored(f"{module}.weight", parts, self._format(module, parts))
        for name, stored in decoded.items():
            module, _, part = name.rpartition(".")
            if f"{module}.scales" in tensors and part not in ("weight", "bias"):
                fix = "Use the checkpoint that it was converted from."
                raise Refusal(f"{name} is not a part of any of MLX's quantised formats that are read. {fix}")
            if stored.dtype == torch.uint32:
                raise _missing(f"{module}.scales")
        return decoded

    def _format(self, module: str, parts: Parts) -> Format:
        is_affine = parts["scales"].is_float
        for part in ["weight", "biases"] if is_affine else ["weight"]:
            if part not in parts:
                raise _missing(f"{module}.{part}")
        formats = [format for format in (AFFINE_FORMATS if is_affine else FLOAT_FORMATS) if _fits(format, parts)]
        if shape := self._shapes.get(module.removeprefix("language_model.")):
            formats = [format for format in formats if _shape(format, parts) == shape]
        if not formats:
            matrix = f"a {shape[0]} by {shape[1]} matrix" if shape else "a matrix"
            found = ", ".join(f"{part} is {stored.dtype} of shape {stored.shape}" for part, stored in parts.items())
            raise Refusal(f"{module} is not {matrix} in any of MLX's quantised formats: {found}.")
        # A wrong choice here has the wrong number of columns, which is refused when the matrix is loaded.
        own = self._settings.get(module)
        stated = self._settings | (own if isinstance(own, dict) else {})
        return max(
            formats, key=lambda one: (one.group_size == stated.get("group_size"), one.bits == stated.get("bits"))
        )


def _shape(format: Format, parts: Parts) -> tuple[int, ...]:
    *rows, groups = parts["scales"].shape
    return *rows, groups * format.group_size


def _fits(format: Format, parts: Parts) -> bool:
    codes, scales, offsets, factors = parts["weight"], parts["scales"], parts.get("biases"), parts.get("global_scale")
    if codes.dtype != torch.uint32 or len(scales.shape) not in (2, 3) or 0 in scales.shape:
        return False
    *rows, columns = _shape(format, parts)
    if codes.shape != (*rows, columns * format.bits / 32):
        return False
    if factors and not (format.mode == "nvfp4" and factors.is_float and factors.shape == scales.shape[:-2]):
        return False
    if format.mode == "affine":
        return offsets is not None and offsets.is_float and offsets.shape == scales.shape
    return offsets is None and scales.dtype == torch.uint8


def _stored(name: str, parts: Parts, format: Format) -> StoredTensor:
    """A matrix; or a stack of them, one for each expert or head, which is in float32 if it is read whole."""
    shape, size = _shape(format, parts), sum(part.nbytes for part in parts.values())
    if len(shape) == 2:
        return StoredTensor(name, shape, None, size, partial(_read, parts, format))

    def unstack() -> list[StoredTensor]:
        slices = zip(*(part.slices() for part in parts.values()), strict=True)
        return [_stored(name, dict(zip(parts, own, strict=True)), format) for own in slices]

    return StoredTensor(
        name, shape, None, size, lambda: torch.stack([matrix.read().float() for matrix in unstack()]), unstack
    )


def _read(parts: Parts, format: Format) -> QuantisedBlocks:
    tensors = {part: cast(Tensor, stored.read()) for part, stored in parts.items()}
    values = tensors["scales"].view(format.scale_type or tensors["scales"].dtype)
    (rows, groups), scales = values.shape, Scales(values)
    if "global_scale" in tensors:
        scales = Scales(values, (tensors["global_scale"].float() / LARGEST_NVFP4).repeat(rows, 1), groups)
    codes, offsets = tensors["weight"].view(torch.uint8), Scales(tensors["biases"]) if "biases" in tensors else None
    return QuantisedBlocks(codes, groups * format.group_size, format.levels, format.group_size, scales, offsets)


def _missing(name: str) -> Refusal:
    return Refusal(f"The checkpoint has no weight {name}, which its config.json calls for.")
