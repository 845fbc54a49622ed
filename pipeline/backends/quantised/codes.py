"""Codes of a few bits, how a row of them is packed into bytes, and the numbers that they stand for."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Levels = tuple[float, ...]  # the number that each code stands for, before its block's scale

E2M1: Levels = tuple(sign * size for sign in (1, -1) for size in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0))  # FP4
# FP8. Its two NaNs are zeros here, so that equal tables compare equal.
E4M3: Levels = tuple(torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0).tolist())


def integers(bits: int, zero: int = 0) -> Levels:
    """The levels of an integer format, in which the code `zero` stands for 0."""
    return tuple(float(code - zero) for code in range(2**bits))


def pack_codes(codes: Tensor, bits: int) -> Tensor:
    """Pack each row of uint8 codes into a stream of bits, lowest first. Zeros fill a row's last byte."""
    if bits == 8:
        return codes.contiguous()
    count, size = _period(bits)
    columns, periods = codes.shape[1], _in_periods(codes, count)
    packed = np.zeros((*periods.shape[:2], size), np.uint8)
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        packed[..., byte] |= periods[..., index] << shift
        if shift + bits > 8:
            packed[..., byte + 1] |= periods[..., index] >> (8 - shift)
    return torch.from_numpy(packed).flatten(1)[:, : math.ceil(columns * bits / 8)].contiguous()


def unpack_codes(packed: Tensor, bits: int, columns: int) -> Tensor:
    """The first `columns` codes of each row that `pack_codes` made, a byte for each."""
    if bits == 8:
        return packed[:, :columns]
    count, size = _period(bits)
    periods = _in_periods(packed, size)
    codes = np.empty((*periods.shape[:2], count), np.uint8)
    for index in range(count):
        byte, shift = divmod(index * bits, 8)
        code = periods[..., byte] >> shift
        if shift + bits > 8:
            code |= periods[..., byte + 1] << (8 - shift)
        codes[..., index] = code & (2**bits - 1)
    return torch.from_numpy(codes).flatten(1)[:, :columns]


def _in_periods(matrix: Tensor, length: int) -> NDArray[np.uint8]:
    """Each row cut into periods of this length. Zeros fill the last."""
    rows, columns = matrix.shape
    padded = np.pad(matrix.numpy(), [(0, 0), (0, -columns % length)]) if columns % length else matrix.numpy()
    return padded.reshape(rows, padded.shape[1] // length, length)


def _period(bits: int) -> tuple[int, int]:
    """The fewest codes that fill whole bytes, and how many bytes that is."""
    length = math.lcm(bits, 8)
    return length // bits, length // 8
