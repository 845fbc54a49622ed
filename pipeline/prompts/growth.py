"""Says, before an operation of a template runs, about how many characters it would add."""

import re
from collections.abc import Callable, Iterator
from typing import Any


def size(value: object) -> int:
    if isinstance(value, str | bytes):
        return len(value)
    if isinstance(value, dict):
        return size(list(value.values()))
    return len(value) + sum(map(size, value)) if isinstance(value, list | tuple) else 1


def widths(format_spec: str) -> int:
    return sum(map(int, re.findall("[0-9]+", format_spec)))


def _count(_subject: object, *arguments: object, **named: object) -> int:
    return sum(abs(each) for each in (*arguments, *named.values()) if isinstance(each, int))


def _indented(text: object, width: object = 4, *_: object, **__: object) -> int:
    return (str(text).count("\n") + 1) * (width if isinstance(width, int) else size(width))


def _replaced(text: object, old: object, new: object, count: int | None = None) -> int:
    found = str(text).count(str(old))
    return (found if count is None or count < 0 else min(found, count)) * (len(str(new)) - len(str(old)))


def _formatted(text: object, *arguments: Any, **_: object) -> int:
    """The widths and precisions of `%`, where a star takes one from the arguments."""
    values: Iterator[Any] = iter(arguments)
    total = 0
    for spec, kind in re.findall(r"%(?:\([^)]*\))?([-+ #0-9.*]*)(.)", str(text)):
        total += widths(spec) + _count(None, *(next(values, 0) for _ in range(spec.count("*"))))
        if kind != "%":
            next(values, None)
    return total


def of_operator(operator: str, left: Any, right: Any) -> int:
    if operator == "%":
        return _formatted(left, *(right if isinstance(right, tuple) else [right])) if isinstance(left, str) else 0
    if operator == "*":
        sequence, times = (right, left) if isinstance(left, int) else (left, right)
        repeats = isinstance(sequence, str | bytes | list | tuple) and isinstance(times, int)
        return size(sequence) * times if repeats else 0
    return len(left) + len(right) if isinstance(left, str | list | tuple) and isinstance(right, type(left)) else 0


def bits(operator: str, left: object, right: object) -> int:
    """Of a product or a power of whole numbers."""
    if not (isinstance(left, int) and isinstance(right, int)):
        return 0
    if operator == "**":
        return (left.bit_length() - 1) * right if left else 0
    return left.bit_length() + right.bit_length() if operator == "*" else 0


# Filters and the methods of strings, by name. Each takes the arguments of what it judges.
OF_CALL: dict[str, Callable[..., int]] = {
    **dict.fromkeys(["center", "ljust", "rjust", "zfill"], _count),
    "expandtabs": lambda text, tabsize=8: str(text).count("\t") * tabsize,
    "format": _formatted,
    "indent": _indented,
    "join": lambda text, items: len(text) * len(items) if hasattr(items, "__len__") else 0,
    "replace": _replaced,
    "tojson": lambda value, indent=None: (str(value).count(",") + 1) * indent if isinstance(indent, int) else 0,
}
