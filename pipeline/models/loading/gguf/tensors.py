"""Reads a GGUF file's tensors, a slice of rows at a time.

They are read, never mapped. A mapped one changes when its file is rewritten, and raises SIGBUS if that is cut.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache, partial

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from torch import Tensor

from pipeline.backends.quantised.blocks import QuantisedBlocks
from pipeline.core import machine
from pipeline.errors import Refusal
from pipeline.models.loading.gguf.block_types import BLOCK_TYPES, Array
from pipeline.models.loading.gguf.header import FIX, Entry
from pipeline.models.loading.sources import StoredTensor

PLAIN_TYPES = {
    GGMLQuantizationType.F32: torch.float32,
    GGMLQuantizationType.F16: torch.float16,
    GGMLQuantizationType.BF16: torch.bfloat16,
    GGMLQuantizationType.F64: torch.float64,
    GGMLQuantizationType.I8: torch.int8,
    GGMLQuantizationType.I16: torch.int16,
    GGMLQuantizationType.I32: torch.int32,
    GGMLQuantizationType.I64: torch.int64,
}
SLICE_WEIGHTS = 2**20  # few enough that a slice's temporaries stay in the processor's cache
THREADS = min(machine.usable_cores(), 8)  # more would wait for the interpreter's lock


def stored_tensors(entry: Entry) -> list[StoredTensor]:
    """A stack of experts, or of any quantised matrices, comes apart as `NAME.0`, `NAME.1` and so on."""
    if len(entry.shape) != 3 or (entry.type in PLAIN_TYPES and "_exps" not in entry.name):
        return [_stored(entry)]
    first = entry._replace(shape=entry.shape[1:])
    return [
        _stored(first._replace(name=f"{entry.name}.{index}", offset=entry.offset + index * first.nbytes))
        for index in range(entry.shape[0])
    ]


def is_widened(entry: Entry) -> bool:
    """Whether it is quantised in a way that has no form as blocks, so that it is read as float32."""
    return entry.type not in PLAIN_TYPES and (entry.type not in BLOCK_TYPES or len(entry.shape) not in (2, 3))


def _stored(entry: Entry) -> StoredTensor:
    if entry.type in PLAIN_TYPES:
        return StoredTensor.plain(entry.name, entry.shape, PLAIN_TYPES[entry.type], partial(_read_plain, entry))
    if not is_widened(entry):
        record = _zeros(entry.type, 1)
        nbytes = math.prod(entry.shape) // record.columns * record.nbytes
        return StoredTensor(entry.name, entry.shape, None, nbytes, partial(_read_blocks, entry))
    if not _can_dequantise(entry.type):
        raise Refusal(
            f"The tensor {entry.name} in {entry.file} is {entry.type.name}, which the gguf package cannot dequantise. "
            "Use another quantisation of the model, such as Q4_K_M."
        )
    return StoredTensor.plain(entry.name, entry.shape, torch.float32, partial(_read_widened, entry))


def _read_plain(entry: Entry) -> Tensor:
    content = torch.empty(entry.nbytes, dtype=torch.uint8)
    _fill(content.numpy(), entry, 0)
    return content.view(PLAIN_TYPES[entry.type]).view(entry.shape)


def _read_blocks(entry: Entry) -> QuantisedBlocks:
    (rows, columns), (record, repack) = entry.shape, BLOCK_TYPES[entry.type]
    row = _zeros(entry.type, columns // GGML_QUANT_SIZES[entry.type][0])

    def for_all_rows(tensor: Tensor) -> Tensor:
        return tensor.new_empty(rows, tensor.shape[1])

    def store(place: slice, content: Array) -> None:
        for whole, part in zip(matrix.tensors, repack(content.view(record)).tensors, strict=True):
            whole.view(torch.uint8).numpy()[place] = part.view(torch.uint8).numpy()

    offsets = row.offsets.map(for_all_rows) if row.offsets else None
    matrix = replace(row, codes=for_all_rows(row.codes), scales=row.scales.map(for_all_rows), offsets=offsets)
    _for_each_slice(entry, store)
    return matrix


def _read_widened(entry: Entry) -> Tensor:
    numbers = torch.empty(entry.shape)

    def store(place: slice, content: Array) -> None:
        numbers.view(-1, entry.shape[-1]).numpy()[place] = gguf.dequantize(content, entry.type)

    _for_each_slice(entry, store)
    return numbers


def _for_each_slice(entry: Entry, store: Callable[[slice, Array], None]) -> None:
    """Give `store` some rows and their bytes at a time, on several threads."""
    rows, step = math.prod(entry.shape[:-1]), max(1, SLICE_WEIGHTS // entry.shape[-1])
    row_bytes = entry.nbytes // rows

    def read(start: int) -> None:
        content = np.empty((min(step, rows - start), row_bytes), np.uint8)
        _fill(content, entry, start * row_bytes)
        store(slice(start, start + step), content)

    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(read, range(0, rows, step)))


def _fill(content: Array, entry: Entry, start: int) -> None:
    try:
        with entry.file.open("rb") as stream:
            stream.seek(entry.offset + start)
            if stream.readinto(content.data) < content.nbytes:
                raise OSError("the file ends within it")
    except OSError as error:
        raise Refusal(f"Cannot read the tensor {entry.name} of {entry.file}: {error}. {FIX}") from None


@cache
def _zeros(kind: GGMLQuantizationType, records: int) -> QuantisedBlocks:
    """One row."""
    return BLOCK_TYPES[kind].repack(np.zeros((1, records), BLOCK_TYPES[kind].record))


@cache
def _can_dequantise(kind: GGMLQuantizationType) -> bool:
    try:
        gguf.dequantize(np.zeros((1, GGML_QUANT_SIZES[kind][1]), np.uint8), kind)
    except NotImplementedError:
        return False
    return True
