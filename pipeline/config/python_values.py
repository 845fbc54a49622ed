"""Options that are given as Python values. They bypass Hydra's grammar, so a user's text stays as it was written."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, PydanticUserError, TypeAdapter

from pipeline.config.arguments import PATH_KEYS, TEXT_KEYS, Argument
from pipeline.config.validate import check_key, option_keys
from pipeline.errors import Refusal, first_line


@dataclass(frozen=True)
class ValueArgument(Argument):
    """An argument whose value is the Python object `content`. A string is also in `value`, as it may name a preset."""

    content: Any

    @property
    def literal_kind(self) -> str:
        return "value"

    def literal(self) -> Any:
        return self.content


@dataclass(frozen=True)
class SchemaArgument(ValueArgument):
    """A schema that was given as a type, which may check more than its JSON schema says."""

    adapter: TypeAdapter[Any]


def arguments_for(key: object, value: object) -> Iterator[Argument]:
    """The arguments that set a key. A mapping given for a group of options sets each of its keys."""
    if not isinstance(key, str) or "=" in key or key.startswith(("+", "~")):
        raise Refusal(f"options has the key {key!r}. Each must be an option's name, as in {{'sampling.n': 2}}.")
    argument = Argument.parse(f"{key}=")
    if isinstance(value, Mapping) and _holds_options(argument):
        for name, item in value.items():
            yield from arguments_for(f"{key}.{name}", item)
        return
    if isinstance(value, os.PathLike) and argument.option in TEXT_KEYS:
        raise Refusal(f"{key} takes the text itself, and not a file. Give path.read_text().")
    if "." in key or key in option_keys():
        check_key(key)
    elif key not in PATH_KEYS:  # a config group, whose choices only Hydra knows
        yield replace(argument, value=str(_plain(key, value)))
        return
    if argument.option == "sampling.json_schema" and (isinstance(value, type) or get_origin(value)):
        yield _schema_argument(key, value)
        return
    content = _plain(key, value)
    if argument.option == "classify.choices" and isinstance(content, list):  # such as ratings, or True and False
        content = [str(choice) if isinstance(choice, int) else choice for choice in content]
    text = content if isinstance(content, str) and not isinstance(value, os.PathLike) else None
    yield ValueArgument("", key, text, content)


def _holds_options(argument: Argument) -> bool:
    is_node = argument.key == "dag" or argument.key.rpartition(".")[0] == "dag"
    return is_node or any(key.startswith(f"{argument.option}.") for key in option_keys())


def _schema_argument(key: str, schema: Any) -> SchemaArgument:
    """The argument for a schema given as a Pydantic class, or as any type that Pydantic can describe."""
    try:
        adapter = TypeAdapter(schema)
        content = getattr(schema, "model_json_schema", adapter.json_schema)()
    except PydanticUserError as error:
        raise Refusal(f"{schema} has no JSON schema: {first_line(error)}") from None
    return SchemaArgument("", key, None, _plain(key, content), adapter)


def _plain(key: str, value: Any) -> Any:
    """The value in JSON's own types."""
    if isinstance(value, Enum):
        return _plain(key, value.value)
    if get_origin(value) is Literal:
        return _plain(key, get_args(value))
    if isinstance(value, str | os.PathLike):
        Argument.parse(f"{key}={(text := str(os.fspath(value)))}")  # refuses what is not valid UTF-8
        return text
    if hasattr(value, "tolist"):  # NumPy's and pandas' arrays and numbers
        return _plain(key, value.tolist())
    if isinstance(value, int | float | None):
        return value
    if isinstance(value, Mapping) and all(isinstance(name, str) for name in value):
        return {name: _plain(key, item) for name, item in value.items()}
    if isinstance(value, set | frozenset):  # whose order differs from one process to the next
        return sorted((_plain(key, item) for item in value), key=str)
    if isinstance(value, Iterable) and not (isinstance(value, bytes | Mapping | BaseModel) or get_origin(value)):
        return [_plain(key, item) for item in value]
    raise Refusal(
        f"{key} cannot take this {type(value).__name__}. An option takes text, a number, a path, None, a list or a "
        "mapping with text keys, and a schema may be a class."
    )
