"""Reads a cell that holds a conversation, in OpenAI's form or in ShareGPT's, as a list of messages."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from pipeline.errors import RowError

Message = dict[str, Any]

MAX_DEPTH = 64
SPEAKER_KEYS, TEXT_KEYS = ("role", "from", "speaker", "author"), ("content", "value", "text", "parts")
_ROLES = {
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "model", "bot", "ai"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function_response"), "tool"),
    "system": "system",
}


def with_text(messages: list[Any], render_part: Callable[[dict[str, Any]], str], separator: str) -> list[Message]:
    """Flatten each message's content to one string. `render_part` gives the text for a part such as an image."""
    flattened = []
    for message in messages:
        if not isinstance(message, dict) or not isinstance(message.get("role"), str):
            raise RowError("a message has no role")
        content = message.get("content")
        if isinstance(content, list):
            if not all(isinstance(part, dict) for part in content):
                raise RowError("a message has a part that is not an object with a type")
            content = separator.join(part["text"] if _is_text(part) else render_part(part) for part in content)
        if content is None and message.get("tool_calls"):
            content = ""
        if not isinstance(content, str):
            raise RowError("a message has no text content")
        # Drop nulls: Arrow gives every message the keys of all the others, and templates test whether a key is present.
        flattened.append({key: value for key, value in message.items() if value is not None} | {"content": content})
    return flattened


def parse_messages(cell: object, column: str = "messages") -> list[Any]:
    """The messages in a cell, with OpenAI's keys and roles. Raises `RowError`."""
    too_deep = RowError(f"{column!r} is nested deeper than the limit of {MAX_DEPTH} levels")
    if isinstance(cell, str):  # a CSV file holds a conversation as JSON text
        try:
            cell = json.loads(cell)
        except ValueError as error:
            raise RowError(f"{column!r} is not valid JSON: {error}") from None
        except RecursionError:
            raise too_deep from None
    if not cell or not isinstance(cell, list):
        raise RowError(f"{column!r} must be a list of at least one {{role, content}}")
    level: list[Any] = [cell]
    for _ in range(MAX_DEPTH):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, list | dict)]):
            return list(map(_in_openai_form, cell))
    raise too_deep


def with_arguments(messages: list[Message], form: type | None) -> list[Message]:
    """Convert the arguments of past tool calls to `form`: a `dict`, or JSON in a `str`. Templates mangle the other."""

    def converted(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        if not form or not isinstance(function, dict) or isinstance(arguments := function.get("arguments", {}), form):
            return call
        try:
            arguments = json.loads(arguments or "{}") if form is dict else json.dumps(arguments, ensure_ascii=False)
        except (ValueError, TypeError, RecursionError):
            raise RowError("a message has a tool call whose arguments are not JSON") from None
        return call | {"function": function | {"arguments": arguments}}

    return [
        message | {"tool_calls": list(map(converted, calls))}
        if isinstance(calls := message.get("tool_calls"), list)
        else message
        for message in messages
    ]


def edit_contents(messages: list[Message], edit: Callable[[str], str]) -> list[Message]:
    """Apply `edit` to the text of each message. Roles, tool calls and media stay as they are."""

    def edited(content: Any) -> Any:
        if isinstance(content, list):
            return [part | {"text": edit(part["text"])} if _is_text(part) else part for part in content]
        return content and edit(content)

    return [message | {"content": edited(message.get("content"))} for message in messages]


def _in_openai_form(message: Any) -> Any:
    if not isinstance(message, dict) or (message.get("role") in ("user", "assistant") and "content" in message):
        return message
    speaker_key, text_key = (
        next((key for key in keys if message.get(key) is not None), keys[0]) for keys in (SPEAKER_KEYS, TEXT_KEYS)
    )
    speaker, text = message.get(speaker_key), message.get(text_key)
    if speaker_key == "role" and text_key == "content":  # keep a role that a template may define, such as observation
        return message if speaker == "observation" else message | {"role": _ROLES.get(str(speaker).casefold(), speaker)}
    if speaker == "function_call":
        with suppress(ValueError, TypeError, RecursionError):
            return {"role": "assistant", "tool_calls": [{"type": "function", "function": json.loads(text or "")}]}
    if speaker is not None and str(speaker).casefold() not in _ROLES:
        raise RowError(f"a message is from {speaker!r:.40}, who is not the user, the assistant, the system or a tool")
    rest = {key: value for key, value in message.items() if key not in SPEAKER_KEYS + TEXT_KEYS}
    return {"role": _ROLES.get(str(speaker).casefold()), "content": text, **rest}


def _is_text(part: dict[str, Any]) -> bool:
    return isinstance(part.get("text"), str) and part.get("type") in (None, "text", "input_text", "output_text")
