"""The keys that each endpoint's body may have, and the values that each key takes."""

import json
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pipeline.errors import RowError, suggestion

CHAT, COMPLETIONS, EMBEDDINGS = "/v1/chat/completions", "/v1/completions", "/v1/embeddings"
RESPONSES = "/v1/responses"
MAX_ANSWERS = 2048  # inputs, or prompts times n, in one line
MAX_STOPS, LONGEST_STOP = 64, 1024

Json = dict[str, Any]


class Rule(NamedTuple):
    """What a value may be. Rules nest as the values do."""

    expected: str
    accepts: Callable[[Any], bool]
    keys: Mapping[str, "Rule"] | None = None  # if the value is an object: all that it may have
    needs: tuple[str, ...] = ()  # the keys that it must have
    item: "Rule | None" = None  # if the value is a list


def check(name: str, value: Any, rule: Rule) -> None:
    """Raises `RowError` for the first thing in `value` that is wrong, unknown or missing."""
    if not rule.accepts(value):
        raise RowError(f"{name} should be {rule.expected}, but is {shown(value)}")
    if rule.item and isinstance(value, list):
        for index, item in enumerate(value):
            check(f"{name}[{index}]", item, rule.item)
    if rule.keys and isinstance(value, dict):
        for key, item in value.items():
            if key not in rule.keys:
                key = ascii(str(key)[:60]).strip("'")
                raise RowError(f"{name}.{key} is not supported.{suggestion(key, rule.keys)}".removesuffix("."))
            check(f"{name}.{key}", item, rule.keys[key])
        for key in rule.needs:
            if key not in value:
                raise RowError(f"{name}.{key} is missing")


def shown(value: Any) -> str:
    """The value as an error message quotes it."""
    return "missing" if value is None else reprlib.repr(value)[:100]


def _object(keys: Mapping[str, Rule], *needs: str) -> Rule:
    return _OBJECT._replace(keys=keys, needs=needs)


def _number(low: float, high: float) -> Rule:
    expected = f"a number from {low:g} to {high:g}"
    return Rule(expected, lambda value: type(value) in (int, float) and low <= value <= high)


def _whole(low: int, high: int) -> Rule:
    """A whole number, which may be a float: pandas holds whole numbers as floats when some are missing."""
    in_range = _number(low, high).accepts
    return Rule(f"a whole number from {low} to {high}", lambda value: in_range(value) and value == int(value))


def _one_of(*values: Any, reason: str = "") -> Rule:
    expected = " or ".join(map(json.dumps, values))
    return Rule(f"{expected} ({reason})" if reason else expected, lambda value: value in values)


def _unsupported(*defaults: Any) -> Rule:
    return _one_of(*defaults, reason="no other value is supported")


def _are_stops(value: Any) -> bool:
    stops = value if isinstance(value, list) else [value]
    return len(stops) <= MAX_STOPS and all(isinstance(stop, str) and 0 < len(stop) <= LONGEST_STOP for stop in stops)


def _are_ids(value: Any) -> bool:
    return isinstance(value, list) and set(map(type, value)) == {int}


def _are_prompts(value: Any) -> bool:
    if isinstance(value, str) or _are_ids(value):
        return True
    is_list = isinstance(value, list) and 0 < len(value) <= MAX_ANSWERS
    return is_list and all(isinstance(prompt, str) or _are_ids(prompt) for prompt in value)


def _are_biases(value: Any) -> bool:
    if not isinstance(value, dict) or not all(map(_number(-100, 100).accepts, value.values())):
        return False
    return all(token.isascii() and token.isdigit() and len(token) < 10 for token in map(str, value))


_ANY = Rule("anything", lambda value: True)
_TEXT = Rule("a string", lambda value: isinstance(value, str))
_FLAG = Rule("true or false", lambda value: isinstance(value, bool))
_OBJECT = Rule("an object", lambda value: isinstance(value, dict))
_LIST = Rule("a list", lambda value: isinstance(value, list))
_CONTENT = Rule("a string or a list of parts", lambda value: isinstance(value, str | list))
_TOOL_CHOICE = Rule(
    '"none", "auto", "required" or an object that names a function',
    lambda value: isinstance(value, dict) or value in ("none", "auto", "required"),
)
_TOKENS = _whole(1, 2**31 - 1)
_PROMPTS = Rule(f"a string, a list of token ids, or a list of 1 to {MAX_ANSWERS} of either", _are_prompts)

_FUNCTION = {"name": _TEXT, "arguments": Rule("a string or an object", lambda value: isinstance(value, str | dict))}
_TOOL_CALL = {"id": _TEXT, "type": _one_of("function"), "function": _object(_FUNCTION, "name"), "index": _ANY}
_FORCED_TOOL = {"type": _one_of("function"), "function": _object({"name": _TEXT}, "name")}
_DETAIL = _one_of("auto", reason="the job's media options set the detail")
_IMAGE_URL = _ANY._replace(keys={"url": _ANY, "detail": _DETAIL}, needs=("url",))
# The values of the media keys are checked by the media loader.
_PART = dict.fromkeys(("audio_url", "video_url", "input_audio", "image", "audio", "video", "url", "path"), _ANY)
_PART |= {"type": _TEXT, "text": _TEXT, "image_url": _IMAGE_URL}
_MESSAGE = {
    "role": _one_of("system", "developer", "user", "assistant", "tool"),
    "content": _CONTENT._replace(item=_object(_PART, "type")),
    "tool_calls": _LIST._replace(item=_object(_TOOL_CALL, "function")),
    "annotations": _unsupported([]),
    **dict.fromkeys(("name", "tool_call_id", "reasoning", "reasoning_content"), _TEXT),
}
_MESSAGES = Rule("a list of at least one message", lambda value: isinstance(value, list) and bool(value))
_FORMAT = {"type": _one_of("text", "json_object", "json_schema")}
_JSON_SCHEMA = {"name": _TEXT, "description": _TEXT, "strict": _FLAG, "schema": _OBJECT}

