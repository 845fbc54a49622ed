"""The formats whose codes are small floats: FP8 by tensor, row or block, MXFP4 and NVFP4."""

from collections.abc import Iterable
from typing import Any

import torch

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, E4M3
from pipeline.models.loading.quantised.modules import (
    SCALE_TYPES,
    Module,
    ModuleReader,
    check_shape,
    damaged,
    read,
    unsupported,
)
from pipeline.models.loading.quantised.parts import ROW, WHOLE, Grid, Tile, read_float_codes, read_scales, tile
from pipeline.models.loading.sources import StoredTensor

FP8 = torch.float8_e4m3fn
POWERS_OF_TWO = (torch.uint8, torch.float8_e8m0fnu)
MX_TILE, NVFP4_TILE = (1, 32), (1, 16)


class Fp8(ModuleReader):
    """As DeepSeek, Qwen and Mistral publish it. Despite its name, `weight_scale_inv` multiplies the codes."""

    def configure(self, settings: dict[str, Any]) -> None:
        if (kind := settings.get("fmt") or "e4m3") != "e4m3":
            raise unsupported(f"is FP8 of the kind {kind}")
        block = settings.get("weight_block_size")
        self._tiles = [tile(*block), WHOLE] if block else [WHOLE, ROW]

    def matrix(self, module: Module) -> StoredTensor:
        return fp8_matrix(module, self._tiles, "weight_scale" if "weight_scale" in module else "weight_scale_inv")


class Mxfp4(ModuleReader):
    """As gpt-oss is published. `blocks` is [rows, blocks, the 16 bytes of a block]."""

    def configure(self, settings: dict[str, Any]) -> None:
        """The format has no settings."""

    def matrix(self, module: Module) -> StoredTensor:
        blocks = module.take("blocks", [torch.uint8], 3)
        rows, count, _ = blocks.shape
        check_shape(blocks, [(rows, count, 16)])
        codes = blocks._replace(shape=(rows, count * 16))
        return float_matrix(module, codes, module.take("scales", POWERS_OF_TWO), [MX_TILE])


class ModelOpt(ModuleReader):
    """NVIDIA's Model Optimizer. One checkpoint may have both FP8 and NVFP4."""

    def configure(self, settings: dict[str, Any]) -> None:
        tiles = {"FP8": WHOLE, "FP8_PER_CHANNEL_PER_TOKEN": ROW, "FP8_PB_WO": (128, 128), "MXFP8": MX_TILE}
        settings = settings.get("quantization", settings)
        layers = (settings.get("quantized_layers") or {}).values()
        algorithms = {str(own["quant_algo"]).upper() for own in (settings, *layers)}
        if others := algorithms - {*tiles, "NVFP4", "W4A16_NVFP4", "MIXED_PRECISION", "NONE"}:
            raise unsupported(f"is ModelOpt's {min(others)}")
        self._tiles = [tiles[name] for name in tiles if name in algorithms] or [WHOLE]

    def matrix(self, module: Module) -> StoredTensor:
        if "weight" in module and module.parts["weight"].dtype != torch.uint8:
            return fp8_matrix(
                module, self._tiles, "weight_scale_inv" if "weight_scale_inv" in module else "weight_scale"
            )
        codes, scales = module.take("weight", [torch.uint8], 2), module.take("weight_scale", [FP8])
        return float_matrix(module, codes, scales, [NVFP4_TILE], module.take("weight_scale_2", SCALE_TYPES))


def fp8_matrix(module: Module, tiles: Iterable[Tile], scales: str = "weight_scale") -> StoredTensor:
    codes = module.take("weight", [FP8], 2)
    return float_matrix(module, codes, module.take(scales, SCALE_TYPES + POWERS_OF_TWO), tiles)


def float_matrix(
    module: Module,
    codes: StoredTensor,
    scales: StoredTensor,
    tiles: Iterable[Tile],
    factor: StoredTensor | None = None,
    divides: bool = False,
) -> StoredTensor:
    """`codes` are FP8, or bytes that each hold two of FP4. Every scale is multiplied or divided by any `factor`."""
    rows, size = codes.shape
    levels, columns = (E4M3, size) if codes.dtype == FP8 else (E2M1, 2 * size)
    grid = Grid.of(scales, rows, columns, tiles)
    if factor:
        check_shape(factor, [(), (1,), (1, 1)])

    def read_blocks() -> QuantisedBlocks:
        own = Scales(grid.by_row(read_scales(scales)))
        if factor:
            number = read(factor).float().reshape(1, 1) ** (-1 if divides else 1)
            if not number.isfinite() or number == 0:
                raise damaged(factor, f"is {read(factor).item()}, which cannot scale a matrix")
            own = Scales(own.values, number.repeat(rows, 1), grid.shape[1])
        return QuantisedBlocks(read_float_codes(codes).view(rows, size), columns, levels, grid.width, own)

    return module.matrix((rows, columns), codes.nbytes + scales.nbytes * rows // grid.shape[0], read_blocks)
