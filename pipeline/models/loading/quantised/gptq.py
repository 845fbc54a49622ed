"""GPTQ, as AutoGPTQ, GPTQModel and optimum save it. `qweight` is [inputs, outputs], packed along the inputs."""

import re
from typing import Any

import torch
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks
from pipeline.backends.quantised.codes import unpack_codes
from pipeline.models.loading.quantised.modules import SCALE_TYPES, Module, ModuleReader, check_shape, read, unsupported
from pipeline.models.loading.quantised.parts import (
    Grid,
    as_bytes,
    integer_blocks,
    read_input_order,
    read_scales,
    tile,
    words,
)
from pipeline.models.loading.sources import StoredTensor

WIDTHS = (2, 3, 4, 8)
LAST_TO_BORROW = (7, 7)  # the last release of GPTQModel that takes one from the zero points of a word all at once


class Gptq(ModuleReader):
    def configure(self, settings: dict[str, Any]) -> None:
        layout = str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()
        layout = "marlin" if settings.get("is_marlin_format") else layout
        if layout not in ("gptq", "gptq_v2"):
            raise unsupported(f"is GPTQ repacked as {layout}")
        if (word := settings.get("pack_dtype") or "int32") != "int32":
            raise unsupported(f"is GPTQ packed into {word}")
        for key in filter(settings.get, ("rotation", "adapter")):  # both act on the activations too
            raise unsupported(f"is GPTQ with the {key} {settings[key]}")

        schemes = schemes_of(settings)
        self._widths = list(dict.fromkeys(scheme["bits"] for scheme in schemes))
        self._tiles = [tile(1, scheme.get("group_size", -1)) for scheme in schemes]
        for bits in (bits for bits in self._widths if type(bits) is not int or bits not in WIDTHS):
            raise unsupported(f"is GPTQ in {bits} bits")
        self._has_symmetric = any(scheme.get("sym", True) for scheme in schemes)
        self._has_order = all(scheme.get("desc_act") for scheme in schemes) and not settings.get("static_groups")
        self._is_v1 = layout == "gptq"
        maker = re.search(r"gptqmodel:(\d+)\.(\d+)", str((settings.get("meta") or {}).get("quantizer")))
        self._borrows = maker is not None and tuple(map(int, maker.groups())) <= LAST_TO_BORROW

    def matrix(self, module: Module) -> StoredTensor:
        codes, zeros = (module.take(part, [torch.int32], 2) for part in ("qweight", "qzeros"))
        scales, rows = module.take("scales", SCALE_TYPES, 2), codes.shape[1]
        groups = None
        if self._has_order or "g_idx" in module:
            groups = module.take("g_idx", [torch.int32, torch.int64], 1)

        bits = next((bits for bits in self._widths if words(rows, bits) == zeros.shape[1]), self._widths[0])
        columns = codes.shape[0] * 32 // bits
        if groups and words(groups.shape[0], bits) == codes.shape[0]:
            columns = groups.shape[0]
        check_shape(zeros, [(zeros.shape[0], words(rows, bits))])
        if groups:
            check_shape(groups, [(columns,)])
        grid = Grid.of(scales, rows, columns, self._tiles, transposed=True)
        check_shape(zeros, [(grid.shape[1], words(rows, bits))])

        def read_blocks() -> QuantisedBlocks:
            order = read_input_order(groups, grid.width) if groups else None
            own_scales, own_zeros = read_scales(scales).T, self._zero_points(read(zeros), bits, rows)
            return integer_blocks(as_bytes(read(codes).T), bits, grid, own_scales, own_zeros, order)

        return module.matrix((rows, columns), codes.nbytes + scales.nbytes, read_blocks)

    def _zero_points(self, packed: Tensor, bits: int, rows: int) -> Tensor | None:
        """Each group's zero point, or None if they are all the middle code. Version 1 stores them less one."""
        stored, middle = unpack_codes(as_bytes(packed), bits, rows), 2 ** (bits - 1)
        # Symmetric checkpoints often declare the wrong version, and it can make no difference to them.
        if self._has_symmetric and stored.min() == stored.max() and int(stored[0, 0]) in (middle - 1, middle):
            return None
        if not self._is_v1:
            return stored.T
        if self._borrows and bits != 3:  # a zero point of 0 took one from its neighbour, which the carry gives back
            return unpack_codes(as_bytes(packed + (2**32 - 1) // (2**bits - 1)), bits, rows).T
        return (stored.T + 1).bitwise_and(2**bits - 1)


def schemes_of(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """The settings, and then the same with each of their overrides for some modules. Unquantised ones are left out."""
    overrides = [own for pattern, own in (settings.get("dynamic") or {}).items() if not pattern.startswith("-:")]
    schemes = [settings | {key: value for key, value in own.items() if value is not None} for own in overrides]
    return [settings, *(scheme for scheme in schemes if scheme["bits"] not in (16, 32))]
