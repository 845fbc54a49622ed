"""Compares answers with a column of gold (correct) answers, and computes accuracy and macro F1."""

import json
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal, DecimalException

from pipeline.prompts.tokenized_prompt import is_null

MAX_DIGITS = 28  # Decimal's precision


def label(value: object) -> str | None:
    """A value's form for comparing: without regard to case, surrounding space or a number's trailing zeros."""
    if is_null(value):
        return None
    if isinstance(value, dict | list):
        return json.dumps(_nested_labels(value), sort_keys=True)
    text = str(value).strip().casefold()
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return label(json.loads(text))
    if "." in text and len(text) <= MAX_DIGITS and text.lstrip("-").replace(".", "", 1).isdecimal():
        with suppress(DecimalException):
            return f"{Decimal(text).normalize():f}"
    return text or None


def _nested_labels(value: object) -> object:
    if isinstance(value, dict):  # Arrow gives a struct every key, with a null for those that it lacks
        return {str(key).casefold(): _nested_labels(item) for key, item in value.items() if item is not None}
    return [_nested_labels(item) for item in value] if isinstance(value, list) else label(value)


def is_correct(answer: object, gold: object, failed: bool) -> bool | None:
    """False for a row that failed, and None for any other row that has no gold answer."""
    right = label(gold)
    return False if failed else None if right is None else label(answer) == right


def scores(samples: Iterable[tuple[object, object, bool | None, bool]]) -> dict[str, float | None]:
    """Accuracy and macro F1, from each sample's answer, gold answer, whether it is correct, and whether it failed."""
    predicted, expected, hits = (Counter[str | None]() for _ in range(3))  # by label
    for answer, gold, correct, failed in samples:
        if correct is not None:
            predicted[None if failed else label(answer)] += 1
            expected[label(gold)] += 1
            hits[label(gold)] += correct
    f1 = [2 * hits[name] / (predicted[name] + expected[name]) for name in predicted + expected if name is not None]
    return {
        "accuracy": hits.total() / expected.total() if expected else None,
        "macro_f1": sum(f1) / len(f1) if f1 else None,
    }