_LABELS = dict.fromkeys(
    ("model", "user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"), _ANY
)
_SAMPLING = {
    "max_tokens": _TOKENS,
    "max_completion_tokens": _TOKENS,
    "temperature": _number(0, 2),
    "top_p": _number(0, 1),
    "top_k": _whole(-1, 2**31 - 1),
    "min_p": _number(0, 1),
    "repetition_penalty": _number(1e-3, 1e3),
    "presence_penalty": _number(-2, 2),
    "frequency_penalty": _number(-2, 2),
    "logit_bias": Rule("an object from token ids to numbers from -100 to 100", _are_biases),
    "seed": _whole(-(2**63), 2**63 - 1),
    "n": _whole(1, 128),
    "stop": Rule(f"a string of 1 to {LONGEST_STOP} characters, or a list of up to {MAX_STOPS}", _are_stops),
    "ignore_eos": _FLAG,
    "response_format": _object(_FORMAT | {"json_schema": _object(_JSON_SCHEMA, "schema")}, "type"),
    "stream": _unsupported(False),
    "echo": _unsupported(False),
    "best_of": _unsupported(1),
    "use_beam_search": _unsupported(False),
    "min_tokens": _unsupported(0),
    "stop_token_ids": _unsupported([]),
    "include_stop_str_in_output": _unsupported(False),
    "skip_special_tokens": _FLAG,
}
_CHAT = {
    "messages": _MESSAGES._replace(item=_object(_MESSAGE, "role")),
    "logprobs": _FLAG,
    "top_logprobs": _whole(0, 20),
    "tools": _LIST,
    "tool_choice": _TOOL_CHOICE._replace(keys=_FORCED_TOOL, needs=("function",)),
    "parallel_tool_calls": _FLAG,
    "functions": _unsupported([]),
    "function_call": _unsupported("none", "auto"),
    "modalities": _unsupported(["text"]),
    "reasoning_effort": _TEXT,
    "chat_template_kwargs": _OBJECT,
    "continue_final_message": _FLAG,
    "add_generation_prompt": _FLAG,
}
_RESPONSES = {
    "input": Rule(
        "a string or a list of at least one item", lambda value: isinstance(value, str | list) and value != []
    ),
    "instructions": _TEXT,
    "max_output_tokens": _TOKENS,
    "reasoning": _object({"effort": _TEXT, "summary": _one_of("auto", reason="the reasoning is returned in full")}),
    "text": _object({"format": _OBJECT, "verbosity": _unsupported("medium")}),
    "tool_choice": _TOOL_CHOICE._replace(keys={"type": _one_of("function"), "name": _TEXT}, needs=("type", "name")),
    "include": _one_of([], ["message.output_text.logprobs"]),
    "truncation": _one_of("disabled", reason="the job's prompt.overflow decides"),
    "background": _unsupported(False),
    **{key: _CHAT[key] for key in ("tools", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs")},
    **{key: _SAMPLING[key] for key in ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stream")},
}
_COMPLETIONS = {"prompt": _PROMPTS, "logprobs": _whole(0, 20), "suffix": _unsupported("")}
_EMBEDDINGS = {"input": _PROMPTS, "encoding_format": _one_of("float", "base64"), "dimensions": _TOKENS}
BODY = {
    CHAT: _object(_LABELS | _SAMPLING | _CHAT, "messages"),
    COMPLETIONS: _object(_LABELS | _SAMPLING | _COMPLETIONS, "prompt"),
    EMBEDDINGS: _object(_LABELS | _EMBEDDINGS, "input"),
    RESPONSES: _object(_LABELS | _RESPONSES, "input"),
}
PROMPT_KEY = {url: body.needs[0] for url, body in BODY.items()}

# The objects of /v1/responses whose rule depends on their `type`.
PLAIN_FORMAT, SCHEMA_FORMAT = _object(_FORMAT, "type"), _object(_FORMAT | _JSON_SCHEMA, "schema")
_TEXT_PART = {"type": _one_of("input_text", "output_text", "reasoning_text", "summary_text"), "text": _TEXT}
INPUT_TEXT = _object(_TEXT_PART | {"annotations": _unsupported([]), "logprobs": _ANY}, "type", "text")
INPUT_IMAGE = _object({"type": _TEXT, "image_url": _TEXT, "detail": _DETAIL}, "image_url")
_ITEM = {"type": _TEXT, "id": _TEXT, "status": _TEXT, "phase": _TEXT}
_ROLE = _one_of("system", "developer", "user", "assistant")
ITEMS = {
    "message": _object(_ITEM | {"role": _ROLE, "content": _CONTENT}, "role", "content"),
    "function_call": _object(_ITEM | _FUNCTION | {"call_id": _TEXT}, "call_id", "name", "arguments"),
    "function_call_output": _object(_ITEM | {"call_id": _TEXT, "output": _CONTENT}, "call_id", "output"),
    "reasoning": _object(_ITEM | {"summary": _LIST, "content": _LIST}),
}
