"""Masks on the next token, in llguidance's form: a bit for each token, lowest first, padded to 32-bit words.

A zero forbids its token, and a mask of no bytes forbids nothing.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

MaskRows = NDArray[np.int32]  # a mask in each row


def mask_words(vocabulary_size: int) -> int:
    return -(-vocabulary_size // 32)


def packed(flags: Iterable[bool] | NDArray[np.bool_]) -> bytes:
    """The mask with a flag for each token of the vocabulary."""
    flags = flags if isinstance(flags, np.ndarray) else np.fromiter(flags, bool)
    return np.packbits(flags, bitorder="little").tobytes().ljust(4 * mask_words(len(flags)), b"\0")


def unpacked(mask: bytes, vocabulary_size: int) -> NDArray[np.bool_]:
    """Whether each token is allowed."""
    if not mask:
        return np.ones(vocabulary_size, bool)
    return np.unpackbits(np.frombuffer(mask, np.uint8), count=vocabulary_size, bitorder="little").view(bool)


def both(mask: bytes, other: bytes) -> bytes:
    """The mask of the tokens that both allow."""
    if not (mask and other):
        return mask or other
    return (np.frombuffer(mask, np.uint8) & np.frombuffer(other, np.uint8)).tobytes()


def with_tokens(mask: bytes, tokens: Iterable[int]) -> bytes:
    """The mask that allows these tokens too."""
    widened = bytearray(mask)
    for token in tokens:
        widened[token // 8] |= 1 << token % 8
    return bytes(widened)


def forbids_all(mask: bytes) -> bool:
    return bool(mask) and mask == bytes(len(mask))
