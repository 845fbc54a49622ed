"""AWQ in AutoAWQ's GEMM layout. `qweight` is [inputs, outputs], packed along the outputs."""

import math
from typing import Any

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import SLICE_WEIGHTS, QuantisedBlocks
from pipeline.backends.quantised.codes import pack_codes, unpack_codes
from pipeline.models.loading.quantised.gptq import schemes_of
from pipeline.models.loading.quantised.modules import SCALE_TYPES, Module, ModuleReader, check_shape, read, unsupported
from pipeline.models.loading.quantised.parts import Grid, as_bytes, integer_blocks, read_scales, tile
from pipeline.models.loading.sources import StoredTensor

BITS = 4
PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight outputs is


class Awq(ModuleReader):
    def configure(self, settings: dict[str, Any]) -> None:
        layouts = {
            str(settings[key]).lower() for key in ("version", "format", "checkpoint_format") if settings.get(key)
        }
        layouts |= {"llm-awq"} & {settings.get("backend")}
        if others := layouts - {"gemm"}:
            raise unsupported(f"is AWQ repacked as {min(others)}")
        older = {"bits": settings.get("w_bit", BITS), "group_size": settings.get("q_group_size", 128)}
        schemes = schemes_of(older | settings)
        for bits in {scheme["bits"] for scheme in schemes} - {BITS}:
            raise unsupported(f"is AWQ in {bits} bits")
        self._tiles = [tile(1, scheme["group_size"]) for scheme in schemes]
        self._is_symmetric = not settings.get("zero_point", True)

    def matrix(self, module: Module) -> StoredTensor:
        codes, zeros = (module.take(part, [torch.int32], 2) for part in ("qweight", "qzeros"))
        scales, rows, columns = module.take("scales", SCALE_TYPES, 2), codes.shape[1] * len(PLACES), codes.shape[0]
        grid = Grid.of(scales, rows, columns, self._tiles, transposed=True)
        check_shape(zeros, [(grid.shape[1], codes.shape[1])])

        def read_blocks() -> QuantisedBlocks:
            own_scales, own_zeros = read_scales(scales).T, _by_output(read(zeros))
            is_symmetric = self._is_symmetric and bool((own_zeros == 2 ** (BITS - 1)).all())
            return integer_blocks(_repacked(read(codes)), BITS, grid, own_scales, None if is_symmetric else own_zeros)

        return module.matrix((rows, columns), codes.nbytes + scales.nbytes, read_blocks)


def _repacked(packed: Tensor) -> Tensor:
    inputs, count = packed.shape
    codes = torch.empty(count, len(PLACES), math.ceil(inputs / 2), dtype=torch.uint8)
    step = max(1, SLICE_WEIGHTS // (inputs * len(PLACES)))
    for rows, part in zip(codes.split(step), packed.split(step, 1), strict=True):
        rows[:] = pack_codes(_by_output(part), BITS).view_as(rows)
    return codes.flatten(0, 1)


def _by_output(packed: Tensor) -> Tensor:
    """A row for each output, with a byte for each code."""
    codes = unpack_codes(as_bytes(packed.T), BITS, len(packed) * len(PLACES))
    return torch.unflatten(codes, 1, (-1, len(PLACES))).mT[:, PLACES].flatten(0, 1)
