"""What building a row's prompt takes and gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from pipeline.core.step import MediaPlaceholder
from pipeline.errors import RowError
from pipeline.models.loading.adapter import Adapter

Cells = Mapping[str, Any]


class Built(NamedTuple):
    ids: list[int]
    media: tuple[MediaPlaceholder, ...] = ()
    truncated: bool = False
    adapter: Adapter | None = None


class TooLong(RowError):
    """Shorter cells might mend it. `tokens` is None for a prompt that was not worth counting."""

    def __init__(self, cause: str, tokens: int | None = None) -> None:
        super().__init__(cause)
        self.tokens = tokens
