"""Shortens a row's text until its prompt fits."""

import unicodedata
from collections.abc import Callable
from typing import Any

from pipeline.errors import RowError
from pipeline.prompts.built import Built, Cells, TooLong

Edit = Callable[[str], str]

AMPLE_CHARACTERS_PER_TOKEN = 5
JOINER = "\u200d"
MOST_MARKS = 32  # on one letter; a longer run is not writing


def edit_strings(value: Any, edit: Edit) -> Any:
    if isinstance(value, list):
        return [edit_strings(item, edit) for item in value]
    if isinstance(value, dict):
        return {key: edit_strings(item, edit) for key, item in value.items()}
    return edit(value) if isinstance(value, str) else value


def truncate(edited: Callable[[Edit], Cells], build: Callable[[Cells], Built], room: int, whole: TooLong) -> Built:
    """Builds from as much text as fits in `room` tokens: one more character would not.

    `edited` gives the row with an edit applied to each text, always in the same order. Every try costs a tokenisation,
    so the search interpolates (the Illinois method).
    """
    lengths: list[int] = []

    def measure(text: str) -> str:
        lengths.append(len(text))
        return text

    edited(measure)
    best, fault, fitted = None, whole, False
    # Characters kept, and tokens beyond the room. No text is emptied, as a template may ask whether it is there.
    low, high = sum(map(bool, lengths)) - 1, sum(lengths)
    under, over = -room - 0.5, _excess(whole, room)
    while high - low > 1:
        if over is None:
            kept = min((low + high) // 2, max(2 * low, AMPLE_CHARACTERS_PER_TOKEN * room))
        else:
            kept = low + round((high - low) * under / (under - over))
        kept = min(max(kept, low + 1), high - 1)
        try:
            best = build(edited(_cutter(lengths, kept)))
        except TooLong as error:
            under /= 1 if fitted or fault is whole else 2
            high, over, fault, fitted = kept, _excess(error, room), error, False
        else:
            over = over / 2 if fitted and over else over
            low, under, fitted = kept, len(best.ids) - room - 0.5, True
    if best is None:
        raise RowError(f"even with its text cut short, {fault}")
    return best._replace(truncated=True)


def _excess(error: TooLong, room: int) -> float | None:
    return None if error.tokens is None else error.tokens - room - 0.5


def _cutter(lengths: list[int], kept: int) -> Edit:
    """Cuts the longest texts to one length, so that `kept` characters remain."""
    shares = list(lengths)
    for done, index in enumerate(sorted(range(len(lengths)), key=lengths.__getitem__)):
        shares[index] = min(lengths[index], kept // (len(lengths) - done))
        kept -= shares[index]
    ends = iter(shares)
    return lambda text: _cut(text, next(ends))


def _cut(text: str, end: int) -> str:
    if end >= len(text):
        return text
    return text[: next((at for at in range(end, max(end - MOST_MARKS, 0), -1) if not _continues(text, at)), end)]


def _continues(text: str, at: int) -> bool:
    """Whether it belongs to the character before: an accent, a vowel sign, a skin tone or part of a joined emoji."""
    is_mark = unicodedata.category(text[at]).startswith("M") or "\U0001f3fb" <= text[at] <= "\U0001f3ff"
    return is_mark or JOINER in text[at - 1 : at + 1]
