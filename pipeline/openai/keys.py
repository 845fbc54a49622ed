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


class Rule(NamedTuple):
    expected: str
    accepts: Callable[[Any], bool]


def check(name: str, value: Any, rules: Mapping[str, Rule], needs: tuple[str, ...] = ()) -> None:
    """Raises `RowError` for the first key of the object `value` that is wrong, unknown or missing."""
    if not isinstance(value, dict):
        raise RowError(f"{name} should be an object, but is {shown(value)}")
    for key, item in value.items():
        if key not in rules:
            key = ascii(str(key)[:60]).strip("'")
            raise RowError(f"{name}.{key} is not supported.{suggestion(key, rules)}".removesuffix("."))
        if not rules[key].accepts(item):
            raise RowError(f"{name}.{key} should be {rules[key].expected}, but is {shown(item)}")
    for key in needs:
        if key not in value:
            raise RowError(f"{name}.{key} is missing")


def shown(value: Any) -> str:
    """The value as an error message quotes it."""
    return "missing" if value is None else reprlib.repr(value)[:100]


def _number(low: float, high: float) -> Rule:
    return Rule(
        f"a number from {low:g} to {high:g}", lambda value: type(value) in (int, float) and low <= value <= high
    )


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
    "response_format": _OBJECT,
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
    "messages": Rule("a list of at least one message", lambda value: isinstance(value, list) and bool(value)),
    "logprobs": _FLAG,
    "top_logprobs": _whole(0, 20),
    "tools": _LIST,
    "tool_choice": _TOOL_CHOICE,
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
    "reasoning": _OBJECT,
    "text": _OBJECT,
    "include": _one_of([], ["message.output_text.logprobs"]),
    "truncation": _one_of("disabled", reason="the job's prompt.overflow decides"),
    "background": _unsupported(False),
    **{
        key: _CHAT[key]
        for key in ("tools", "tool_choice", "parallel_tool_calls", "top_logprobs", "chat_template_kwargs")
    },
    **{key: _SAMPLING[key] for key in ("temperature", "top_p", "top_k", "min_p", "seed", "stop", "stream")},
}
BODY = {
    CHAT: _LABELS | _SAMPLING | _CHAT,
    COMPLETIONS: _LABELS | _SAMPLING | {"prompt": _PROMPTS, "logprobs": _whole(0, 20), "suffix": _unsupported("")},
    EMBEDDINGS: _LABELS | {"input": _PROMPTS, "encoding_format": _one_of("float", "base64"), "dimensions": _TOKENS},
    RESPONSES: _LABELS | _RESPONSES,
}
PROMPT_KEY = {CHAT: "messages", COMPLETIONS: "prompt", EMBEDDINGS: "input", RESPONSES: "input"}

MESSAGE = {
    "role": _one_of("system", "developer", "user", "assistant", "tool"),
    "content": _CONTENT,
    "tool_calls": _LIST,
    "annotations": _unsupported([]),
    **dict.fromkeys(("name", "tool_call_id", "reasoning", "reasoning_content"), _TEXT),
}
TOOL_CALL = {"id": _TEXT, "type": _one_of("function"), "function": _OBJECT, "index": _ANY}
FUNCTION = {"name": _TEXT, "arguments": Rule("a string or an object", lambda value: isinstance(value, str | dict))}
TOOL_CHOICE = {"type": _one_of("function"), "function": _OBJECT}
# The values of the media keys are checked by the media loader.
PART = {"type": _TEXT, "text": _TEXT} | dict.fromkeys(
    ("image_url", "audio_url", "video_url", "input_audio", "image", "audio", "video", "url", "path"), _ANY
)
IMAGE_URL = {"url": _ANY, "detail": _one_of("auto", reason="the job's media options set the detail")}
RESPONSE_FORMAT = {"type": _one_of("text", "json_object", "json_schema"), "json_schema": _OBJECT}
JSON_SCHEMA = {"name": _TEXT, "description": _TEXT, "strict": _FLAG, "schema": _OBJECT}

# Objects that only /v1/responses has.
FLAT_TOOL_CHOICE = {"type": _one_of("function"), "name": _TEXT}
REASONING = {"effort": _TEXT, "summary": _one_of("auto", reason="the whole thought is returned")}
TEXT = {"format": _OBJECT, "verbosity": _unsupported("medium")}
INPUT_TEXT = {"type": _one_of("input_text", "output_text", "reasoning_text", "summary_text"), "text": _TEXT}
INPUT_TEXT |= {"annotations": _unsupported([]), "logprobs": _ANY}
INPUT_IMAGE = {"type": _TEXT, "image_url": _TEXT, "detail": IMAGE_URL["detail"]}
_ITEM = {"type": _TEXT, "id": _TEXT, "status": _TEXT, "phase": _TEXT}
# For each type of input item: its keys, and those of them that are required.
ITEMS = {
    "message": (
        _ITEM | {"role": _one_of("system", "developer", "user", "assistant"), "content": _CONTENT},
        ("role", "content"),
    ),
    "function_call": (_ITEM | FUNCTION | {"call_id": _TEXT}, ("call_id", "name", "arguments")),
    "function_call_output": (_ITEM | {"call_id": _TEXT, "output": _CONTENT}, ("call_id", "output")),
    "reasoning": (_ITEM | {"summary": _LIST, "content": _LIST}, ()),
}
