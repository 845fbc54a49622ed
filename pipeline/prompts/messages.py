"""Reads an OpenAI-style `messages` cell."""

import json
from collections.abc import Callable
from typing import Any

from pipeline.errors import RowError

Message = dict[str, Any]

MAX_DEPTH = 64
_TOO_DEEP = f"'messages' is nested deeper than the limit of {MAX_DEPTH} levels"


def read_messages(cell: object, show_part: Callable[[dict[str, Any]], str], joint: str) -> list[Message]:
    """Each content becomes one string. `show_part` gives the text for a part that is not text."""
    return [_read_message(message, show_part, joint) for message in parse_messages(cell)]


def parse_messages(cell: object) -> list[Any]:
    if isinstance(cell, str):  # as a CSV file has it
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise RowError(f"'messages' is not valid JSON: {error}") from None
        except RecursionError:
            raise RowError(_TOO_DEEP) from None
    if not cell or not isinstance(cell, list):
        raise RowError("'messages' must be a list of at least one {role, content}")
    level: list[Any] = [cell]
    for _ in range(MAX_DEPTH):
        inner = (item for each in level for item in (each.values() if isinstance(each, dict) else each))
        if not (level := [item for item in inner if isinstance(item, list | dict)]):
            return cell
    raise RowError(_TOO_DEEP)


def edit_contents(messages: list[Message], edit: Callable[[str], str]) -> list[Message]:
    """Of messages that `read_messages` takes. Roles, tool calls and media stay as they are."""

    def edited(content: Any) -> Any:
        if isinstance(content, list):
            return [part | {"text": edit(part["text"])} if _is_text(part) else part for part in content]
        return content and edit(content)

    return [message | {"content": edited(message.get("content"))} for message in messages]


def _read_message(message: object, show_part: Callable[[dict[str, Any]], str], joint: str) -> Message:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise RowError("a message has no role")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) for part in content):
            raise RowError("a message has a part that is not an object with a type")
        content = joint.join(part["text"] if _is_text(part) else show_part(part) for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise RowError("a message has no text content")
    # Arrow gives every message the keys of all, and chat templates ask whether a key is there.
    return {key: value for key, value in message.items() if value is not None} | {"content": content}


def _is_text(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str) and part.get("type") in (None, "text", "input_text", "output_text")
