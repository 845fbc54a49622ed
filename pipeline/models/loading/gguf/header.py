"""The header of a GGUF file: its metadata, and where each tensor lies.

The gguf package's reader is not used, since it maps the file and makes two arrays for every string of a vocabulary.
"""

import io
import math
import struct
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from pipeline.errors import Refusal
from pipeline.models.loading.gguf.names import MAGIC
from pipeline.models.loading.hub import RemoteFile

File = Path | RemoteFile
LFS_POINTER = b"version "
VERSIONS = (2, 3)
NUMBERS = {  # as `struct` names them
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
# Each is several times what any model has, and bounds the memory and time that a damaged count can cost.
MAX_HEADER_BYTES, MAX_ITEMS, MAX_ENTRIES = 2**27, 2**23, 2**16
MAX_AXES = 4
FIX = "Copy or download it again."


class Entry(NamedTuple):
    """A tensor's place in a file."""

    name: str
    shape: tuple[int, ...]  # in torch's order, which is the reverse of the file's
    type: GGMLQuantizationType
    file: File
    offset: int

    @property
    def nbytes(self) -> int:
        numbers, size = GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // numbers * size


class Header(NamedTuple):
    metadata: dict[str, Any]
    entries: list[Entry]


def read_header(file: File) -> Header:
    """Every tensor of a header that is returned lies within the file, and apart from the others."""
    try:
        with file.open("rb") as stream:
            return _Parser(file, stream).header()
    except OSError as error:
        raise Refusal(f"Cannot read {file}: {error}") from None


class _Parser:
    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file, self._stream, self._size = file, stream, stream.seek(0, io.SEEK_END)
        self._position, self._limit = stream.seek(0), min(self._size, MAX_HEADER_BYTES)
        self._items = 0  # in all arrays so far
        self._subject = "its header"  # what is being read, for messages

    def header(self) -> Header:
        self._check_format()
        tensors, keys = self._count(MAX_ENTRIES), self._count(MAX_ENTRIES)
        metadata: dict[str, Any] = {}
        for _ in range(keys):
            self._subject = "its metadata"
            key = self._string()
            self._subject = f"the key {key!r:.100}"
            if key in metadata:
                raise self._damaged("comes twice")
            metadata[key] = self._value()
        entries = [self._entry() for _ in range(tensors)]

        alignment, self._subject = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT), "general.alignment"
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("is not a power of two")
        start = self._position + -self._position % alignment
        entries = [entry._replace(offset=start + entry.offset) for entry in entries]
        self._check_places(sorted(entries, key=lambda entry: entry.offset), alignment)
        return Header(metadata, entries)

    def _check_format(self) -> None:
        start = self._take(min(8, self._size))
        if start == LFS_POINTER:
            raise Refusal(f"{self._file} is a Git LFS pointer, not the file itself. Fetch that with `git lfs pull`.")
        if not start.startswith(MAGIC):
            raise Refusal(f"{self._file} is not a GGUF file, since it does not start with GGUF. {FIX}")
        version = start[len(MAGIC) :]
        if int.from_bytes(version, "big") in VERSIONS:
            raise Refusal(f"{self._file} is big-endian. Convert it with `gguf-convert-endian FILE little`.")
        if (number := int.from_bytes(version, "little")) not in VERSIONS:
            raise Refusal(f"{self._file} is in version {number} of GGUF, and only versions 2 and 3 are read.")

    def _entry(self) -> Entry:
        self._subject = "its list of tensors"
        name = self._string()
        self._subject = f"the tensor {name:.100}"
        (axes,) = self._numbers("I")
        if axes > MAX_AXES:
            raise self._damaged(f"has {axes} axes")
        shape = self._numbers("Q", axes)[::-1]
        (number,), (offset,) = self._numbers("I"), self._numbers("Q")
        if number not in GGML_QUANT_SIZES:
            raise Refusal(
                f"The tensor {name:.100} in {self._file} has the type {number}, which the gguf package does not know. "
                "Use another quantisation of the model, such as Q4_K_M."
            )
        kind = GGMLQuantizationType(number)
        if 0 in shape or math.prod(shape[-1:]) % GGML_QUANT_SIZES[kind][0]:
            raise self._damaged(f"has the shape {shape}, which {kind.name} cannot hold")
        return Entry(name, shape, kind, self._file, offset)

    def _check_places(self, entries: list[Entry], alignment: int) -> None:
        for entry in entries:
            self._subject = f"the tensor {entry.name:.100}"
            if (end := entry.offset + entry.nbytes) > self._size:
                raise self._damaged(f"ends at byte {end:,}, and the file has only {self._size:,}")
            if entry.offset % alignment:
                raise self._damaged(f"does not start at a multiple of {alignment} bytes")
        for entry, following in pairwise(entries):
            self._subject = f"the tensor {entry.name:.100}"
            if entry.offset + entry.nbytes > following.offset:
                raise self._damaged(f"overlaps {following.name:.100}")

    def _value(self) -> Any:
        (kind,) = self._numbers("I")
        if kind != GGUFValueType.ARRAY:
            return self._values(kind, 1)[0]
        (kind,) = self._numbers("I")
        self._items += (count := self._count(MAX_ITEMS - self._items))
        return self._values(kind, count)

    def _values(self, kind: GGUFValueType, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return [self._string() for _ in range(count)]
        if kind not in NUMBERS:  # llama.cpp reads no array of arrays either
            raise self._damaged(f"has values of the type {kind}, which are neither numbers nor strings")
        return list(self._numbers(NUMBERS[kind], count))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _count(self, limit: int) -> int:
        count: int = self._numbers("Q")[0]
        if count > limit:
            raise self._damaged(f"claims {count:,} items")
        return count

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _take(self, size: int) -> bytes:
        self._position += size
        if self._position > self._limit or len(content := self._stream.read(size)) < size:
            limit = "the end of the file" if self._size <= MAX_HEADER_BYTES else "the size of any header"
            raise self._damaged(f"runs past {limit}")
        return content

    def _damaged(self, fault: str) -> Refusal:
        return Refusal(f"{self._file} is cut short or damaged: {self._subject} {fault}. {FIX}")
