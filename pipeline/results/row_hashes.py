"""`rows.hashes`, which says what each row of a result was made from. docs/formats.md gives the format."""

import struct
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from pipeline.results.folder import ROW_HASHES, ResultFolder

MAGIC = b"PREFOLDR"
VERSION = 1
HEADER = struct.Struct("<8sIQQ")  # magic, version, the number of rows, the checksum

Hashes = NDArray[np.uint64]


class RowHashes(NamedTuple):
    """For each row, a hash of all that shapes its answer, and one of its `dataset.key` if the job has that."""

    content: Hashes
    keys: Hashes | None = None


def write_hashes(folder: ResultFolder, hashes: RowHashes, fingerprint: str) -> None:
    body = b"".join(column.astype("<u8", copy=False).data for column in hashes if column is not None)
    rows = len(hashes.content)
    with folder.writing(ROW_HASHES) as stream:
        stream.writelines([HEADER.pack(MAGIC, VERSION, rows, _checksum(body, fingerprint, VERSION, rows)), body])


def read_hashes(folder: ResultFolder, fingerprint: str) -> RowHashes | None:
    """None if the file is missing, damaged or another job's."""
    content = folder.read(ROW_HASHES) or b""
    if len(content) < HEADER.size:
        return None
    (_, version, rows, checksum), body = HEADER.unpack_from(content), memoryview(content)[HEADER.size :]
    if checksum != _checksum(body, fingerprint, version, rows):
        return None
    folder.check_version(version, VERSION)
    values = np.frombuffer(body, "<u8")
    return RowHashes(values[:rows], values[rows:] if len(values) > rows else None)


def _checksum(body: bytes | memoryview, fingerprint: str, version: int, rows: int) -> int:
    return xxhash.xxh3_64_intdigest(body, int(fingerprint[:16], 16) ^ version ^ rows)
