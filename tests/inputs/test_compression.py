"""Compressed files as the usual programs write them."""

import bz2
import gzip
import lzma

import pyarrow as pa
import pytest
import zstandard

from pipeline.errors import Refusal
from tests.inputs.saved import lines, read, stored

ROWS = [{"text": f"row {number * 7919:x}"} for number in range(3000)]
CONTENT = lines(ROWS).encode()


def long_zstd(data):
    """As `zstd --long=31` writes what comes from a pipe: the frame asks for a window of 2 GiB."""
    frame = zstandard.ZstdCompressor(write_content_size=False, write_checksum=True).compress(data)
    frame = frame[:5] + bytes([(31 - 10) << 3]) + frame[6:]  # the window's descriptor
    assert zstandard.get_frame_parameters(frame).window_size == 2**31
    return frame


def parallel_zstd(data):
    """As pzstd writes it, with a skippable frame before each."""
    return b"\x50\x2a\x4d\x18\x04\0\0\0size" + zstandard.compress(data)


PACKERS = {
    "long.jsonl.zst": long_zstd,
    "parallel.jsonl.zst": parallel_zstd,
    "a.jsonl.lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "a.jsonl.gz": gzip.compress,
    "a.jsonl.bz2": bz2.compress,
    "a.jsonl.xz": lzma.compress,
}


@pytest.mark.parametrize("name", PACKERS)
def test_every_frame_is_read(name):
    pack = PACKERS[name]
    assert read(stored(name, pack(CONTENT)))[0] == ROWS
    assert read(stored(name, pack(CONTENT[:999]) + pack(b"") + pack(CONTENT[999:])))[0] == ROWS


@pytest.mark.parametrize("name", PACKERS)
def test_a_cut_file_is_refused(name):
    packed = PACKERS[name](CONTENT) * 2
    for end in (len(packed) - 1, len(packed) * 3 // 4, len(packed) // 4):
        with pytest.raises(Refusal, match=f"Cannot read.*{name}"):
            read(stored(name, packed[:end]))


def test_a_damaged_zstd_file_is_refused():
    packed = bytearray(long_zstd(CONTENT))
    packed[-1] ^= 1
    with pytest.raises(Refusal, match="checksum"):
        read(stored("a.jsonl.zst", bytes(packed)))
