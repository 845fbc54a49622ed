"""What each kind of checkpoint provides, and the checks that they share."""

from pathlib import Path
from typing import Any, Protocol

import xxhash

from pipeline.core.options import MediaOptions
from pipeline.errors import Refusal, first_line
from pipeline.models import families
from pipeline.models.architecture import Architecture
from pipeline.models.fallback import fallback_architecture
from pipeline.models.families.encoders import check_no_other_encoder, encoder_architecture
from pipeline.models.families.media import MediaFamily
from pipeline.models.loading.sources import WeightSource


class ModelFiles(Protocol):
    """A model's files, as a folder of transformers or in GGUF. Opening them fetches and reads no weight."""

    config: Any
    tokenizer: Any
    architecture: Architecture

    @property
    def is_quantised(self) -> bool:
        """Whether the weights are quantised. Finding out may fetch them."""

    @property
    def digest(self) -> xxhash.xxh3_128:
        """A hash of the files other than the weights."""

    @property
    def end_tokens(self) -> frozenset[int]:
        """Every token that ends a sequence."""

    def open_media(self, options: MediaOptions) -> tuple[MediaFamily | None, str | None]:
        """The family of its media, or else why a multimodal model has none."""

    def read_file(self, name: str) -> bytes | None:
        """A further file of the model's folder, or None if there is none. It is no part of `digest`."""

    def have_changed(self) -> bool:
        """Whether a file other than the weights' own has changed, come or gone since they were opened."""

    def fetch_weights(self) -> list[Path]: ...

    def source(self, files: list[Path]) -> WeightSource:
        """The weights in these files, which are of this checkpoint's format."""


def read_architecture(name: str, config: Any) -> Architecture:
    try:
        if architecture := encoder_architecture(config) or families.built_in_architecture(config):
            return architecture
        check_no_other_encoder(config)
        return fallback_architecture(config)
    except (Refusal, MemoryError):
        raise
    except Exception as error:  # each config raises its own kinds
        raise Refusal(f"Cannot read the config of {name}: {first_line(error)}") from None
