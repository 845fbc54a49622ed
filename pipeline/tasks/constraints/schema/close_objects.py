"""Closes objects: adds `additionalProperties: false`, unless the schema says something about unlisted keys.

JSON Schema allows any further key by default. A struct has no place for one, and small models invent them without end.
Closing only narrows a schema, so every answer is still valid under the original.
"""

from typing import Any

from pipeline.tasks.constraints.schema import keywords
from pipeline.tasks.constraints.schema.keywords import Schema, definition_name, with_subschemas

_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}
_ABOUT_CONTENT = {*keywords.ONE_SCHEMA, *keywords.NAMED_SCHEMAS, *_ABOUT_OTHER_KEYS, "prefixItems", "required"}


def closed_schema(normalized: dict[str, Any]) -> dict[str, Any]:
    """Add a closed copy of each definition. The open one remains, for schemas that add keys to it."""
    closed = {f"{name}-closed": _closed(schema) for name, schema in normalized["$defs"].items()}
    root = {key: value for key, value in normalized.items() if key != "$defs"}
    return {**_closed(root), "$defs": normalized["$defs"] | closed}


def _closed(schema: Schema) -> Schema:
    if not schema or _is_intersection(schema):
        return schema
    closed = with_subschemas(schema, _closed)
    if "patternProperties" in schema:  # a key may fall under both, so these stay open
        closed |= {key: schema[key] for key in keywords.NAMED_SCHEMAS if key in schema}
    if "$ref" in schema:
        closed["$ref"] = f"{keywords.DEFS_PREFIX}{definition_name(schema)}-closed"
    if listed := schema.get("properties"):
        closed.setdefault("type", "object")
        if _ABOUT_OTHER_KEYS.isdisjoint(schema) and all(name in listed for name in schema.get("required", ())):
            closed["additionalProperties"] = False
    return closed


def _is_intersection(schema: dict[str, Any]) -> bool:
    """Whether a value must fit several parts at once. One part may then need a key that another does not list."""
    parts = sum(key in schema for key in ("$ref", "anyOf", "oneOf", "enum", "const")) + len(schema.get("allOf", ()))
    return parts + (not _ABOUT_CONTENT.isdisjoint(schema)) > 1
