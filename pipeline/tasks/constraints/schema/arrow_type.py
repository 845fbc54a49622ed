"""Derives the Arrow type of the `parsed` column from a schema, and parses answers into values of that type."""

import json
import math
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from functools import partial
from itertools import count
from typing import Any

import pyarrow as pa

from pipeline.errors import RowError
from pipeline.tasks.constraints.schema.keywords import Schema, constants_of, definition_name

# A scalar's JSON Schema type, a list of the items' shape, a dict of the fields' shapes, or JSON for text kept as it is.
Shape = str | list["Shape"] | dict[str, "Shape"]
JSON = "json"

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_OF_CONSTANTS = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
# Past these, a part stays JSON text. Parquet readers limit nesting, and shared definitions can multiply without bound.
MAX_LEVELS, MAX_PARTS = 32, 10_000
_skip = json.JSONDecoder(parse_int=str, parse_float=str).raw_decode
_STRING_OR_GAP = re.compile(r'("(?:[^"\\]|\\.)*+")|[ \t\r\n]+')


def shape_of(normalized: dict[str, Any]) -> Shape:
    parts = count(1)

    def shape(schema: Schema, inside: tuple[str, ...], level: int) -> Shape:
        """`inside` names the definitions being visited, so that recursion ends as JSON text."""
        if schema is False:
            return "null"
        if next(parts) > MAX_PARTS or level > MAX_LEVELS:
            return JSON
        # A value satisfies all of a schema's keywords, so the first one that gives it a type will do.
        return next((found for found in by_keyword(schema, inside, level + 1) if found != JSON), JSON)

    def by_keyword(schema: dict[str, Any], inside: tuple[str, ...], level: int) -> Iterator[Shape]:
        nested = partial(shape, inside=inside, level=level)
        if kinds := schema.get("type"):
            yield _union(_of_type(kind, schema, nested) for kind in ([kinds] if isinstance(kinds, str) else kinds))
        if constants := constants_of(schema):
            yield _union(_OF_CONSTANTS.get(type(constant), JSON) for constant in constants)
        if "$ref" in schema and (name := definition_name(schema)) not in inside:
            yield shape(normalized["$defs"][name], (*inside, name), level)
        yield from (_union(map(nested, schema[key])) for key in ("anyOf", "oneOf") if key in schema)
        yield from map(nested, schema.get("allOf", ()))

    return shape(normalized, (), 0)


def arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct({name: arrow_type(field) for name, field in shape.items()})
    return pa.list_(arrow_type(shape[0])) if isinstance(shape, list) else _SCALARS.get(shape, pa.string())


def depth(shape: Shape) -> float:
    """How deeply objects and arrays can nest in a value of this shape. JSON text has no limit."""
    if isinstance(shape, str):
        return math.inf if shape == JSON else 0
    return 1 + max(map(depth, shape.values() if isinstance(shape, dict) else shape))


def parse(text: str, shape: Shape) -> Any:
    """Parse JSON that the grammar allowed, and that therefore has this shape. Raises `RowError`."""
    try:  # what stays JSON text loses the whitespace between its tokens, so that equal values group together
        return _read(_STRING_OR_GAP.sub(r"\1", text), 0, shape)[0]
    except RecursionError:
        raise RowError("the JSON is nested too deeply to parse") from None


def _of_type(kind: str, schema: dict[str, Any], nested: Callable[[Schema], Shape]) -> Shape:
    if kind == "array":
        items = [*schema.get("prefixItems", ()), schema.get("items", {})][: schema.get("maxItems")]
        return [_union(map(nested, items))]
    if kind != "object":
        return kind
    fields = schema.get("properties")
    if not fields or schema.get("additionalProperties") is not False or "patternProperties" in schema:
        return JSON
    # DuckDB ignores case, and takes a struct with an empty name for a tuple.
    if len({name.casefold() for name in fields if name and "\0" not in name}) < len(fields):
        return JSON
    return {name: nested(field) for name, field in fields.items()}


def _union(shapes: Iterable[Shape]) -> Shape:
    first, *others = [shape for shape in shapes if shape != "null"] or ["null"]
    if all(other == first for other in others):
        return first
    return "number" if all(shape in ("integer", "number") for shape in (first, *others)) else JSON


def _read(text: str, at: int, shape: Shape) -> tuple[Any, int]:
    """The value at `at`, and its end. JSON text is sliced out, as re-encoding would lose repeated keys and digits."""
    if text.startswith("null", at):
        return None, at + len("null")
    if isinstance(shape, str):
        value, end = _skip(text, at)
        if shape in ("integer", "number"):
            return _number(value, shape), end
        if shape == "string" and any("\ud800" <= letter <= "\udfff" for letter in value if not letter.isascii()):
            raise RowError("a string has half of a surrogate pair, which Arrow cannot hold")
        return text[at:end] if shape == JSON else value, end

    items, fields, at = [], {}, at + 1
    while text[at] not in "]}":
        at += text[at] == ","
        if isinstance(shape, list):
            item, at = _read(text, at, shape[0])
            items.append(item)
        else:
            name, colon = _skip(text, at)
            fields[name], at = _read(text, colon + 1, shape[name])
    return items if isinstance(shape, list) else fields, at + 1


def _number(literal: str, shape: str) -> int | float:
    rounded = float(literal)
    if shape == "integer":
        if math.isfinite(rounded) and -(2**63) <= (whole := int(Decimal(literal))) < 2**63:
            return whole
    elif literal.lstrip("-").isdigit():
        if Decimal(literal) == Decimal(rounded):
            return rounded
    # A fraction is rounded, as by every JSON reader, but not to infinity or to zero.
    elif math.isfinite(rounded) and (rounded or not literal.lower().partition("e")[0].strip("-0.")):
        return rounded
    raise RowError(
        f"{literal:.40} does not fit {'an int64' if shape == 'integer' else 'a float64'}; "
        "give it a minimum and a maximum in the schema, or make it a string"
    )
