"""The input and the output of building a prompt: a row's cells, and its token ids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.core.step import MediaPlaceholder
from pipeline.errors import RowError
from pipeline.models.loading.adapter import Adapter

Cells = Mapping[str, Any]


class TokenizedPrompt(NamedTuple):
    ids: list[int]
    media: tuple[MediaPlaceholder, ...] = ()
    truncated: bool = False
    adapter: Adapter | None = None
    token_types: bytes = b""  # of a pair, if the model tells its texts apart by them


class TooLong(RowError):
    """The prompt is too long, and might fit with shorter cells. `tokens` is None if it was too long to count."""

    def __init__(self, cause: str, tokens: int | None = None) -> None:
        super().__init__(cause)
        self.tokens = tokens
