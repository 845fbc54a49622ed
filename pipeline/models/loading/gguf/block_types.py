"""Repacks each of GGUF's types of block as quantised blocks. No number changes.

A reader takes an array of a type's records, [rows, records], and keeps the names that ggml gives their fields.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from gguf import GGMLQuantizationType
from gguf.quants import IQ4_NL
from numpy.typing import NDArray
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks, Scales
from pipeline.backends.quantised.codes import E2M1, Levels, integers, pack_codes

Array = NDArray[Any]
Reader = Callable[[Array], QuantisedBlocks]
NON_LINEAR: Levels = tuple(map(float, IQ4_NL.kvalues))
HALF = "<f2"


class BlockType(NamedTuple):
    record: np.dtype[Any]
    repack: Reader


BLOCK_TYPES: dict[GGMLQuantizationType, BlockType] = {}


def _reads(name: str, **fields: str | int) -> Callable[[Reader], Reader]:
    """Register a type's reader. Each field of its record is a number's type, or a count of bytes."""
    record = np.dtype([(field, f"({kind},)u1" if isinstance(kind, int) else kind) for field, kind in fields.items()])

    def register(repack: Reader) -> Reader:
        if name in GGMLQuantizationType.__members__:
            BLOCK_TYPES[GGMLQuantizationType[name]] = BlockType(record, repack)
        return repack

    return register


@_reads("Q8_0", d=HALF, qs=32)
def _q8_0(x: Array) -> QuantisedBlocks:
    return _blocks(x["qs"] ^ 128, integers(8, 128), Scales(_rows(x["d"])))


@_reads("Q4_0", d=HALF, qs=16)
def _q4_0(x: Array) -> QuantisedBlocks:
    return _blocks(_planes(x["qs"], 4, 16), integers(4, 8), Scales(_rows(x["d"])))


@_reads("Q4_1", d=HALF, m=HALF, qs=16)
def _q4_1(x: Array) -> QuantisedBlocks:
    return _blocks(_planes(x["qs"], 4, 16), integers(4), Scales(_rows(x["d"])), Scales(_rows(x["m"])))


@_reads("Q5_0", d=HALF, qh=4, qs=16)
def _q5_0(x: Array) -> QuantisedBlocks:
    return _blocks(_five_bit_codes(x), integers(5, 16), Scales(_rows(x["d"])))


@_reads("Q5_1", d=HALF, m=HALF, qh=4, qs=16)
def _q5_1(x: Array) -> QuantisedBlocks:
    return _blocks(_five_bit_codes(x), integers(5), Scales(_rows(x["d"])), Scales(_rows(x["m"])))


@_reads("Q2_K", scales=16, qs=64, d=HALF, dmin=HALF)
def _q2_k(x: Array) -> QuantisedBlocks:
    scales, offsets = _under(x["scales"] & 15, x["d"]), _under(x["scales"] >> 4, -x["dmin"])
    return _blocks(_planes(x["qs"], 2, 32), integers(2), scales, offsets)


@_reads("Q3_K", hmask=32, qs=64, scales_l=8, scales_h=4, d=HALF)
def _q3_k(x: Array) -> QuantisedBlocks:
    codes = _planes(x["qs"], 2, 32) | _planes(x["hmask"], 1, 32) << 2
    scales = _planes(x["scales_l"], 4, 8) | _planes(x["scales_h"], 2, 4) << 4
    return _blocks(codes, integers(3, 4), _under(scales.view(np.int8) - 32, x["d"]))


@_reads("Q4_K", d=HALF, dmin=HALF, scales=12, qs=128)
def _q4_k(x: Array) -> QuantisedBlocks:
    return _blocks(_planes(x["qs"], 4, 32), integers(4), *_six_bit_scales_and_offsets(x))


@_reads("Q5_K", d=HALF, dmin=HALF, scales=12, qh=32, qs=128)
def _q5_k(x: Array) -> QuantisedBlocks:
    codes = _planes(x["qs"], 4, 32) | _planes(x["qh"], 1, 32) << 4
    return _blocks(codes, integers(5), *_six_bit_scales_and_offsets(x))


@_reads("Q6_K", ql=128, qh=64, scales=16, d=HALF)
def _q6_k(x: Array) -> QuantisedBlocks:
    codes = _planes(x["ql"], 4, 64) | _planes(x["qh"], 2, 32) << 4
    return _blocks(codes, integers(6, 32), _under(x["scales"].view(np.int8), x["d"]))


@_reads("IQ4_NL", d=HALF, qs=16)
def _iq4_nl(x: Array) -> QuantisedBlocks:
    return _blocks(_planes(x["qs"], 4, 16), NON_LINEAR, Scales(_rows(x["d"])))


@_reads("IQ4_XS", d=HALF, scales_h=2, scales_l=4, qs=128)
def _iq4_xs(x: Array) -> QuantisedBlocks:
    scales = _planes(x["scales_l"], 4, 1) | _planes(x["scales_h"], 2, 1) << 4
    return _blocks(_planes(x["qs"], 4, 16), NON_LINEAR, _under(scales.view(np.int8) - 32, x["d"]))


@_reads("MXFP4", e=1, qs=16)
def _mxfp4(x: Array) -> QuantisedBlocks:
    return _blocks(_planes(x["qs"], 4, 16), E2M1, Scales(_rows(x["e"]).view(torch.float8_e8m0fnu)))


@_reads("NVFP4", d=4, qs=32)
def _nvfp4(x: Array) -> QuantisedBlocks:
    scales = np.where(x["d"] == 127, 0, x["d"] & 127)  # ggml's have no sign, and its NaN is zero
    return _blocks(_planes(x["qs"], 4, 8), E2M1, Scales(_rows(scales).view(torch.float8_e4m3fn)))


def _five_bit_codes(x: Array) -> Array:
    codes: Array = _planes(x["qs"], 4, 16) | np.unpackbits(x["qh"], axis=-1, bitorder="little") << 4
    return codes


def _six_bit_scales_and_offsets(x: Array) -> tuple[Scales, Scales]:
    """Four of each have a byte's low six bits. The other four have a half of a last byte, under those top two bits."""
    scales, minima, last = np.split(x["scales"], 3, axis=-1)
    scales = np.concatenate([scales & 63, last & 15 | scales >> 6 << 4], axis=-1)
    minima = np.concatenate([minima & 63, last >> 4 | minima >> 6 << 4], axis=-1)
    return _under(scales, x["d"]), _under(minima, -x["dmin"])


def _planes(packed: Array, bits: int, run: int) -> Array:
    """A byte for each field of `bits`. Each `run` of bytes gives all its lowest fields, then the next ones up."""
    runs = np.ascontiguousarray(packed).view(f"V{run}")
    shifted = ((runs.view(np.uint8) >> shift & 2**bits - 1).view(runs.dtype) for shift in range(0, 8, bits))
    return np.stack(list(shifted), axis=-1).view(np.uint8).reshape(*packed.shape[:2], -1)


def _under(values: Array, factors: Array) -> Scales:
    return Scales(_rows(values), _rows(factors), values.shape[-1])


def _rows(array: Array) -> Tensor:
    return torch.from_numpy(array.copy().reshape(len(array), -1))


def _blocks(codes: Array, levels: Levels, scales: Scales, offsets: Scales | None = None) -> QuantisedBlocks:
    unpacked = torch.from_numpy(codes).flatten(1)
    columns, bits = unpacked.shape[1], len(levels).bit_length() - 1
    return QuantisedBlocks(
        pack_codes(unpacked, bits), columns, levels, columns // scales.values.shape[1], scales, offsets
    )
