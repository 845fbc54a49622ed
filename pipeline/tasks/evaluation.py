"""Compares answers with a column of gold (correct) answers, and computes accuracy and macro F1."""

import json
import math
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal, DecimalException

from pipeline.errors import Refusal
from pipeline.tables.nulls import is_null

MAX_DIGITS = 28  # Decimal's precision
THOUSANDS = re.compile(r"-?[1-9][0-9]{0,2}(,[0-9]{3})+(\.[0-9]+)?")
NUMERIC_ANSWERS = ("embedding", "perplexity", "relevance", "prediction")  # columns that no gold answer could equal
Z = 1.959964  # for an interval of 95%


class AnswerPattern:
    """Takes an answer as text. With a regex, the answer is its last match, or that match's first group."""

    def __init__(self, pattern: str | None, option: str) -> None:
        try:
            self._pattern = None if pattern is None else re.compile(str(pattern))
        except re.error as error:
            raise Refusal(f"{option} is not a regex: {error}.") from None

    def find(self, value: object) -> str | None:
        if value is None:
            return None
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else str(value).strip()
        if not self._pattern:
            return text
        matches = list(self._pattern.finditer(text))
        return matches[-1][min(self._pattern.groups, 1)] if matches else None


def label(value: object) -> str | None:
    """The value normalised for comparing: case, surrounding space, and a number's commas and trailing zeros go."""
    if is_null(value):
        return None
    if isinstance(value, dict | list):
        return json.dumps(_nested_labels(value), sort_keys=True)
    text = str(value).strip().casefold()
    if text.startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            return label(json.loads(text))
    if THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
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


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """The 95% confidence interval of a share of `count` independent rows."""
    extra = Z * Z / count
    centre, margin = share + extra / 2, math.sqrt(extra * share * (1 - share) + extra * extra / 4)
    return max((centre - margin) / (1 + extra), 0.0), min((centre + margin) / (1 + extra), 1.0)


def scores(
    samples: Iterable[tuple[object, object, bool | None, bool]], samples_per_row: int
) -> dict[str, float | None]:
    """Accuracy and macro F1, from each sample's answer, gold answer, whether it is correct, and whether it failed."""
    predicted, expected, hits = (Counter[str | None]() for _ in range(3))  # by label
    for answer, gold, correct, failed in samples:
        if correct is not None:
            predicted[None if failed else label(answer)] += 1
            expected[label(gold)] += 1
            hits[label(gold)] += correct
    f1 = [2 * hits[name] / (predicted[name] + expected[name]) for name in predicted + expected if name is not None]
    accuracy = hits.total() / expected.total() if expected else None
    # The samples of a row are far from independent, so the interval counts rows.
    rows = expected.total() / samples_per_row
    low, high = (None, None) if accuracy is None else wilson_interval(accuracy, rows)
    return {
        "rows_evaluated": math.ceil(rows),
        "accuracy": accuracy,
        "accuracy_low": low,
        "accuracy_high": high,
        "macro_f1": sum(f1) / len(f1) if f1 else None,
    }
