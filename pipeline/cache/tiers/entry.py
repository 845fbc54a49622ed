"""The file format of the storage tier. An entry is a run of tokens with their KV. docs/cache.md gives the layout."""

import json
import struct
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import xxhash

from pipeline.core.step import KvRows

MAGIC = b"PREFOLDK"
VERSION = 1  # it must also rise when a kernel changes the bits of the KV
HEADER = struct.Struct("<8sIIQ")  # magic, version, the length of the keys, a checksum of the rest
MAX_TOKENS = 256


class Damaged(Exception):
    """The file is cut short, altered, or of another version."""


class Entry(NamedTuple):
    keys: list[int]
    layers: list[KvRows]


def encode(name: str, entry: Entry) -> list[bytes | memoryview]:
    keys = json.dumps(entry.keys, separators=(",", ":")).encode()
    keys += b" " * (-len(keys) % 8)  # so that the numbers after them are aligned
    body: list[bytes | memoryview] = [keys, *(layer.data.cast("B") for layer in entry.layers)]
    return [HEADER.pack(MAGIC, VERSION, len(keys), _checksum(name, body)), *body]


def decode(name: str, content: bytes, row_bytes: Sequence[int]) -> Entry:
    try:
        magic, version, length, checksum = HEADER.unpack_from(content)
        if (magic, version, checksum) != (MAGIC, VERSION, _checksum(name, [memoryview(content)[HEADER.size :]])):
            raise Damaged
        keys = list(json.loads(content[HEADER.size : HEADER.size + length]))
    except (struct.error, ValueError, TypeError):
        raise Damaged from None
    *starts, end = accumulate((len(keys) * width for width in row_bytes), initial=HEADER.size + length)
    if len(content) != end:
        raise Damaged
    flat = np.split(np.frombuffer(content, np.uint8), starts)[1:]
    return Entry(keys, [layer.reshape(-1, width) for layer, width in zip(flat, row_bytes, strict=True)])


def _checksum(name: str, parts: Sequence[bytes | memoryview]) -> int:
    """It covers the name too, so that a file under another entry's name counts as damaged."""
    digest = xxhash.xxh3_64(name.encode())
    for part in parts:
        digest.update(part)
    return digest.intdigest()
