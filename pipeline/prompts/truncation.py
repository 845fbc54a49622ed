"""Shortens a row's text until its prompt fits, for `prompt.overflow=truncate`."""

import unicodedata
from collections.abc import Callable
from typing import Any

from pipeline.errors import RowError
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt, TooLong

Edit = Callable[[str], str]
Build = Callable[[Cells], TokenizedPrompt]

CHARACTERS_PER_TOKEN = 5  # a generous first guess
ZERO_WIDTH_JOINER = "\u200d"
MAX_MARKS = 32  # combining marks on one letter. A longer run is not real writing, and may be cut anywhere


def edit_strings(value: Any, edit: Edit, keys_too: bool = False) -> Any:
    """A copy of a nested value, with `edit` applied to each string in it."""
    if isinstance(value, list):
        return [edit_strings(item, edit, keys_too) for item in value]
    if isinstance(value, dict):
        return {edit(key) if keys_too else key: edit_strings(item, edit, keys_too) for key, item in value.items()}
    return edit(value) if isinstance(value, str) else value


def truncate(edited: Callable[[Edit], Cells], build: Build, room: int, whole: TooLong) -> TokenizedPrompt:
    """Build the prompt from as much text as fits in `room` tokens. `whole` is the error that the uncut text gave.

    `edited` returns the row with an edit applied to each text, always in the same order. Every try costs a
    tokenisation, so the search interpolates (the Illinois variant of regula falsi).
    """
    lengths: list[int] = []

    def measure(text: str) -> str:
        lengths.append(len(text))
        return text

    edited(measure)
    best, failure, last_fitted = None, whole, False
    # `low` characters fit and `high` do not. `under` and `over` are their tokens beyond the room, if those are known.
    # Every text keeps a character, since a template may test whether it is empty.
    low, high = sum(map(bool, lengths)) - 1, sum(lengths)
    under, over = -room - 0.5, _excess(whole, room)
    while high - low > 1:
        if over is None:
            kept = min((low + high) // 2, max(2 * low, CHARACTERS_PER_TOKEN * room))
        else:
            kept = low + round((high - low) * under / (under - over))
        kept = min(max(kept, low + 1), high - 1)
        try:
            best = build(edited(_cutter(lengths, kept)))
        except TooLong as error:
            if not last_fitted and failure is not whole:
                under /= 2
            high, over, failure, last_fitted = kept, _excess(error, room), error, False
        else:
            over = over / 2 if last_fitted and over else over
            low, under, last_fitted = kept, len(best.ids) - room - 0.5, True
    if best is None:
        raise RowError(f"even with its text cut short, {failure}")
    return best._replace(truncated=True)


def _excess(error: TooLong, room: int) -> float | None:
    return None if error.tokens is None else error.tokens - room - 0.5


def _cutter(lengths: list[int], kept: int) -> Edit:
    """An edit that cuts the longest texts to one length, so that `kept` characters remain in all."""
    shares = list(lengths)
    for done, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        shares[index] = min(lengths[index], kept // (len(lengths) - done))
        kept -= shares[index]
    ends = iter(shares)
    return lambda text: _cut(text, next(ends))


def _cut(text: str, end: int) -> str:
    if end >= len(text):
        return text
    return text[: next((at for at in range(end, max(end - MAX_MARKS, 0), -1) if not _joins_previous(text, at)), end)]


def _joins_previous(text: str, at: int) -> bool:
    """Whether `text[at]` belongs to the character before it, as an accent, a skin tone or part of an emoji does."""
    is_mark = unicodedata.category(text[at]).startswith("M") or "\U0001f3fb" <= text[at] <= "\U0001f3ff"
    return is_mark or ZERO_WIDTH_JOINER in text[at - 1 : at + 1]
