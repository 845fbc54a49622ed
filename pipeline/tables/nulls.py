"""Recognises null cells, and removes the nulls that stand for absent keys in nested cells."""

from collections.abc import Container
from typing import Any


def is_null(cell: object) -> bool:
    return cell is None or cell != cell  # pandas writes a null as NaN


def without_nulls(value: Any, verbatim: Container[str] = ()) -> Any:
    """The value without its null entries. OpenAI takes null for an absent key, and Arrow pads structs with nulls.

    What a key in `verbatim` holds keeps its nulls, and so do a JSON Schema's `const` and `enum`.
    """
    if isinstance(value, list):
        return [without_nulls(item, verbatim) for item in value]
    if not isinstance(value, dict):
        return value
    kept = {
        key: item if key in verbatim or key in ("const", "enum") else without_nulls(item, verbatim)
        for key, item in value.items()
        if item is not None
    }
    is_null_constant = "const" in value and kept.keys() <= {"title", "description"}  # of a schema
    return kept | {"const": None} if is_null_constant else kept
