"""Loosens a normalised schema that llguidance rejects, until it compiles. The validator checks what is removed."""

from collections.abc import Callable
from typing import Any

import regex

from pipeline.tasks.constraints.schema import keywords
from pipeline.tasks.constraints.schema.diagnostics import Diagnostics
from pipeline.tasks.constraints.schema.keywords import Schema, definition_name, subschemas, walk, with_subschemas
from pipeline.tasks.constraints.schema.loading import Unenforceable

CompileError = Callable[[dict[str, Any]], str | None]  # llguidance's error for a schema, if it has one
MAX_INLINED = 4  # references that lead to one another

# llguidance enforces these with some values, or beside some keywords, and not otherwise.
_FRAGILE = ("minProperties", "maxProperties", "patternProperties", "multipleOf", "maxItems", "maxLength", "pattern")
# An escape, a character class, or a group with all that is nested in it.
_PIECE = regex.compile(r"(?s)\\.|\[(?:\\.|[^\]\\])*+\]|\((?:(?R)|[^()\[\\])*+\)")


def relax(normalized: dict[str, Any], diagnostics: Diagnostics, compile_error: CompileError) -> None:
    """Edit the schema in place. Raises `Unenforceable`, which names the place, if no loosening helps."""
    definitions = normalized["$defs"]
    to_false = [keywords.DEFS_PREFIX + name for name, definition in definitions.items() if definition is False]
    for schema in walk(normalized):
        # llguidance skips an optional `false`, but not a reference to one.
        schema |= with_subschemas(schema, lambda part: False if part and part.get("$ref") in to_false else part)
        _relax_alone(schema, diagnostics, compile_error)
    if "circular references" in (compile_error(normalized) or ""):
        _inline_intersections(normalized, diagnostics)
    # What is left fails only in combination, as in the branches of an `allOf`.
    while cause := compile_error(normalized):
        culprit = _culprit(normalized, cause, compile_error)
        beneath = list(walk(culprit | {"$defs": definitions}))[1:]
        holders = [(key, schema) for key in _FRAGILE for schema in (culprit, *beneath) if key in schema]
        if not holders or _is_unsatisfiable(cause):
            raise Unenforceable(f"cannot be enforced at {diagnostics.where(culprit)}: {cause}")
        for key, schema in holders:
            if key == holders[0][0] and key in schema:
                diagnostics.check_afterwards(key, diagnostics.where(schema))
                _remove(schema, key)


def _relax_alone(schema: dict[str, Any], diagnostics: Diagnostics, compile_error: CompileError) -> None:
    """Remove the keywords that fail to compile in this schema alone, whatever its subschemas are."""
    untried = [key for key in schema if key in (*keywords.BOUNDS, *_FRAGILE)]

    def fails(without: list[str]) -> bool:
        own = {key: value for key, value in schema.items() if key not in ("$ref", *keywords.BRANCHES, *without)}
        cause = compile_error(with_subschemas(own, lambda part: False if part is False else {}) | {"$defs": {}})
        return cause is not None and not _is_unsatisfiable(cause)

    if not untried or not fails([]) or fails(untried):
        return
    while untried:
        key = untried.pop(0)
        if fails(untried):
            diagnostics.check_afterwards(key, diagnostics.where(schema))
            if key == "pattern":
                schema[key] = _widened(schema[key])
            if fails(untried):
                _remove(schema, key)


def _remove(schema: dict[str, Any], key: str) -> None:
    """Remove a keyword, and keep allowing the keys that it allowed or required."""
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


def _inline_intersections(normalized: dict[str, Any], diagnostics: Diagnostics) -> None:
    """Inline each `$ref` that has other keywords beside it: llguidance cannot intersect those with a recursive one.

    Each such schema first becomes a definition, since the target may contain it.
    """
    definitions, moved = normalized["$defs"], []
    for schema in list(walk(normalized))[1:]:
        if _has_reference(schema) and (len(schema) > 1 or len(schema.get("allOf", ())) > 1):
            if len(schema) == 2 and "type" in schema and "allOf" not in schema:  # it usually repeats the target's
                del schema["type"]
                continue
            reference = keywords.define(dict(schema), definitions)
            moved.append((definition_name(reference), diagnostics.where(schema)))
            schema.clear()
            schema |= reference
    inlined = {name: _inlined(definitions[name], definitions, MAX_INLINED) for name, _ in moved}
    for name, at in moved:
        definitions[name] = inlined[name]
        diagnostics.place(inlined[name], at)


def _has_reference(schema: Schema) -> bool:
    branches = [branch for key in keywords.BRANCHES for branch in (schema or {}).get(key, ())]
    return bool(schema) and ("$ref" in schema or any(map(_has_reference, branches)))


def _inlined(schema: Schema, definitions: dict[str, Schema], depth_left: int) -> Schema:
    if not schema:
        return schema
    inlined = dict(schema)
    for key in keywords.BRANCHES:
        if key in schema:
            inlined[key] = [_inlined(branch, definitions, depth_left) for branch in schema[key]]
    if "$ref" in schema and depth_left:
        del inlined["$ref"]
        target = _inlined(definitions[definition_name(schema)], definitions, depth_left - 1)
        inlined["allOf"] = [target, *inlined.get("allOf", ())]
    return inlined


def _culprit(normalized: dict[str, Any], cause: str, compile_error: CompileError) -> dict[str, Any]:
    """A schema that fails while none directly beneath it does. Required properties are suspected first."""
    definitions, culprit, seen = normalized["$defs"], normalized, set()

    def fails_alike(schema: dict[str, Any]) -> bool:
        own_cause = compile_error(schema | {"$defs": definitions})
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
