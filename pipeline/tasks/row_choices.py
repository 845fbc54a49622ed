"""Reads a row's own choices from its cell of `classify.choices_column`: a list, a struct, or a list saved as text."""

import json
import re
import warnings
from ast import literal_eval
from collections.abc import Sequence
from contextlib import suppress
from string import ascii_uppercase

from pipeline.errors import RowError
from pipeline.tables.nulls import is_null
from pipeline.tasks.choices import MAX_BYTES, MAX_CHOICES, Choices

_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_NUMBER = r"-?\d++(?:\.\d*+)?+(?:e[-+]?\d++)?+"
_ITEM = re.compile(f"{_QUOTED}|{_NUMBER}")
# Python prints commas between the items, and NumPy only spaces.
_PRINTED_LIST = re.compile(rf"\s*+(?:(?:{_ITEM.pattern})(?:\s*+,\s*+|\s++|\Z))*+")
_AS_JSON = 'Write it as a JSON list, such as ["a", "b"]'


class RowChoices(Choices):
    letters: Sequence[str] = ascii_uppercase  # what a column of right answers may call them


def read_cell(cell: object, column: str) -> RowChoices:
    """Raises `RowError`."""
    try:
        return _choices(_parse(cell) if isinstance(cell, str) else cell)
    except ValueError as error:
        raise RowError(f"{column!r} {error}") from None


def _choices(value: object) -> RowChoices:
    letters = None
    if isinstance(value, dict):
        if isinstance(value.get("text"), list):
            letters, value = value.get("label"), value["text"]
        else:  # Arrow gives a struct the keys of all its column's
            letters = [key for key, item in value.items() if item is not None]
            value = [value[key] for key in letters]
    if not isinstance(value, list | tuple):
        raise ValueError("has no choices" if is_null(value) else "is not a list of choices")
    if not 2 <= len(value) <= MAX_CHOICES:
        raise ValueError(f"needs from 2 to {MAX_CHOICES:,} choices, and has {len(value):,}")
    if any(is_null(item) or not str(item).strip() for item in value):
        raise ValueError("has a blank choice")
    if not all(isinstance(item, str | int | float) for item in value):
        raise ValueError("has a choice that is neither text nor a number")
    choices = RowChoices(map(str, value))
    if isinstance(letters, list):
        choices.letters = list(map(str, letters))
    return choices


def _parse(cell: str) -> object:
    if len(cell) > MAX_BYTES:
        raise ValueError(f"is past the limit of {MAX_BYTES:,} characters")
    text = cell.strip()
    if not text.startswith(("[", "{", "('", '("')):
        return _split(text) if text else None
    with suppress(ValueError, RecursionError):
        return json.loads(text, parse_int=str, parse_float=str)
    if text[0] + text[-1] in ("[]", "()"):
        if _PRINTED_LIST.fullmatch(inner := text[1:-1]):
            with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):  # of unknown escapes
                return [literal_eval(item) if item[0] in "'\"" else item for item in _ITEM.findall(inner)]
        elif not re.search(r"""['"\[\]]""", inner):
            return _split(inner, ",")
    raise ValueError(f"has brackets, and cannot be read as a list. {_AS_JSON}")


def _split(text: str, separators: str = "\n|;,") -> list[str]:
    """Split at the one separator that the text has. Beside a bar or a new line, commas and semicolons are text."""
    present = [separator for separator in separators if separator in text]
    found = [separator for separator in present if separator in "\n|"] or present
    if len(found) > 1:
        raise ValueError(f"could be split at {found[0]!r} or at {found[1]!r}. {_AS_JSON}")
    if found == [","] and (re.search(r"\d,\d{3}\b", text) or 0 < text.count(", ") < text.count(",")):
        raise ValueError(f"has commas that may be inside a choice or between two. {_AS_JSON}")
    return [item.strip() for item in text.split(found[0])] if found else [text]
