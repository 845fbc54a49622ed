"""Keeps a model to the keys that a schema lists, unless the schema speaks of others.

JSON Schema allows any further key by default. A struct has no place for one, and small models invent them without end.
Closing only narrows a schema, so every answer is still valid under the original.
"""

from typing import Any

from pipeline.tasks.constraints.schema.keywords import (
    DEFINED,
    NAMED_SCHEMAS,
    ONE_SCHEMA,
    Schema,
    definition_name,
    with_subschemas,
)

_OF_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
_OF_CONTENT = {*ONE_SCHEMA, *NAMED_SCHEMAS, *_OF_OTHER_KEYS, "prefixItems", "required"}


def closed_schema(plain: dict[str, Any]) -> dict[str, Any]:
    """Each definition gains a closed twin. The open one remains for schemas that add keys to it."""
    twins = {f"{name}-closed": _closed(schema) for name, schema in plain["$defs"].items()}
    root = {key: value for key, value in plain.items() if key != "$defs"}
    return {**_closed(root), "$defs": plain["$defs"] | twins}


def _closed(schema: Schema) -> Schema:
    if not schema or _is_intersection(schema):
        return schema
    closed = with_subschemas(schema, _closed)
    if "patternProperties" in schema:  # a key may fall under both, so these stay open
        closed |= {key: schema[key] for key in NAMED_SCHEMAS if key in schema}
    if "$ref" in schema:
        closed["$ref"] = f"{DEFINED}{definition_name(schema)}-closed"
    if listed := schema.get("properties"):
        closed.setdefault("type", "object")
        if _OF_OTHER_KEYS.isdisjoint(schema) and all(name in listed for name in schema.get("required", ())):
            closed["additionalProperties"] = False
    return closed


def _is_intersection(schema: dict[str, Any]) -> bool:
    """Then one part may need a key that another does not list."""
    parts = sum(key in schema for key in ("$ref", "anyOf", "oneOf", "enum", "const")) + len(schema.get("allOf", ()))
    return parts + (not _OF_CONTENT.isdisjoint(schema)) > 1
