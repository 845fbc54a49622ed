"""The tools that a model may call, read from a file, a cell or a request."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import Refusal, RowError, first_line, suggestion

MOST_BYTES = 2**20
NAME = r"[\w.:/-]+"


@dataclass(frozen=True)
class Tools:
    """Hashable, so that rows with the same tools share what is compiled for them."""

    text: str  # JSON: a list in the form of OpenAI's chat completions
    forced: tuple[str, ...] = ()  # the answer must be a call of one of these

    @property
    def listed(self) -> list[Any]:
        return list(json.loads(self.text))

    @property
    def parameters(self) -> dict[str, dict[str, Any]]:
        """The JSON schema of each tool's arguments, by its name."""
        schemas = {
            tool["function"]["name"]: tool["function"].get("parameters") or {"properties": {}} for tool in self.listed
        }
        for schema in schemas.values():
            if schema.get("properties") == {}:  # which is how people write that it takes no arguments
                schema.setdefault("additionalProperties", False)
        return schemas

    def forcing(self, name: str | None) -> "Tools":
        """With a call of this tool required, or with None, of any. Raises `RowError`."""
        names = tuple(self.parameters)
        if name is not None and name not in names:
            raise RowError(f"there is no tool named {name!r}.{suggestion(name, names)}".removesuffix("."))
        return Tools(self.text, names if name is None else (name,))


def read_tools(cell: Any, source: str) -> Tools | None:
    """From a list, or its JSON text. None if that is empty. Raises `RowError`, which names the `source`."""
    try:
        listed = json.loads(cell) if isinstance(cell, str | bytes) else cell
        if not isinstance(listed, list):
            raise ValueError("it is not a list")
        tools = [_checked(tool, index) for index, tool in enumerate(listed)]
        if len({tool["function"]["name"] for tool in tools}) < len(tools):
            raise ValueError("two tools have the same name")
        text = json.dumps(tools, ensure_ascii=False, allow_nan=False)
        if len(text.encode()) > MOST_BYTES:
            raise ValueError("it is larger than 1 MiB")
    except (ValueError, TypeError, RecursionError) as error:
        raise RowError(f"{source} should be a JSON list of tools: {first_line(error)}") from None
    return Tools(text) if tools else None


def read_tools_option(option: str) -> Tools | None:
    """`prompt.tools` is a file, or the list itself."""
    try:
        if option.lstrip().startswith("["):
            return read_tools(option, "prompt.tools")
        with Path(option).expanduser().open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise Refusal(f"prompt.tools={option} is larger than 1 MiB.")
        return read_tools(content, f"prompt.tools={option}")
    except OSError as error:
        raise Refusal(f"Cannot read prompt.tools={option}: {error}") from None
    except RowError as error:
        raise Refusal(f"{error}.") from None


def _checked(tool: Any, index: int) -> dict[str, Any]:
    """A tool may also be given flat, as the Responses API and many datasets have it."""
    if isinstance(tool, str):  # a list of JSON texts
        tool = json.loads(tool)
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise ValueError(f"item {index} is not a function, and no other kind of tool is supported")
    if "function" not in tool:
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    function = tool["function"]
    if not isinstance(function, dict) or not re.fullmatch(NAME, str(function.get("name") or "")):
        raise ValueError(f"item {index} needs a name of letters, digits and _.:/-")
    for key in ("input_schema", "inputSchema"):  # Anthropic's and MCP's names
        if key in function and "parameters" not in function:
            function = {"parameters" if name == key else name: value for name, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": json.loads(function["parameters"])}
    if not isinstance(function["name"], str) or not isinstance(function.get("parameters") or {}, dict):
        raise ValueError(f"item {index} needs a name that is text, and parameters that are a JSON schema")
    return dict(tool, function=function)
