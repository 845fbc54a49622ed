"""Reads a JSON schema from a file, an option or a cell, as compact JSON text."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from pipeline.errors import first_line

MAX_BYTES = 2**20


class Unenforceable(Exception):
    """A schema or a regex cannot be used. The message follows the name of its option or column."""


class _Yaml(yaml.SafeLoader):
    """Loads JSON's scalars only. Otherwise `[yes, no]` would be booleans, `1e3` text and `2024-01-01` a date."""

    yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012


for _kind, _pattern in {
    "null": "null|~|",
    "bool": "true|True|false|False",
    "int": "-?(0|[1-9][0-9]*)",
    "float": r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?",
    "merge": "<<",
}.items():
    _Yaml.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"(?:{_pattern})$"), None)


def read_schema(option: str) -> str:
    """The text of inline JSON or of a file. Never pass it a cell, since it opens any path that it is given."""
    if option.lstrip().startswith("{"):
        return option
    try:
        with Path(option).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        _check_size(len(data))
        if option.lower().endswith((".yaml", ".yml")):
            return schema_as_text(yaml.load(data, _Yaml))
        return schema_as_text(json.loads(data))
    except (OSError, ValueError, yaml.YAMLError, RuntimeError) as error:  # the last: deep nesting, or an unknown ~user
        raise Unenforceable(f"cannot be read from {option}: {' '.join(str(error).split())}") from None


def parse_schema(text: str) -> Any:
    _check_size(len(text))
    try:
        schema = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise Unenforceable(f"is not JSON: {first_line(error)}") from None
    schema_as_text(schema)  # Python reads more than JSON allows
    return schema


def schema_as_text(schema: Any) -> str:
    parts, size = [], 0
    try:
        # Piece by piece, since YAML's aliases can make a small file stand for a huge value.
        for part in json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode(schema):
            size += len(part.encode())
            _check_size(size)
            parts.append(part)
    except (ValueError, TypeError, RecursionError) as error:
        raise Unenforceable(f"is not JSON: {first_line(error)}") from None
    return "".join(parts)


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Unenforceable("is larger than 1 MiB")
