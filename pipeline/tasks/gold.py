"""Compares answers with a column of right ones."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal, DecimalException

LONGEST_NUMBER = 28  # digits that Decimal keeps


def label(value: object) -> str | None:
    """Equal for values that differ only in case, surrounding space, or a number's trailing zeros."""
    if value is None or value != value:
        return None
    if isinstance(value, dict | list):
        return json.dumps(_labelled(value), sort_keys=True)
    text = str(value).strip().casefold()
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return label(json.loads(text))
    if "." in text and len(text) <= LONGEST_NUMBER and text.lstrip("-").replace(".", "", 1).isdecimal():
        with suppress(DecimalException):
            return f"{Decimal(text).normalize():f}"
    return text or None


def _labelled(value: object) -> object:
    if isinstance(value, dict):  # Arrow gives a struct every key, with a null for those that it lacks
        return {str(key).casefold(): _labelled(item) for key, item in value.items() if item is not None}
    return [_labelled(item) for item in value] if isinstance(value, list) else label(value)


def is_correct(answer: object, gold: object, failed: bool) -> bool | None:
    """None for a sound row that has no right answer to compare with."""
    right = label(gold)
    return False if failed else None if right is None else label(answer) == right


def scores(samples: Iterable[tuple[object, object, bool | None, bool]]) -> dict[str, float | None]:
    """From each sample's answer, right answer, whether it is correct, and whether it failed."""
    given: Counter[str | None] = Counter()
    wanted: Counter[str | None] = Counter()
    hits: Counter[str | None] = Counter()
    for answer, gold, correct, failed in samples:
        if correct is not None:
            given[None if failed else label(answer)] += 1
            wanted[label(gold)] += 1
            hits[label(gold)] += correct
    f1 = [2 * hits[each] / (given[each] + wanted[each]) for each in given + wanted if each is not None]
    return {
        "accuracy": hits.total() / wanted.total() if wanted else None,
        "macro_f1": sum(f1) / len(f1) if f1 else None,
    }
