"""A model in GGUF, described as transformers would describe it."""

import logging
import math
from pathlib import Path
from typing import NamedTuple

import xxhash
from transformers import AutoConfig

from pipeline.core import machine
from pipeline.core.options import MediaOptions
from pipeline.errors import Refusal, first_line_and_cause
from pipeline.models.families.gguf import config_of, weights_of
from pipeline.models.loading.gguf.files import GgufFiles
from pipeline.models.loading.gguf.header import Entry
from pipeline.models.loading.gguf.location import locate
from pipeline.models.loading.gguf.tensors import PLAIN_TYPES, is_widened
from pipeline.models.loading.gguf.tokenizer import end_tokens_of, tokenizer_of
from pipeline.models.loading.model_files import read_architecture
from pipeline.models.loading.sources import StoredTensor


class GgufWeights(NamedTuple):
    files: list[Path]

    def open(self) -> dict[str, StoredTensor]:
        files = GgufFiles(self.files)
        return weights_of(files.metadata, files.open())


class GgufModel:
    def __init__(self, name: str, revision: str | None, option: str) -> None:
        self._location = locate(name, revision, option)
        files = self._location.read_headers()
        self.digest = xxhash.xxh3_128()  # there are no other files
        try:
            self.config = AutoConfig.for_model(**config_of(files.metadata, files.open()))
            self.tokenizer = tokenizer_of(files.metadata)
            self.end_tokens = end_tokens_of(files.metadata, self.tokenizer)
        except (Refusal, MemoryError):
            raise
        except Exception as error:  # a key may have any type, and transformers and tokenizers raise every kind
            raise Refusal(f"Cannot load the config and tokenizer of {name}: {first_line_and_cause(error)}") from None
        self.architecture = read_architecture(name, self.config)
        if self.architecture.is_fallback:
            raise Refusal(
                f"{name} is a {self.config.model_type} model with settings that its built-in family does not run, "
                "and GGUF needs a built-in family. Use the model's safetensors."
            )
        self.is_quantised = any(entry.type not in PLAIN_TYPES for entry in files.entries)
        _note_widened(name, list(filter(is_widened, files.entries)))

    def open_media(self, options: MediaOptions) -> tuple[None, None]:
        return None, None

    def read_file(self, name: str) -> bytes | None:
        return None

    def have_changed(self) -> bool:
        return False  # there are no other files

    def fetch_weights(self) -> list[Path]:
        return self._location.fetch()

    def source(self, files: list[Path]) -> GgufWeights:
        return GgufWeights(files)


def _note_widened(name: str, entries: list[Entry]) -> None:
    if entries:
        types = " and ".join(sorted({entry.type.name for entry in entries}))
        stored = machine.format_bytes(sum(entry.nbytes for entry in entries))
        held = machine.format_bytes(4 * sum(math.prod(entry.shape) for entry in entries))
        logging.getLogger("prefold").warning(
            f"Note: {name} has {stored} of tensors in {types}, which are read as floats and take up to {held} of "
            "memory. A file such as Q4_K_M or IQ4_XS stays as small as it is."
        )
