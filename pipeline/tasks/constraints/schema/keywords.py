"""JSON Schema's keywords, grouped by what they hold and by whether a grammar can enforce them, and schema walks."""

from collections.abc import Callable, Iterator
from typing import Any

Schema = Any  # a dict, or False
DEFS_PREFIX = "#/$defs/"

ONE_SCHEMA = ("items", "additionalProperties")
BRANCHES = ("anyOf", "oneOf", "allOf")
LISTED_SCHEMAS = ("prefixItems", *BRANCHES)
NAMED_SCHEMAS = ("properties", "patternProperties")
BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")
COUNTS = ("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties")

# The keywords that the grammar enforces, and then those that are only checked, each with the type of its value.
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


def constants_of(schema: dict[str, Any]) -> Any:
    """The values that `const` or `enum` allows, or None if the schema has neither."""
    return [schema["const"]] if "const" in schema else schema.get("enum")


def definition_name(schema: Schema) -> str:
    return str(schema["$ref"].removeprefix(DEFS_PREFIX))


def define(schema: Schema, definitions: dict[str, Schema]) -> dict[str, Any]:
    """Add a definition, and return a reference to it."""
    name = str(len(definitions))
    definitions[name] = schema
    return {"$ref": f"{DEFS_PREFIX}{name}"}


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
    """The schemas directly under a normalised one, and the target of its `$ref`, except `{}` and `false`."""
    found: list[Schema] = [definitions[definition_name(schema)]] if "$ref" in schema else []
    with_subschemas(schema, found.append)
    return [subschema for subschema in found if subschema]


def walk(normalized: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield every schema that a normalised root leads to, once. The caller may edit one before the walk descends."""
    pending, seen = [normalized], {}
    while pending:
        schema = pending.pop()
        if id(schema) not in seen:
            seen[id(schema)] = schema  # kept alive, so that no other gets its id
            yield schema
            pending += reversed(subschemas(schema, normalized["$defs"]))
