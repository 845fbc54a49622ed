"""Checks a composed config against the options' types, and turns pydantic's errors into plain messages."""

from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from pydantic import TypeAdapter, ValidationError

from pipeline.core.options import Options, OutputOptions
from pipeline.errors import Refusal, suggestion

_ADAPTER = TypeAdapter(Options)


def option_keys() -> list[str]:
    defaults = asdict(Options())
    nested = [f"{group}.{key}" for group, keys in defaults.items() if isinstance(keys, dict) for key in keys]
    return nested + [key for key, value in defaults.items() if not isinstance(value, dict)]


def check_key(key: str, groups: Iterable[str] = ()) -> None:
    if key not in option_keys() and not key.startswith("dag."):
        raise Refusal(_unknown(key, groups))


def validate(values: dict[str, Any]) -> Options:
    try:
        return _ADAPTER.validate_python(values)
    except ValidationError as error:
        raise Refusal("\n".join(map(_describe, error.errors()))) from None


def check_output(output: OutputOptions) -> None:
    """Refuse output options that do not go together."""
    for key in ("retry_failed", "update"):
        if output.overwrite and getattr(output, key):
            raise Refusal(f"output.overwrite=true runs every row again, so output.{key} has no effect. Give one.")
    if output.update and not output.path:
        raise Refusal(
            "output.update=true needs output.path, since the default folder is named after the dataset's hash."
        )


def _unknown(key: str, groups: Iterable[str] = ()) -> str:
    keys = [*option_keys(), *(group for group in groups if group != "hydra")]
    same_name = [known for known in keys if known.endswith("." + key.rpartition(".")[2])]
    if len(same_name) in (1, 2):
        return f"{key} is not an option. Did you mean {' or '.join(map(repr, same_name))}?"
    return f"{key} is not an option.{suggestion(key, keys) or ' See docs/options.md.'}"


def _describe(problem: Any) -> str:
    key = ".".join(part for part in problem["loc"] if isinstance(part, str))
    if problem["type"] == "unexpected_keyword_argument":
        return _unknown(key)
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ").removeprefix("String ")
    return f"{key} {message}, but is {problem['input']!r}."
