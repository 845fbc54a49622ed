"""JSON Schema's keywords, by what they hold and by who upholds them: the grammar, or only the validator."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = Any  # a dict, or False
DEFINED = "#/$defs/"

ONE_SCHEMA = ("items", "additionalProperties")
BRANCHES = ("anyOf", "oneOf", "allOf")
LISTED_SCHEMAS = ("prefixItems", *BRANCHES)
NAMED_SCHEMAS = ("properties", "patternProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

# Each keyword has the type of its value.
ENFORCED: dict[str, Any] = {
    **dict.fromkeys(ONE_SCHEMA, dict | bool),
    **dict.fromkeys((*LISTED_SCHEMAS, "enum", "required"), list),
    **dict.fromkeys(NAMED_SCHEMAS, dict),
    **dict.fromkeys((*BOUNDS, *COUNTS), int | float),
    **dict.fromkeys(("$ref", "pattern", "format"), str),
    "type": str | list,
    "const": object,
}
ONE_CHECKED_SCHEMA = ("not", "if", "then", "else", "contains", "propertyNames")
UNEVALUATED = {"unevaluatedProperties": "additionalProperties", "unevaluatedItems": "items"}
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
CHECKED: dict[str, Any] = {
    **dict.fromkeys((*ONE_CHECKED_SCHEMA, *UNEVALUATED), dict | bool),
    **dict.fromkeys(DEPENDENCIES, dict),
    **dict.fromkeys(("minContains", "maxContains"), int | float),
    "uniqueItems": bool,
}
ANNOTATIONS = {
    *("title", "description", "default", "example", "examples", "deprecated", "readOnly", "writeOnly"),
    *("discriminator", "$comment", "$schema", "$defs", "definitions", "$id", "$vocabulary"),
    *("$anchor", "$dynamicAnchor", "$recursiveAnchor"),
}
TYPES = ("string", "number", "integer", "boolean", "null", "object", "array")

FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HEX = "[0-9a-fA-F]"
# Pydantic's formats for a UUID of one version.
UUID_PATTERNS = {
    f"uuid{version}": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
    for version in range(1, 9)
}


def definition_name(schema: Schema) -> str:
    return str(schema["$ref"].removeprefix(DEFINED))


def define(schema: Schema, definitions: dict[str, Schema]) -> dict[str, Any]:
    """Add a definition, and return a reference to it."""
    name = str(len(definitions))
    definitions[name] = schema
    return {"$ref": f"{DEFINED}{name}"}


def with_subschemas(schema: dict[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """A copy in which `change` has replaced each schema directly under an enforced keyword."""
    changed = dict(schema)
    for key, value in schema.items():
        if key in ONE_SCHEMA:
            changed[key] = change(value)
        elif key in LISTED_SCHEMAS:
            changed[key] = [change(subschema) for subschema in value]
        elif key in NAMED_SCHEMAS:
            changed[key] = {name: change(subschema) for name, subschema in value.items()}
    return changed


def subschemas(schema: dict[str, Any], definitions: dict[str, Schema]) -> list[dict[str, Any]]:
    """Those directly under a plain schema, and the target of its `$ref`. Empty ones and `false` are left out."""
    found: list[Schema] = [definitions[definition_name(schema)]] if "$ref" in schema else []
    with_subschemas(schema, found.append)
    return [subschema for subschema in found if subschema]


def walk(plain: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Every schema that a plain root leads to, once. The caller may change each before the walk goes beneath it."""
    pending, seen = [plain], {}
    while pending:
        schema = pending.pop()
        if id(schema) not in seen:
            seen[id(schema)] = schema  # kept alive, so that no other gets its id
            yield schema
            pending += reversed(subschemas(schema, plain["$defs"]))
