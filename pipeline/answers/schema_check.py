"""Admits only what the grammar enforces, and restates a schema in a plain form.

The plain form has no annotations and no booleans but `false`, and each `$ref` names an entry of the root's `$defs`.
So llguidance, which skips keywords that it does not know, never meets one, nor a reference to anywhere else.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from pipeline.answers.schema_text import Unenforceable
from pipeline.errors import suggestion

Schema = Any  # a dict, or False
DEFINED = "#/$defs/"

ONE_SCHEMA = ("items", "additionalProperties")
LISTED_SCHEMAS = ("prefixItems", "anyOf", "oneOf", "allOf")
NAMED_SCHEMAS = ("properties", "patternProperties")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")
_KINDS: dict[str, Any] = {
    **dict.fromkeys(ONE_SCHEMA, dict | bool),
    **dict.fromkeys((*LISTED_SCHEMAS, "enum", "required"), list),
    **dict.fromkeys(NAMED_SCHEMAS, dict),
    **dict.fromkeys(_BOUNDS, int | float),
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    "type": str | list,
    "const": object,
}
_ANNOTATIONS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("discriminator", "$comment", "$schema", "$defs", "definitions"),
}
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")

MOST_LEVELS = 48
# llguidance follows references by recursion, and overflows the stack somewhere below 2,000 levels.
MOST_LEVELS_THROUGH_REFERENCES = 400


def plain_schema(schema: Any) -> dict[str, Any]:
    """Raises `Unenforceable`."""
    if not isinstance(schema, dict):
        raise Unenforceable('must be a JSON object, such as {"type": "string"}')
    plain = _Restater(schema).restated()
    _check_that_it_ends(plain["$defs"])
    return plain


def definition_name(schema: Schema) -> str:
    return str(schema["$ref"].removeprefix(DEFINED))


class _Restater:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root = root
        self._pointers = ["#"]  # each is defined under its index
        self._reference_level = 0  # the deepest, in the definition at hand

    def restated(self) -> dict[str, Any]:
        definitions, levels = {}, 0
        for index, pointer in enumerate(self._pointers):  # which grows meanwhile
            self._reference_level = 0
            definitions[str(index)] = self._restate(self._find(pointer), pointer, 1)
            levels += self._reference_level
            if levels > MOST_LEVELS_THROUGH_REFERENCES:
                raise Unenforceable("has too many definitions that use $ref in turn")
        return {"$ref": f"{DEFINED}0", "$defs": definitions}

    def _restate(self, schema: Any, at: str, level: int) -> Schema:
        if isinstance(schema, bool):
            return schema and {}
        if not isinstance(schema, dict):
            raise Unenforceable(f"has {schema!r:.40} at {at}, where a schema belongs")
        if level > MOST_LEVELS:
            raise Unenforceable(f"is nested more than {MOST_LEVELS} levels deep")
        plain = _enforced_keywords(schema, at)
        for key, value in plain.items():
            if key in ONE_SCHEMA:
                plain[key] = self._restate(value, f"{at}/{key}", level + 1)
            elif key in LISTED_SCHEMAS:
                plain[key] = [self._restate(each, f"{at}/{key}/{index}", level + 1) for index, each in enumerate(value)]
            elif key in NAMED_SCHEMAS:
                plain[key] = {name: self._restate(value[name], f"{at}/{key}/{name}", level + 1) for name in value}
            elif key == "$ref":
                self._reference_level = max(self._reference_level, level)
                self._pointers += [value] * (value not in self._pointers)
                plain[key] = f"{DEFINED}{self._pointers.index(value)}"
        return plain

    def _find(self, pointer: str) -> Any:
        start, *steps = unquote(pointer).split("/")
        if start != "#":
            raise Unenforceable(f"has the $ref {pointer!r}. Nothing is fetched: put its target under #/$defs")
        found: Any = self._root
        try:
            for step in steps:
                found = found[int(step) if isinstance(found, list) else step.replace("~1", "/").replace("~0", "~")]
        except (LookupError, TypeError, ValueError):
            raise Unenforceable(f"has the $ref {pointer!r}, which points to nothing") from None
        return found


def _enforced_keywords(schema: dict[str, Any], at: str) -> dict[str, Any]:
    kept = {key: value for key, value in schema.items() if not _asks_nothing(key, value, at)}
    if isinstance(kept.get("items"), list):  # a tuple, as drafts before 2020 write it
        kept["prefixItems"], kept["items"] = kept["items"], kept.pop("additionalItems", True)
    for key, value in kept.items():
        if problem := _problem(key, value, kept):
            raise Unenforceable(f"has {key!r} at {at}, which {problem}")

    # llguidance admits a whole number that is an exclusive bound when the range holds no other.
    low, high = kept.get("exclusiveMinimum", kept.get("minimum")), kept.get("exclusiveMaximum", kept.get("maximum"))
    if low is not None and high is not None and 0 < high - low < 1:
        for key, inwards in (("exclusiveMinimum", 1), ("exclusiveMaximum", -1)):
            if kept.get(key, 0.5) % 1 == 0:
                kept[key] += inwards * (high - low) / 10**6
    return kept


def _asks_nothing(key: str, value: Any, at: str) -> bool:
    is_extension = key.startswith("x-") and key != "x-guidance"
    return key in _ANNOTATIONS or is_extension or (key, at) == ("$id", "#") or (key == "uniqueItems" and value is False)


def _problem(key: str, value: Any, schema: dict[str, Any]) -> str | None:
    if key == "nullable":
        return 'is not JSON Schema. List the types, as in ["string", "null"]'
    if key not in _KINDS:
        return "cannot be enforced." + (suggestion(key, _KINDS) or " Remove it")
    if not isinstance(value, _KINDS[key]) or (key in _BOUNDS + _COUNTS and isinstance(value, bool)):
        return f"cannot be {value!r:.40}"
    if key in ("required", "type") and not all(isinstance(each, str) for each in value):
        return "must list names in quotes"
    if key == "format" and value not in _FORMATS:
        return f"cannot be enforced as {value!r}. The known formats are {', '.join(_FORMATS)}"
    if key in ("const", "enum", *_BOUNDS) and any(abs(number) > 2**53 for number in _numbers(value)):
        return "cannot be enforced exactly beyond 2**53"
    if key == "minProperties" and schema.get("additionalProperties") is not False:
        required = schema.get("required")
        if value > 1 + (len(required) if isinstance(required, list) else 0):
            return "cannot be enforced, as a model may repeat a key. List the keys as required"
    return None


def _numbers(value: Any) -> Iterator[float]:
    pending = [value]
    while pending:
        value = pending.pop()
        if isinstance(value, dict | list):
            pending += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float):
            yield value


def _check_that_it_ends(definitions: dict[str, Schema]) -> None:
    ending: set[str] = set()

    def can_end(schema: Schema) -> bool:
        if not schema:  # llguidance judges `false`
            return True
        needed = list(schema.get("allOf", ()))
        if schema.get("type", "object") == "object":
            needed += [schema.get("properties", {}).get(name) for name in schema.get("required", ())]
        if schema.get("type") == "array" and (least := max(schema.get("minItems", 0), 0)):
            needed += [*schema.get("prefixItems", ()), schema.get("items")][:least]
        return (
            ("$ref" not in schema or definition_name(schema) in ending)
            and all(map(can_end, needed))
            and all(any(map(can_end, schema[key])) for key in ("anyOf", "oneOf") if schema.get(key))
        )

    while found := {name for name, schema in definitions.items() if name not in ending and can_end(schema)}:
        ending |= found
    if "0" not in ending:
        raise Unenforceable("has a $ref that requires itself, so no answer could end. Make it optional or nullable")
