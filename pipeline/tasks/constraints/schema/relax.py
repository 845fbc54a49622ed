"""Loosens a plain schema that llguidance rejects, until it compiles. The validator upholds what is taken out."""

from collections.abc import Callable
from typing import Any

import regex

from pipeline.tasks.constraints.schema.diagnostics import Notes
from pipeline.tasks.constraints.schema.keywords import (
    BOUNDS,
    BRANCHES,
    Schema,
    define,
    definition_name,
    subschemas,
    walk,
    with_subschemas,
)
from pipeline.tasks.constraints.schema.source import Unenforceable

Complaint = Callable[[dict[str, Any]], str | None]  # what llguidance says against a plain schema
MOST_INLINED = 4  # references in a row

# llguidance enforces these with some values, or beside some keywords, and not otherwise.
_FRAGILE = ("minProperties", "maxProperties", "patternProperties", "multipleOf", "maxItems", "maxLength", "pattern")
# An escape, a character class, or a group with all that is nested in it.
_PIECE = regex.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*+\]|\((?:(?R)|[^()\[\\])*+\)")


def relax(plain: dict[str, Any], notes: Notes, complaint: Complaint) -> None:
    """Changes `plain` in place. Raises `Unenforceable`, with the place, if that does not help."""
    definitions = plain["$defs"]
    for schema in walk(plain):
        # llguidance passes over an optional `false`, but not over a reference to one.
        schema |= with_subschemas(schema, lambda part: False if _refers_to_false(part, definitions) else part)
        _relax_alone(schema, notes, complaint)
    if "circular references" in (complaint(plain) or ""):
        _inline_intersections(plain, notes)
    # What is left fails only in company, as in the branches of an `allOf`.
    while cause := complaint(plain):
        culprit = _culprit(plain, cause, complaint)
        beneath = list(walk(culprit | {"$defs": definitions}))[1:]
        holders = [(key, schema) for key in _FRAGILE for schema in (culprit, *beneath) if key in schema]
        if not holders or _is_unsatisfiable(cause):
            raise Unenforceable(f"cannot be enforced at {notes.where(culprit)}: {cause}")
        for key, schema in holders:
            if key == holders[0][0] and key in schema:
                notes.check_afterwards(key, notes.where(schema))
                _remove(schema, key)


def _relax_alone(schema: dict[str, Any], notes: Notes, complaint: Complaint) -> None:
    """Take out the keywords that fail in this schema, whatever is beneath it."""
    untried = [key for key in schema if key in (*BOUNDS, *_FRAGILE)]

    def fails(without: list[str]) -> bool:
        own = {key: value for key, value in schema.items() if key not in ("$ref", *BRANCHES, *without)}
        cause = complaint(with_subschemas(own, lambda part: False if part is False else {}) | {"$defs": {}})
        return cause is not None and not _is_unsatisfiable(cause)

    if not untried or not fails([]) or fails(untried):
        return
    while untried:
        key = untried.pop(0)
        if fails(untried):
            notes.check_afterwards(key, notes.where(schema))
            if key == "pattern":
                schema[key] = _widened(schema[key])
            if fails(untried):
                _remove(schema, key)


def _remove(schema: dict[str, Any], key: str) -> None:
    """The keys that the keyword allowed, or asked for, stay possible."""
    value = schema.pop(key)
    if key == "patternProperties":
        schema["additionalProperties"] = {"anyOf": [*value.values(), schema.get("additionalProperties", False)]}
    elif key == "minProperties" and value > len(schema.get("properties", ())):
        schema.setdefault("additionalProperties", {})


def _widened(pattern: str) -> str:
    """A pattern that matches at least as much, and has no look-around, word boundary or backreference."""

    def widen(match: Any) -> str:
        piece: str = match[0]
        if piece.startswith(("(?=", "(?!", "(?<=", "(?<!", r"\b", r"\B")):
            return "(?:)"
        if piece in (r"\<", r"\>"):  # plain brackets in a schema, but the ends of a word to llguidance
            return piece[1]
        if regex.match(r"\\[1-9]", piece):
            return "(?s:.*)"
        return f"({_widened(piece[1:-1])})" if piece.startswith("(") else piece

    return str(_PIECE.sub(widen, pattern))


def _refers_to_false(schema: Schema, definitions: dict[str, Schema]) -> bool:
    return bool(schema) and "$ref" in schema and definitions[definition_name(schema)] is False


def _inline_intersections(plain: dict[str, Any], notes: Notes) -> None:
    """llguidance cannot intersect a recursive `$ref` with other keywords, but it can intersect the target.

    Each such schema first becomes a definition, since the target may contain it.
    """
    definitions, moved = plain["$defs"], []
    for schema in list(walk(plain))[1:]:
        if _has_reference(schema) and (len(schema) > 1 or len(schema.get("allOf", ())) > 1):
            if len(schema) == 2 and "type" in schema and "allOf" not in schema:  # it repeats the target's, as a rule
                del schema["type"]
                continue
            reference = define(dict(schema), definitions)
            moved.append((definition_name(reference), notes.where(schema)))
            schema.clear()
            schema |= reference
    inlined = {name: _inlined(definitions[name], definitions, MOST_INLINED) for name, _ in moved}
    for name, at in moved:
        definitions[name] = inlined[name]
        notes.place(inlined[name], at)


def _has_reference(schema: Schema) -> bool:
    branches = [branch for key in BRANCHES for branch in (schema or {}).get(key, ())]
    return bool(schema) and ("$ref" in schema or any(map(_has_reference, branches)))


def _inlined(schema: Schema, definitions: dict[str, Schema], most: int) -> Schema:
    if not schema:
        return schema
    inlined = dict(schema)
    for key in BRANCHES:
        if key in schema:
            inlined[key] = [_inlined(branch, definitions, most) for branch in schema[key]]
    if "$ref" in schema and most:
        del inlined["$ref"]
        target = _inlined(definitions[definition_name(schema)], definitions, most - 1)
        inlined["allOf"] = [target, *inlined.get("allOf", ())]
    return inlined


def _culprit(plain: dict[str, Any], cause: str, complaint: Complaint) -> dict[str, Any]:
    """A schema that fails while none directly beneath it does. Required properties are suspected first."""
    definitions, culprit, seen = plain["$defs"], plain, set()

    def fails_alike(schema: dict[str, Any]) -> bool:
        own_cause = complaint(schema | {"$defs": definitions})
        return own_cause is not None and _is_unsatisfiable(own_cause) == _is_unsatisfiable(cause)

    while True:
        seen.add(id(culprit))
        required = [culprit.get("properties", {}).get(name) for name in culprit.get("required", ())]
        suspects = [part for part in (*required, *subschemas(culprit, definitions)) if part and id(part) not in seen]
        if (deeper := next(filter(fails_alike, suspects), None)) is None:
            return culprit
        culprit = deeper


def _is_unsatisfiable(cause: str) -> bool:
    return "Unsatisfiable" in cause or "no text can satisfy" in cause
