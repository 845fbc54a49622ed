"""Reads the tool calls that a model wrote, in its own format, as names and JSON arguments."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pipeline.errors import RowError, first_line
from pipeline.prompts.tools import NAME
from pipeline.tasks.tool_calls.formats import HARMONY_CALL, CallFormat, layout_pattern, pieces

Schemas = Mapping[str, dict[str, Any]]  # of each tool's arguments, by its name
Calls = Iterator[tuple[Any, Any]]  # a name and arguments, as the model wrote them

_UNREADABLE = (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError)
_JSON_TYPES = {type(None): {"null"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}}
_JSON_TYPES |= {list: {"array"}, dict: {"object"}, str: {"string"}}
_decode = json.JSONDecoder(strict=False).raw_decode


def read_calls(format: CallFormat, block: str, schemas: Schemas) -> list[dict[str, str]]:
    """Raises `RowError`."""
    try:
        calls = list(_READERS[format.syntax](format, block.strip(), schemas))
        if not calls or not all(isinstance(name, str) and isinstance(given, dict) for name, given in calls):
            raise ValueError("it has no name and arguments")
        read = [
            {"name": name, "arguments": json.dumps(given, ensure_ascii=False, allow_nan=False)} for name, given in calls
        ]
        json.dumps(read, ensure_ascii=False).encode()  # half of a surrogate pair, which Arrow cannot hold
    except _UNREADABLE as error:
        raise RowError(f"a tool call cannot be read: {first_line(error):.200}") from None
    return read


def alternatives(schema: Any, root: dict[str, Any], level: int = 0) -> list[dict[str, Any]]:
    """The branches of a schema, through its unions and its references to definitions."""
    if not isinstance(schema, dict) or level > 8:
        return []
    if isinstance(reference := schema.get("$ref"), str):
        _, group, name = ["", "", *reference.split("/")][-3:]
        definitions = root.get(group)
        return alternatives(definitions.get(name), root, level + 1) if isinstance(definitions, dict) else []
    branches = schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf")
    if isinstance(branches, list) and "type" not in schema:
        return [found for branch in branches for found in alternatives(branch, root, level + 1)]
    return [schema]


def types_of(branch: dict[str, Any]) -> set[str]:
    """The JSON types that it admits. Empty if it does not say."""
    constants = [branch["const"]] if "const" in branch else branch.get("enum")
    if isinstance(constants, list):
        return {name for constant in constants for name in _JSON_TYPES[type(constant)]}
    named = branch.get("type", [])
    return set(map(str, named)) if isinstance(named, list) else {str(named)}


def needs_quotes(branch: dict[str, Any]) -> bool:
    """Whether a forced call writes this string as JSON, since only that grammar can hold it to its schema."""
    return "pattern" in branch or "format" in branch


def _objects(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    while block.startswith(("{", "[")):
        value, end = _decode(block)
        for call in value if isinstance(value, list) else [value]:
            if not isinstance(call, dict):
                raise ValueError("it is not a JSON object")
            arguments = call.get("arguments", call.get("parameters", {}))
            yield call.get("name"), json.loads(arguments) if isinstance(arguments, str) else arguments
        block = block[end:].lstrip(",; \n")
    if re.sub(r"<\|\w+\|>", "", block).strip():
        raise ValueError(f"{block!r:.60} is not JSON")


def _named_json(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    before = layout_pattern(format.call.partition("ARGUMENTS")[0]) + r"\s*"
    head = re.compile(rf"({NAME})[^{{]*?<\|message\|>\s*" if format is HARMONY_CALL else before)
    at = 0
    while match := head.search(block, at):
        arguments, at = _decode(block, match.end())
        yield match[1], arguments


def _gemma(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    """JSON, but for its bare keys and the token that quotes its strings."""

    def as_json(match: re.Match[str]) -> str:
        if match[3]:  # as its template prints a null
            return "null"
        bare = match[1] if match[2] is None else match[2].strip()
        return match[0] if bare is None else json.dumps(bare)

    if match := re.match(rf"call:({NAME})\s*(?=\{{)", block):
        piece = r'<\|"\|>(.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?<=[{,])([^{}\[\],:"<]+)(?=:)|(None)'
        yield match[1], _decode(re.sub(piece, as_json, block[match.end() :], flags=re.DOTALL))[0]


def _tags(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    is_closed = bool(pieces(format.call)[-1])
    for call in re.finditer(layout_pattern(format.call) + ("" if is_closed else r"\Z"), block, re.DOTALL):
        name, rest, arguments = call[1], call[2].strip(), {}
        while rest:
            as_text = re.match(layout_pattern(format.text_argument), rest, re.DOTALL)
            if not (match := as_text or re.match(layout_pattern(format.argument), rest, re.DOTALL)):
                raise ValueError(f"{rest!r:.60} is not an argument")
            key, text = match[1].strip(), match[2]
            if "\nVALUE\n" in format.argument:
                text = text.removeprefix("\n").removesuffix("\n")
            is_text = as_text and format.text_argument != format.argument
            arguments[key] = text if is_text else _typed(text, key, schemas.get(name, {}))
            rest = rest[match.end() :].lstrip()
        yield name, arguments


def _typed(text: str, key: str, root: dict[str, Any]) -> Any:
    """Bare text does not show its type, so the tool's schema decides: 7 may be a number or a string."""
    objects = [branch for branch in alternatives(root, root) if isinstance(branch.get("properties", {}), dict)]
    schemas = [branch.get("properties", {}).get(key, branch.get("additionalProperties")) for branch in objects]
    branches = [branch for schema in schemas for branch in alternatives(schema, root)]
    with suppress(*_UNREADABLE):
        value = _literal(text)
        if isinstance(value, str):
            return value if any(map(needs_quotes, branches)) else text
        if any(_admits(branch, value) for branch in branches) or not any(_admits(branch, text) for branch in branches):
            return value
    return text


def _admits(branch: dict[str, Any], value: Any) -> bool:
    """By its constants or its type. The schema's other demands are checked later."""
    constants = [branch["const"]] if "const" in branch else branch.get("enum")
    if isinstance(constants, list):
        return value in constants
    return not types_of(branch) or not types_of(branch).isdisjoint(_JSON_TYPES[type(value)])


def _python(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    rest = block
    while call := re.match(rf"[\s,\[]*({NAME})\(", rest):
        arguments, rest = {}, rest[call.end() :]
        while key := re.match(r"[\s,]*([^=(),]+?)\s*=\s*", rest):
            arguments[key[1]], rest = _leading_literal(rest[key.end() :])
        if not (end := re.match(r"[\s,]*\)", rest)):
            raise ValueError(f"{rest!r:.60} is not a named argument")
        yield call[1], arguments
        rest = rest[end.end() :]


def _leading_literal(text: str) -> tuple[Any, str]:
    """The value that `text` starts with, and the rest."""
    with suppress(ValueError):
        value, end = _decode(text)
        return value, text[end:]
    for stop in re.finditer(r"[,)]", text):
        with suppress(*_UNREADABLE):
            return _literal(text[: stop.start()]), text[stop.start() :]
    raise ValueError(f"{text!r:.60} is not a value")


def _literal(text: str) -> Any:
    """JSON, or its spelling in Python. Nothing is executed."""
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(text.strip())


_READERS = {"object": _objects, "json": _named_json, "gemma": _gemma, "tags": _tags, "python": _python}
