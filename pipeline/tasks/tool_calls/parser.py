"""Parses the tool calls that a model wrote, in any known format, into names and JSON arguments."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from pipeline.errors import RowError, first_line
from pipeline.prompts.chat.tools import TOOL_NAME
from pipeline.tasks.constraints.schema.keywords import constants_of
from pipeline.tasks.tool_calls.formats import RECIPIENT_CALL, CallFormat, layout_pattern

Schemas = Mapping[str, dict[str, Any]]  # the schema of each tool's arguments, by the tool's name
Calls = Iterator[tuple[Any, Any]]  # a name and arguments, as the model wrote them

_PARSE_ERRORS = (ValueError, SyntaxError, TypeError, LookupError, RecursionError, MemoryError)
_JSON_TYPES = {type(None): {"null"}, bool: {"boolean"}, int: {"integer", "number"}, float: {"number"}}
_JSON_TYPES |= {list: {"array"}, dict: {"object"}, str: {"string"}}
_decode = json.JSONDecoder(strict=False).raw_decode
_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False).encode


def parse_calls(format: CallFormat, block: str, schemas: Schemas) -> list[dict[str, str]]:
    """The name and the JSON arguments of each call in a block. Raises `RowError`."""
    try:
        calls = list(_PARSERS[format.syntax](format, block.strip(), schemas))
        if not calls or not all(isinstance(name, str) and isinstance(given, dict) for name, given in calls):
            raise ValueError("it has no name and arguments")
        parsed = [{"name": name, "arguments": _encode(given)} for name, given in calls]
        _encode(parsed).encode()  # raises for half of a surrogate pair, which Arrow cannot hold
    except _PARSE_ERRORS as error:
        raise RowError(f"a tool call cannot be read: {first_line(error):.200}") from None
    return parsed


def alternatives(schema: Any, root: dict[str, Any], level: int = 0) -> list[dict[str, Any]]:
    """The branches of a schema, found by following its unions and its references to definitions."""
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
    """The JSON types that a branch allows. Empty if it does not say."""
    if isinstance(constants := constants_of(branch), list):
        return {name for constant in constants for name in _JSON_TYPES[type(constant)]}
    named = branch.get("type", [])
    return set(map(str, named)) if isinstance(named, list) else {str(named)}


def needs_quotes(branch: dict[str, Any]) -> bool:
    """Whether a forced call writes this string as JSON, since only the JSON grammar can enforce its schema."""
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
    head = re.compile(rf"({TOOL_NAME})[^{{]*?<\|message\|>\s*" if format is RECIPIENT_CALL else before)
    at = 0
    while match := head.search(block, at):
        arguments, at = _decode(block, match.end())
        yield match[1], arguments


def _bare_keys(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    """Parse arguments that are JSON except for unquoted keys, and a special token in place of quotes."""

    def as_json(match: re.Match[str]) -> str:
        if match[3]:  # templates print a null as Python does
            return "null"
        bare = match[1] if match[2] is None else match[2].strip()
        return match[0] if bare is None else json.dumps(bare)

    if match := re.match(rf"call:({TOOL_NAME})\s*(?=\{{)", block):
        piece = r'<\|"\|>(.*?)<\|"\|>|"(?:[^"\\]|\\.)*"|(?<=[{,])([^{}\[\],:"<]+)(?=:)|(None)'
        yield match[1], _decode(re.sub(piece, as_json, block[match.end() :], flags=re.DOTALL))[0]


def _tags(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    end = r"\Z" if format.call.endswith("ARGUMENTS") else ""
    for call in re.finditer(layout_pattern(format.call) + end, block, re.DOTALL):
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
    """Convert an argument's bare text by the tool's schema, since `7` could be a number or a string."""
    objects = [branch for branch in alternatives(root, root) if isinstance(branch.get("properties", {}), dict)]
    schemas = [branch.get("properties", {}).get(key, branch.get("additionalProperties")) for branch in objects]
    branches = [branch for schema in schemas for branch in alternatives(schema, root)]
    with suppress(*_PARSE_ERRORS):
        value = _literal(text)
        if isinstance(value, str):
            return value if any(map(needs_quotes, branches)) else text
        if any(_admits(branch, value) for branch in branches) or not any(_admits(branch, text) for branch in branches):
            return value
    return text


def _admits(branch: dict[str, Any], value: Any) -> bool:
    """Whether the branch's constants or type allow the value. The rest of the schema is checked later."""
    if isinstance(constants := constants_of(branch), list):
        return value in constants
    return not types_of(branch) or not types_of(branch).isdisjoint(_JSON_TYPES[type(value)])


def _python(format: CallFormat, block: str, schemas: Schemas) -> Calls:
    while call := re.match(rf"[\s,\[]*({TOOL_NAME})\(", block):
        arguments, rest = {}, block[call.end() :]
        while key := re.match(r"[\s,]*([^=(),]+?)\s*=\s*", rest):
            arguments[key[1]], rest = _leading_literal(rest[key.end() :])
        if not (end := re.match(r"[\s,]*\)", rest)):
            raise ValueError(f"{rest!r:.60} is not a named argument")
        yield call[1], arguments
        block = rest[end.end() :]


def _leading_literal(text: str) -> tuple[Any, str]:
    """The value that `text` starts with, and the rest."""
    with suppress(ValueError):
        value, end = _decode(text)
        return value, text[end:]
    for stop in re.finditer(r"[,)]", text):
        with suppress(*_PARSE_ERRORS):
            return _literal(text[: stop.start()]), text[stop.start() :]
    raise ValueError(f"{text!r:.60} is not a value")


def _literal(text: str) -> Any:
    """Parse JSON, or else a Python literal. Nothing is executed."""
    with suppress(ValueError):
        return json.loads(text)
    return ast.literal_eval(text.strip())


_PARSERS = {"object": _objects, "json": _named_json, "bare_keys": _bare_keys, "tags": _tags, "python": _python}
