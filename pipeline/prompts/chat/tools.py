"""The tools that a model may call, read from a file, a cell or a request."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pipeline.errors import Refusal, RowError, first_line, suggestion

MAX_BYTES = 2**20
TOOL_NAME = r"[\w.:/-]+"


@dataclass(frozen=True)
class Tools:
    """A list of tools. It is hashable, so that rows with the same tools share one compiled grammar."""

    text: str  # JSON: a list in the form of OpenAI's chat completions
    forced: tuple[str, ...] = ()  # if there are any, the answer must be a call of one of these tools

    @property
    def listed(self) -> list[Any]:
        return list(json.loads(self.text))

    @property
    def parameters(self) -> dict[str, dict[str, Any]]:
        """The JSON schema of each tool's arguments, by the tool's name."""
        schemas = {
            tool["function"]["name"]: tool["function"].get("parameters") or {"properties": {}} for tool in self.listed
        }
        for schema in schemas.values():
            if schema.get("properties") == {}:  # the usual way to say that a tool takes no arguments
                schema.setdefault("additionalProperties", False)
        return schemas

    def forcing(self, name: str | None, source: str) -> "Tools":
        """A copy that requires a call of the named tool, or with None, of any tool. Raises `RowError`."""
        names = tuple(self.parameters)
        if name is not None and name not in names:
            raise RowError(f"{source}: there is no tool named {name!r}.{suggestion(name, names)}".removesuffix("."))
        return Tools(self.text, names if name is None else (name,))


def read_tools(cell: Any, source: str) -> Tools | None:
    """Read a list of tools or its JSON text. None if the list is empty. Raises `RowError`, which names `source`."""
    try:
        listed = json.loads(cell) if isinstance(cell, str | bytes) else cell
        if not isinstance(listed, list):
            raise ValueError("it is not a list")
        tools = [_in_openai_form(tool, index) for index, tool in enumerate(listed)]
        if len({tool["function"]["name"] for tool in tools}) < len(tools):
            raise ValueError("two tools have the same name")
        text = json.dumps(tools, ensure_ascii=False, allow_nan=False)
        if len(text.encode()) > MAX_BYTES:
            raise ValueError("it is larger than 1 MiB")
    except (ValueError, TypeError, RecursionError) as error:
        raise RowError(f"{source} should be a JSON list of tools: {first_line(error)}") from None
    return Tools(text) if tools else None


def read_tools_option(option: str) -> Tools | None:
    """Read `prompt.tools`, which is a file's path or the JSON list itself. Raises `Refusal`."""
    try:
        if option.lstrip().startswith("["):
            return read_tools(option, "prompt.tools")
        with Path(option).expanduser().open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise Refusal(f"prompt.tools={option} is larger than 1 MiB.")
        return read_tools(content, f"prompt.tools={option}")
    except (OSError, RuntimeError) as error:  # the last is for an unknown ~user
        raise Refusal(f"Cannot read prompt.tools={option}: {error}") from None
    except RowError as error:
        raise Refusal(f"{error}.") from None


def _in_openai_form(tool: Any, index: int) -> dict[str, Any]:
    """Check one tool, and nest it under `function` if it is flat, as in the Responses API and many datasets."""
    if isinstance(tool, str):  # a list of JSON texts
        tool = json.loads(tool)
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise ValueError(f"item {index} is not a function, and no other kind of tool is supported")
    if "function" not in tool:
        tool = {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
    function = tool["function"]
    if not isinstance(function, dict) or not re.fullmatch(TOOL_NAME, str(function.get("name") or "")):
        raise ValueError(f"item {index} needs a name of letters, digits and _.:/-")
    for key in ("input_schema", "inputSchema"):  # Anthropic's and MCP's names
        if key in function and "parameters" not in function:
            function = {"parameters" if name == key else name: value for name, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function = function | {"parameters": json.loads(function["parameters"])}
    if not isinstance(function["name"], str) or not isinstance(function.get("parameters") or {}, dict):
        raise ValueError(f"item {index} needs a name that is text, and parameters that are a JSON schema")
    return dict(tool, function=function)
