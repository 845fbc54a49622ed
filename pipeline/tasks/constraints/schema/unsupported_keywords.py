"""Removes the keywords that llguidance lacks, and replaces them with supported ones as far as possible.

Every answer is validated afterwards, so these changes need only make a valid answer likely and possible.
"""

import re
from collections.abc import Iterator
from typing import Any

from pipeline.tasks.constraints.schema import keywords
from pipeline.tasks.constraints.schema.diagnostics import Diagnostics
from pipeline.tasks.constraints.schema.keywords import Schema, constants_of, definition_name, with_subschemas

_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf", "contains", "if", "then", "else", *keywords.DEPENDENCIES}
_ABOUT_KEYS = {"properties", "patternProperties", "required"}
_UUID = "^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$"


def replace_unsupported(normalized: dict[str, Any], diagnostics: Diagnostics) -> None:
    """Edit a normalised schema in place."""
    definitions = normalized["$defs"]
    definitions |= {name: _false_if_never(schema) for name, schema in definitions.items()}
    for schema in keywords.walk(normalized):
        schema |= with_subschemas(schema, _false_if_never)
        for keyword, same in keywords.UNEVALUATED.items():
            if keyword in schema and _APPLICATORS.isdisjoint(schema):
                schema.setdefault(same, schema.pop(keyword))
        _list_conditional_keys(schema, definitions)
        if "propertyNames" in schema and _ABOUT_KEYS.isdisjoint(schema):
            _enforce_names(schema, definitions)

        conditions = list(filter(_is_only_checked, schema.get("allOf", ())))
        for part in (*conditions, schema):
            for key in (key for key in part if key in keywords.CHECKED):
                diagnostics.check_afterwards(key, diagnostics.where(part))
        for key in keywords.CHECKED:
            schema.pop(key, None)
        if conditions:  # left in, they would make this an intersection, which is neither closed nor a struct
            schema["allOf"] = [branch for branch in schema["allOf"] if not _is_only_checked(branch)]
            if not schema["allOf"]:
                del schema["allOf"]


def _false_if_never(schema: Schema) -> Schema:
    """Zod writes an absent value as `{"not": {}}`."""
    return False if schema and schema.get("not") == {} else schema


def _is_only_checked(schema: Schema) -> bool:
    return bool(schema) and all(key in keywords.CHECKED for key in schema)


def _list_conditional_keys(schema: dict[str, Any], definitions: dict[str, Schema]) -> None:
    """Add the keys that a condition may ask for to `properties`, since a closed object can have no others."""
    if not schema.get("properties") or "additionalProperties" in schema or "patternProperties" in schema:
        return
    offers: dict[str, list[Schema]] = {}
    for part in _conditional_parts(schema, definitions):
        for name, subschema in (dict.fromkeys(part.get("required", ())) | part.get("properties", {})).items():
            offers.setdefault(name, []).append(subschema)
    for name, offered in offers.items():
        if name not in schema["properties"]:
            typed = [subschema for subschema in offered if subschema]
            # By reference, as an offer may contain this very schema.
            schema["properties"][name] = keywords.define({"anyOf": typed}, definitions) if typed else {}


def _conditional_parts(schema: dict[str, Any], definitions: dict[str, Schema]) -> Iterator[dict[str, Any]]:
    pending = [*_consequences(schema), *filter(_is_only_checked, schema.get("allOf", ()))]
    seen: set[int] = set()
    for part in pending:  # the list grows as the loop runs
        if part and id(part) not in seen:
            seen.add(id(part))
            yield part
            pending += [*_consequences(part), *part.get("allOf", ()), *part.get("anyOf", ()), *part.get("oneOf", ())]
            if "$ref" in part:
                pending.append(definitions[definition_name(part)])


def _consequences(schema: dict[str, Any]) -> list[Schema]:
    dependent = [need for key in keywords.DEPENDENCIES for need in schema.get(key, {}).values()]
    return [schema.get("then"), schema.get("else"), *dependent]


def _enforce_names(schema: dict[str, Any], definitions: dict[str, Schema]) -> None:
    """Enforce `propertyNames` through `patternProperties`. Using `properties` would fix the order of the keys."""
    names = schema["propertyNames"] or {}
    if "$ref" in names:
        names = definitions[definition_name(names)] or {}
    if constants := constants_of(names):
        spelled = [re.sub(r"[\\^$.|?*+()\[\]{}]", r"\\\g<0>", str(name)) for name in constants]
        pattern = f"^(?:{'|'.join(spelled)})$"
        schema.setdefault("maxProperties", len(constants))  # or a model may repeat them for ever
        del schema["propertyNames"]
    elif "pattern" in names or names.get("format") == "uuid":
        pattern = names.get("pattern", _UUID)
    elif "minLength" in names or "maxLength" in names:
        pattern = f"^(?s:.){{{names.get('minLength', 0)},{names.get('maxLength', '')}}}$"
    else:
        return
    schema |= {"patternProperties": {pattern: schema.get("additionalProperties", {})}, "additionalProperties": False}
