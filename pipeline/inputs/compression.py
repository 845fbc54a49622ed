"""Decompresses a dataset's file. The codec is chosen by the file's first bytes, since names can be wrong."""

import bz2
import gzip
import io
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa

SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".zip")
FREE_BYTES = 2**30  # up to this decompressed size, any compression ratio is allowed
HIGHEST_RATIO = 500
READ_AHEAD_BYTES = 2**18  # a codec may have read this far past the input that it has used
ERRORS = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile)


class _LimitedReader(io.RawIOBase):
    """A decompressing stream that fails once its output is too large for its input, as in a zip bomb."""

    def __init__(self, compressed: IO[bytes], codec: Callable[[Any], Any]) -> None:
        self._compressed, self._decompressed, self.size = compressed, codec(compressed), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count: int = self._decompressed.readinto(buffer)
        except EOFError:
            raise EOFError("Truncated compressed stream") from None  # as Arrow's lz4 reader words it
        self.size += count
        check_expansion(self._compressed.tell(), self.size)
        return count


class _ZstdReader:
    """Reads zstd. It imports the library and translates its errors, so that other files can be read without it."""

    def __init__(self, stream: IO[bytes]) -> None:
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd

        options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}  # what `zstd --long=31` needs
        self._file, self._error = zstd.open(stream, options=options), zstd.ZstdError

    def readinto(self, buffer: Any) -> int:
        try:
            return self._file.readinto(buffer)
        except self._error as error:
            raise OSError(error) from None


def _only_member(stream: IO[bytes]) -> IO[bytes]:
    """Open the one file in a zip archive."""
    archive = zipfile.ZipFile(stream)
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if "xl/workbook.xml" in names:
        raise OSError("it is a workbook. Set dataset.format=xlsx.")
    if len(names) != 1:
        raise OSError(f"it holds {len(names)} files. Name those to read, as in dataset='zip://*.csv::all.zip'.")
    try:
        return archive.open(names[0])
    except RuntimeError as error:  # a password, or a method that Python lacks
        raise OSError(error) from None


_CODECS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b\x08": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P)": bz2.open,
    rb"\xfd7zXZ\x00|\]\x00\x00": lzma.open,
    rb"\(\xb5/\xfd|[P-_]\*M\x18": _ZstdReader,
    rb'\x04"M\x18': lambda stream: pa.CompressedInputStream(stream, "lz4"),
    rb"PK\x03\x04": _only_member,
}


def check_expansion(compressed_bytes: int, decompressed_bytes: int) -> None:
    if decompressed_bytes > max(FREE_BYTES, HIGHEST_RATIO * compressed_bytes):
        raise OSError(f"it expands to over {HIGHEST_RATIO} times its size. If that is right, decompress it first.")


@contextmanager
def decompressed(opener: Callable[[], IO[bytes]]) -> Iterator[IO[bytes]]:
    """Open a file that may be compressed. It is reopened, not rewound, because not every web server can seek."""
    with opener() as stream:
        start = stream.read(10)
    codec = next((codec for magic, codec in _CODECS.items() if re.match(magic, start)), None)
    if codec:  # Check the ratio first: parsing a gigabyte of rows to reach the limit would take minutes.
        with opener() as stream, _LimitedReader(stream, codec) as trial:
            while trial.read(2**20) and trial.size >= HIGHEST_RATIO * (stream.tell() - READ_AHEAD_BYTES):
                pass
    with opener() as stream:
        yield io.BufferedReader(_LimitedReader(stream, codec), 2**16) if codec else stream
