"""compressed-tensors, which llm-compressor saves: integers, packed or a byte each, FP8, NVFP4 and MXFP4."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks
from pipeline.backends.quantised.codes import unpack_codes
from pipeline.models.loading.quantised.floats import FP8, POWERS_OF_TWO, float_matrix, fp8_matrix
from pipeline.models.loading.quantised.modules import (
    SCALE_TYPES,
    Module,
    ModuleReader,
    check_shape,
    damaged,
    read,
    unsupported,
)
from pipeline.models.loading.quantised.parts import (
    ROW,
    WHOLE,
    Grid,
    Tile,
    as_bytes,
    integer_blocks,
    read_input_order,
    read_scales,
    tile,
    words,
)
from pipeline.models.loading.sources import StoredTensor

FORMATS = {f"{name}-quantized" for name in ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack", "mxfp8")}
WIDTHS = {"int": range(2, 9), "float": (4, 8)}
FOLDED_INTO_WEIGHTS = ("weight_input", "weight_output")  # where a transform leaves nothing to do at run time
INDEX_TYPES = (torch.int32, torch.int64)


class Scheme(NamedTuple):
    """How one of the config's groups quantises its weights."""

    kind: str
    bits: int
    symmetric: bool
    tile: Tile
    has_order: bool

    @classmethod
    def of(cls, weights: dict[str, Any]) -> "Scheme":
        kind, bits, symmetric = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("symmetric", True)
        if type(bits) is not int or bits not in WIDTHS.get(kind, ()) or not (symmetric or kind == "int"):
            raise unsupported(f"has {'' if symmetric else 'asymmetric '}{kind} weights of {bits} bits")
        return cls(kind, bits, symmetric, _tile(weights), weights.get("actorder") in (True, "group", "dynamic"))


class CompressedTensors(ModuleReader):
    def configure(self, settings: dict[str, Any]) -> None:
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise unsupported(f"is stored as {sparsity}")
        for name, transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
            if any(step["location"] not in FOLDED_INTO_WEIGHTS for step in transform["apply"]):
                raise unsupported(f"transforms its activations as it runs ({name} in transform_config)")
        groups = [group for group in (settings.get("config_groups") or {}).values() if group["weights"]]
        for layout in {group.get("format") or settings["format"] for group in groups} - FORMATS - {"mixed-precision"}:
            raise unsupported("was saved before its weights were compressed" if layout == "dense" else f"is {layout}")
        self._schemes = [Scheme.of(group["weights"]) for group in groups]

    def matrix(self, module: Module) -> StoredTensor:
        if "weight" in module:
            if module.parts["weight"].dtype == torch.int8:
                return self._integers(module, module.take("weight", [torch.int8], 2))
            module.parts.pop("weight_zero_point", None)  # older versions saved zeros for symmetric schemes
            return fp8_matrix(module, (scheme.tile for scheme in self._declared(module.parts["weight"], "float", 8)))
        codes = module.take("weight_packed", [torch.int32, torch.uint8], 2)
        if codes.dtype == torch.int32:
            return self._integers(module, codes)
        tiles = [scheme.tile for scheme in self._declared(codes, "float", 4)]
        scales = module.take("weight_scale", (FP8, *POWERS_OF_TWO))
        factor = module.take("weight_global_scale", SCALE_TYPES) if scales.dtype == FP8 else None
        return float_matrix(module, codes, scales, tiles, factor, divides=True)

    def _declared(self, codes: StoredTensor, kind: str, bits: int | None = None) -> list[Scheme]:
        schemes = [scheme for scheme in self._schemes if scheme.kind == kind and bits in (None, scheme.bits)]
        if not schemes:
            raise damaged(codes, f"is {codes.dtype}, which is not that of any group in the config")
        return schemes

    def _integers(self, module: Module, codes: StoredTensor) -> StoredTensor:
        """Packed codes count from the lowest. Others are signed bytes, however few of their bits are used."""
        schemes, (rows, columns), bits = self._declared(codes, "int"), codes.shape, 8
        if codes.dtype == torch.int32:
            rows, columns = _read_shape(module.take("weight_shape", INDEX_TYPES, 1))
            check_shape(codes, ((rows, words(columns, scheme.bits)) for scheme in schemes))
            schemes = [scheme for scheme in schemes if words(columns, scheme.bits) == codes.shape[1]]
            bits = schemes[0].bits
        scales = module.take("weight_scale", SCALE_TYPES)
        grid, zeros, groups = Grid.of(scales, rows, columns, (scheme.tile for scheme in schemes)), None, None
        if "weight_zero_point" in module or not any(scheme.symmetric for scheme in schemes):
            zeros = module.take("weight_zero_point", [torch.int8, torch.int32])
            check_shape(zeros, [scales.shape if zeros.dtype == torch.int8 else (words(rows, bits), grid.shape[1])])
        if "weight_g_idx" in module or all(scheme.has_order for scheme in schemes):
            check_shape(groups := module.take("weight_g_idx", INDEX_TYPES), [(columns,)])

        def read_blocks() -> QuantisedBlocks:
            order = read_input_order(groups, grid.width) if groups else None
            own_scales, own_zeros = read_scales(scales), _read_zero_points(zeros, bits, rows) if zeros else None
            packed = as_bytes(read(codes))
            packed = packed.bitwise_xor_(128) if codes.dtype == torch.int8 else packed
            return integer_blocks(packed, bits, grid, own_scales, own_zeros, order)

        return module.matrix((rows, columns), codes.nbytes + scales.nbytes, read_blocks)


def _tile(weights: dict[str, Any]) -> Tile:
    size = weights.get("group_size")
    match weights.get("strategy") or ("tensor" if size is None else "group"):
        case "tensor":
            return WHOLE
        case "channel":
            return ROW
        case "group" | "tensor_group":
            return tile(1, size)
        case "block":
            block = weights["block_structure"]
            return tile(*(map(int, block.split("x")) if isinstance(block, str) else block))
        case strategy:
            raise unsupported(f"scales its weights by {strategy}")


def _read_shape(tensor: StoredTensor) -> tuple[int, int]:
    check_shape(tensor, [(2,), (3,)])  # the second is a stack's
    rows, columns = read(tensor)[-2:].tolist()
    return rows, columns


def _read_zero_points(zeros: StoredTensor, bits: int, rows: int) -> Tensor:
    """Those that are packed run along the rows."""
    if zeros.dtype == torch.int8:
        return read(zeros).short().add(2 ** (bits - 1))
    return unpack_codes(as_bytes(read(zeros).T), bits, rows).T
