"""Restates a body for /v1/responses as one for chat completions, and checks its input items on the way."""

from typing import Any

from pipeline.errors import RowError
from pipeline.openai import keys
from pipeline.openai.keys import Json, check, shown

# What a body for /v1/responses calls the keys of a chat body.
KEY_NAMES = {
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}


def as_chat_body(body: Json) -> Json:
    """The chat body that asks for the same. Raises `RowError`."""
    chat = {key: value for key, value in body.items() if key in (keys.BODY[keys.CHAT].keys or ())}
    chat["messages"] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for index, item in enumerate(items):
        _add_item(f"body.input[{index}]", item, chat["messages"])
    chat["messages"] = [{"content": ""} | message for message in chat["messages"]]  # a reply may have no text
    if "max_output_tokens" in body:
        chat["max_tokens"] = body["max_output_tokens"]
    if body.get("include") or body.get("top_logprobs"):  # logprobs are all that can be included
        chat["logprobs"] = True
    if "effort" in body.get("reasoning", {}):
        chat["reasoning_effort"] = body["reasoning"]["effort"]
    if (given := body.get("text", {}).get("format")) is not None:
        has_schema = given.get("type") == "json_schema"
        check("body.text.format", given, keys.SCHEMA_FORMAT if has_schema else keys.PLAIN_FORMAT)
        chat["response_format"] = {"type": "json_schema", "json_schema": given} if has_schema else given
    if isinstance(choice := body.get("tool_choice"), dict):
        chat["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    return chat


def _add_item(name: str, item: Any, messages: list[Json]) -> None:
    kind = item.get("type", "message") if isinstance(item, dict) else "message"
    if not isinstance(kind, str) or kind not in keys.ITEMS:
        raise RowError(f"{name}.type should be one of {', '.join(keys.ITEMS)}, but is {shown(kind)}")
    check(name, item, keys.ITEMS[kind])
    if kind == "function_call_output":
        content = _content(f"{name}.output", item["output"])
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
    elif kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _content(f"{name}.content", item["content"])})
    else:
        _add_to_reply(name, kind, item, messages)


def _add_to_reply(name: str, kind: str, item: Json, messages: list[Json]) -> None:
    """Merge an item into the last reply. Its reasoning, text and calls are three items, but one message."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (kind != "function_call" and ("content" in last or "tool_calls" in last)):
        messages.append(last := {"role": "assistant"})
    if kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        last.setdefault("tool_calls", []).append({"id": item["call_id"], "type": "function", "function": function})
    elif kind == "reasoning":
        parts = _content(f"{name}.content", item.get("content") or item.get("summary", []))
        last["reasoning_content"] = "\n".join(part.get("text", "") for part in parts)
    else:
        last["content"] = _content(f"{name}.content", item["content"])


def _content(name: str, content: Any) -> Any:
    if isinstance(content, str):
        return content
    parts: list[Json] = []
    for index, part in enumerate(content):
        if isinstance(part, dict) and part.get("type") == "input_image":
            check(f"{name}[{index}]", part, keys.INPUT_IMAGE)
            parts.append({"type": "image_url", "image_url": {"url": part["image_url"]}})
        else:
            check(f"{name}[{index}]", part, keys.INPUT_TEXT)
            parts.append({"type": "text", "text": part["text"]})
    return parts
