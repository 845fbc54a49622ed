"""Weights in safetensors files."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from safetensors import SafetensorError, safe_open

from pipeline.core import machine
from pipeline.errors import Refusal
from pipeline.models.loading.quantised import Quantisation, check_unquantised
from pipeline.models.loading.sources import StoredTensor

TYPES = {f"{sign}{bits}": f"{name}{bits}" for sign, name in [("I", "int"), ("U", "uint")] for bits in (8, 16, 32, 64)}
TYPES |= {"F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "C64": "complex64", "BOOL": "bool"}
TYPES |= {"F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu"}
MAX_HEADER_BYTES = 10**8  # the format's own limit
FILE_NAME = re.compile(r"(?P<model>[^/.][^/]*?)(?:-\d{5}-of-(?P<shards>\d{5}))?\.safetensors")
OTHER_WEIGHTS = ("adapter", "consolidated")  # how the names of a LoRA's files start, and of those in Mistral's layout
Places = dict[str, range]  # the bytes of each tensor in its file


class SafetensorsFiles(NamedTuple):
    """A `WeightSource` of safetensors files. If two have a tensor of the same name, the later file wins.

    Tensors are read, never mapped. A mapped one changes when its file is rewritten, and raises SIGBUS if that is cut.
    """

    files: list[Path]
    quantisation: Quantisation | None = None

    def open(self) -> dict[str, StoredTensor]:
        tensors = self.as_stored()
        if self.quantisation:
            return self.quantisation.decode(tensors)
        check_unquantised(tensors)
        return tensors

    def as_stored(self) -> dict[str, StoredTensor]:
        """The tensors as the headers list them, with a quantised matrix still in its several parts."""
        tensors = {}
        for file in self.files:
            reader, places = _open(file), cache(partial(_places, file))
            for name in reader.offset_keys():
                header = reader.get_slice(name)
                if header.get_dtype() not in TYPES:
                    raise Refusal(f"The weight {name} in {file} is {header.get_dtype()}, which cannot be read.")
                shape, dtype = tuple(header.get_shape()), getattr(torch, TYPES[header.get_dtype()])
                stored = StoredTensor.plain(name, shape, dtype, partial(_read, reader, file, name))
                tensors[name] = stored._replace(unstack=partial(_unstack, stored, file, places))
        return tensors


def whole_models(paths: Iterable[str]) -> dict[str, list[str]]:
    """The files of each model that has all of its shards, by the name that they share. One file wins over shards."""
    found: dict[tuple[int, str], list[str]] = defaultdict(list)
    for path in sorted(paths):
        if (file := FILE_NAME.fullmatch(path)) and not path.startswith(OTHER_WEIGHTS):
            found[int(file["shards"] or 0), file["model"]].append(path)
    return {model: files for (shards, model), files in sorted(found.items(), reverse=True) if shards in (0, len(files))}


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt", backend="pread")
    except (SafetensorError, OSError) as error:
        raise _unreadable(file, _cut_tensor(file) or error) from None
    except MemoryError:  # safetensors maps the whole file while it reads the header
        size = machine.format_bytes(file.stat().st_size)
        raise Refusal(f"Opening {file} takes {size}, and {machine.headroom()}. Allow the job more memory.") from None


def _read(reader: Any, file: Path, name: str) -> torch.Tensor:
    try:
        tensor: torch.Tensor = reader.get_tensor(name)
    except (SafetensorError, OSError) as error:
        raise _unreadable(file, error) from None
    return tensor


def _unstack(stack: StoredTensor, file: Path, places: Callable[[], Places]) -> list[StoredTensor]:
    """A stack's slices, each read on its own. The library would read the whole stack for each."""
    (count, *shape), size = stack.shape, stack.nbytes // max(stack.shape[0], 1)

    def read(index: int) -> torch.Tensor:
        content = torch.empty(size, dtype=torch.uint8)
        try:
            with file.open("rb") as stream:
                stream.seek(places()[stack.name].start + index * size)
                if stream.readinto(content.numpy().data) < size:
                    raise EOFError(f"it ends inside {stack.name}")
        except (OSError, EOFError) as error:
            raise _unreadable(file, error) from None
        return content.view(cast(torch.dtype, stack.dtype)).view(shape)

    return [StoredTensor(stack.name, tuple(shape), stack.dtype, size, partial(read, index)) for index in range(count)]


def _places(file: Path) -> Places:
    with file.open("rb") as stream:
        length = int.from_bytes(stream.read(8), "little")
        header = json.loads(stream.read(length if length <= MAX_HEADER_BYTES else 0))
    offsets = {name: entry["data_offsets"] for name, entry in header.items() if name != "__metadata__"}
    return {name: range(8 + length + start, 8 + length + end) for name, (start, end) in offsets.items()}


def _cut_tensor(file: Path) -> str | None:
    """Names the first tensor that runs past the end of the file, if there is one and the header is whole."""
    with suppress(Exception):  # a damaged header can fail in every way
        size = file.stat().st_size
        end, name = min((place.stop, name) for name, place in _places(file).items() if place.stop > size)
        return f"it is cut short at byte {size:,}, and the tensor {name} ends at byte {end:,}"
    return None


def _unreadable(file: Path, fault: Exception | str) -> Refusal:
    return Refusal(f"Cannot read {file}: {fault}. Copy or download it again.")
