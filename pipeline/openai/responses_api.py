"""A body for /v1/responses, checked and restated as one for chat completions."""

from typing import Any

from pipeline.errors import RowError
from pipeline.openai import keys
from pipeline.openai.keys import check, shown

Json = dict[str, Any]

# What a body for /v1/responses calls the keys of a chat body.
KEY_NAMES = {
    "max_tokens": "max_output_tokens",
    "messages": "input",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
}
LOGPROBS = "message.output_text.logprobs"


def as_chat_body(body: Json) -> Json:
    """The chat body that asks for the same. Raises `RowError`."""
    chat = {key: value for key, value in body.items() if key in keys.BODY[keys.CHAT]}
    chat["messages"] = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
    items = [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]
    for index, item in enumerate(items):
        _add_item(f"body.input[{index}]", item, chat["messages"])
    chat["messages"] = [{"content": ""} | message for message in chat["messages"]]  # a reply may have no text
    if "max_output_tokens" in body:
        chat["max_tokens"] = body["max_output_tokens"]
    if LOGPROBS in body.get("include", ()) or body.get("top_logprobs"):
        chat["logprobs"] = True
    check("body.reasoning", reasoning := body.get("reasoning", {}), keys.REASONING)
    if "effort" in reasoning:
        chat["reasoning_effort"] = reasoning["effort"]
    check("body.text", text := body.get("text", {}), keys.TEXT)
    if "format" in text:
        chat["response_format"] = _response_format(text["format"])
    if isinstance(choice := body.get("tool_choice"), dict):
        check("body.tool_choice", choice, keys.FLAT_TOOL_CHOICE, needs=("type", "name"))
        chat["tool_choice"] = {"type": "function", "function": {"name": choice["name"]}}
    return chat


def _response_format(given: Json) -> Json:
    has_schema = given.get("type") == "json_schema"
    rules = {"type": keys.RESPONSE_FORMAT["type"]} | (keys.JSON_SCHEMA if has_schema else {})
    check("body.text.format", given, rules, needs=("type", "schema") if has_schema else ("type",))
    return {"type": "json_schema", "json_schema": {"schema": given["schema"]}} if has_schema else given


def _add_item(name: str, item: Any, messages: list[Json]) -> None:
    kind = item.get("type", "message") if isinstance(item, dict) else "message"
    if not isinstance(kind, str) or kind not in keys.ITEMS:
        raise RowError(f"{name}.type should be one of {', '.join(keys.ITEMS)}, but is {shown(kind)}")
    rules, needs = keys.ITEMS[kind]
    check(name, item, rules, needs)
    if kind == "function_call_output":
        content = _content(f"{name}.output", item["output"])
        messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": content})
    elif kind == "message" and item["role"] != "assistant":
        messages.append({"role": item["role"], "content": _content(f"{name}.content", item["content"])})
    else:
        _add_to_reply(name, kind, item, messages)


def _add_to_reply(name: str, kind: str, item: Json, messages: list[Json]) -> None:
    """Merge an item into the last reply. A reply's thought, text and calls are three items, but one chat message."""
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
    parts = []
    for index, part in enumerate(content):
        is_image = isinstance(part, dict) and part.get("type") == "input_image"
        rules, needs = (keys.INPUT_IMAGE, "image_url") if is_image else (keys.INPUT_TEXT, "text")
        check(f"{name}[{index}]", part, rules, needs=("type", needs))
        parts.append(
            {"type": "image_url", "image_url": {"url": part["image_url"]}}
            if is_image
            else {"type": "text", "text": part["text"]}
        )
    return parts
