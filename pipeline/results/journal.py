"""The journal: finished rows that are not yet in a part of the table. docs/formats.md gives the format.

Object stores cannot append, so the open segment is rewritten each time, and is closed while it is still small.
"""

import struct
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from pipeline.results.folder import ResultFolder, file_name
from pipeline.tables.reorder import sample_places

MAGIC = b"PREFOLDJ"
VERSION = 1
HEADER = struct.Struct("<8sIQQ")  # magic, version, the length of the body, its checksum
SEGMENT_BYTES = 256 * 2**10
# The prefix of input columns. A row's first sample has the input's cells, so that an unfinished job can be read.
INPUT_PREFIX = "row."


class Journal:
    """Numbered segment files, each a sequence of checksummed frames. A frame is an Arrow table of answers."""

    def __init__(self, folder: ResultFolder, fingerprint: str, name: str = "journal") -> None:
        self._folder, self._name = folder, name
        self._seed = int(fingerprint[:16], 16)  # so that no other job's frame passes for ours
        self._last_rows: dict[int, int] = {}  # the highest row in each segment
        self._number = 0
        self._open_segment = b""

    @property
    def end(self) -> int:
        """One past the highest row in the frames that have been recovered or appended."""
        return max(self._last_rows.values(), default=-1) + 1

    def recover(self) -> Iterator[pa.Table]:
        """Yield every undamaged frame, oldest first. New frames then go to a new segment."""
        return (table for _, table in self.recover_numbered())

    def recover_numbered(self) -> Iterator[tuple[int, pa.Table]]:
        """As `recover`, with the number of each frame's segment."""
        for number in self._folder.numbered(self._name):
            self._number, self._open_segment, self._last_rows[number] = number + 1, b"", -1
            for table in self.frames_of(number):
                self._track_last_row(number, table)
                yield number, table

    def append(self, answers: pa.Table) -> None:
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, answers.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(answers.combine_chunks())
        body = sink.getvalue().to_pybytes()
        segment = self._open_segment + HEADER.pack(MAGIC, VERSION, len(body), self._checksum(VERSION, body)) + body
        self._folder.write(file_name(self._name, self._number), segment)
        self._open_segment = segment
        self._track_last_row(self._number, answers)
        if len(segment) >= SEGMENT_BYTES:
            self._close_segment()

    def forget_before(self, row: int) -> None:
        """Remove the segments that have only rows before this one, since those rows are now in parts."""
        for number in [number for number, last in self._last_rows.items() if last < row]:
            self._folder.remove(file_name(self._name, number))
            del self._last_rows[number]
            if number == self._number:
                self._close_segment()

    def _close_segment(self) -> None:
        self._number, self._open_segment = self._number + 1, b""

    def _track_last_row(self, number: int, answers: pa.Table) -> None:
        self._last_rows[number] = max(self._last_rows.get(number, -1), pc.max(answers["row_index"]).as_py())

    def _checksum(self, version: int, body: bytes) -> int:
        return xxhash.xxh3_64_intdigest(body, self._seed ^ version)

    def frames_of(self, number: int) -> Iterator[pa.Table]:
        """Yield a segment's frames. A torn or damaged one is skipped, and only its rows are computed again."""
        segment = self._folder.read(file_name(self._name, number)) or b""
        at = segment.find(MAGIC)
        while 0 <= at <= len(segment) - HEADER.size:
            _, version, length, checksum = HEADER.unpack_from(segment, at)
            body = segment[at + HEADER.size : at + HEADER.size + length]
            is_whole = self._checksum(version, body) == checksum
            if is_whole:
                self._folder.check_version(version, VERSION)
                yield pa.ipc.open_stream(body).read_all()
            at = segment.find(MAGIC, at + (HEADER.size + length if is_whole else 1))


def last_answers(answers: pa.Table, samples: int) -> pa.Table:
    """The last answer for each sample, in order, of the rows that have all their samples."""
    places = sample_places(answers, samples)
    answers = answers.take(len(places) - 1 - np.unique(places[::-1], return_index=True)[1])
    counts = np.unique(answers["row_index"].to_numpy(), return_counts=True)[1]
    return answers.filter(np.repeat(counts == samples, counts))
