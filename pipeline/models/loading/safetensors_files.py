"""Weights in safetensors files."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from pipeline.core import machine
from pipeline.errors import Refusal
from pipeline.models.loading.quantised import Quantisation, check_unquantised
from pipeline.models.loading.sources import StoredTensor

TYPES = {f"{sign}{bits}": f"{name}{bits}" for sign, name in [("I", "int"), ("U", "uint")] for bits in (8, 16, 32, 64)}
TYPES |= {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"}
TYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}


class SafetensorsFiles(NamedTuple):
    """If two files have a tensor of the same name, the later one wins.

    Tensors are read, never mapped. A mapped one changes when its file is rewritten, and raises SIGBUS if that is cut.
    """

    files: list[Path]
    quantisation: Quantisation | None = None

    def open(self) -> dict[str, StoredTensor]:
        tensors = {}
        for file in self.files:
            reader = _open(file)
            for name in reader.offset_keys():
                header = reader.get_slice(name)
                if header.get_dtype() not in TYPES:
                    raise Refusal(f"The weight {name} in {file} is {header.get_dtype()}, which cannot be read.")
                shape, dtype = tuple(header.get_shape()), getattr(torch, TYPES[header.get_dtype()])
                tensors[name] = StoredTensor.plain(name, shape, dtype, partial(_read, reader, file, name))
        if self.quantisation:
            return self.quantisation.decode(tensors)
        check_unquantised(tensors)
        return tensors


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise _unreadable(file, error) from None
    except MemoryError:  # safetensors maps the whole file while it reads the header
        size = machine.format_bytes(file.stat().st_size)
        raise Refusal(f"Opening {file} takes {size}, and {machine.headroom()}. Allow the job more memory.") from None


def _read(reader: Any, file: Path, name: str) -> torch.Tensor:
    try:
        tensor: torch.Tensor = reader.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise _unreadable(file, error) from None
    return tensor


def _unreadable(file: Path, error: Exception) -> Refusal:
    return Refusal(f"Cannot read {file}: {error}. Copy or download it again.")
