"""Reads a body's settings, which override the job's sampling and chat options."""

import re
from dataclasses import replace
from typing import Any

from pipeline.core.options import SamplingOptions
from pipeline.engine.biases import LogitAdjustment
from pipeline.errors import RowError
from pipeline.openai.keys import MAX_ANSWERS
from pipeline.openai.line import Line
from pipeline.prompts.chat.formatter import NO_TOOLS, UNSEEN_TOOL, Chat, ChatSettings
from pipeline.prompts.chat.tools import Tools, read_tools
from pipeline.tasks.constraints.schema.loading import Unenforceable, schema_as_text

_SMALLEST_TOP_P = 1e-9  # keeps one token
# The keys that have a sampling option of the same name, and how each value is converted.
_SAME_NAME: dict[str, Any] = {
    "temperature": float,
    "top_p": lambda share: max(float(share), _SMALLEST_TOP_P),
    "top_k": lambda count: int(count) if count > 0 else None,
    "min_p": float,
    "repetition_penalty": float,
    "seed": lambda seed: int(seed) % 2**63,
    "n": int,
    "stop": lambda stop: (stop,) if isinstance(stop, str) else tuple(stop) or None,
    "ignore_eos": bool,
    "skip_special_tokens": bool,
}
_KEYS_OF_OPTIONS = {"max_tokens": ("max_tokens", "max_completion_tokens"), "json_schema": ("response_format",)}


def sampling_of(line: Line, job: SamplingOptions) -> SamplingOptions:
    """The job's sampling options, overridden by the body's. Raises `RowError`."""
    body = line.body
    given = {key: convert(body[key]) for key, convert in _SAME_NAME.items() if key in body}
    limits = {int(body[key]) for key in _KEYS_OF_OPTIONS["max_tokens"] if key in body}
    if len(limits) > 1:
        raise RowError("body.max_tokens and body.max_completion_tokens differ; give one")
    given["max_tokens"] = min(limits, default=job.max_tokens)
    if "response_format" in body:
        given |= {"json_schema": _schema(line), "regex": None}
    top = _top_logprobs(line, job.logprobs)
    given |= {"logprobs": top, "logprobs_mode": "raw" if top is None else job.logprobs_mode}
    if (answers := given.get("n", job.n) * len(line.prompts)) > max(MAX_ANSWERS, job.n):
        raise RowError(f"body.prompt and n ask for {answers} choices, and a line may have {MAX_ANSWERS}; split it")
    try:
        return replace(job, **given)
    except ValueError:  # the keys' ranges lie within the options', so only this is left
        raise RowError("body.stop is not valid Unicode") from None


def chat_settings_of(line: Line, chat: Chat) -> ChatSettings:
    """The job's chat settings, overridden by the body's. Raises `RowError`."""
    body, settings = line.body, chat.defaults
    if not line.is_chat:
        return ChatSettings(is_raw=True)
    if (effort := body.get("reasoning_effort")) == "none":
        settings = replace(settings, thinking=False)
    elif effort:
        settings = replace(settings, thinking=True) if settings.thinking is False else settings
        settings = chat.with_variables(settings, {"reasoning_effort": effort}, "a request")
    if "chat_template_kwargs" in body:
        settings = chat.with_variables(settings, body["chat_template_kwargs"], "body.chat_template_kwargs")
    if "tools" in body or "tool_choice" in body:
        settings = replace(settings, tools=_tools(line, chat))
    continues = body.get("continue_final_message", False)
    if body.get("add_generation_prompt", not continues) == continues:
        raise RowError("body.add_generation_prompt should be false with body.continue_final_message, and else true")
    if not continues:
        return settings
    last = body["messages"][-1]
    if last["role"] != "assistant" or "content" not in last:
        raise RowError("body.continue_final_message needs a last message that is the start of the assistant's answer")
    parts = last["content"] if isinstance(last["content"], list) else [{"text": last["content"]}]
    return replace(settings, continues=True, prefill="".join(part.get("text", "") for part in parts))


def _tools(line: Line, chat: Chat) -> Tools | None:
    tools = read_tools(line.body["tools"], "body.tools") if "tools" in line.body else chat.tools
    if (choice := line.body.get("tool_choice")) is None:
        tools = tools and chat.offered_tools(tools)
    elif choice in ("auto", "none"):
        tools = tools if choice == "auto" else None
    elif not tools:
        raise RowError("body.tool_choice needs body.tools")
    else:
        tools = tools.forcing(None if choice == "required" else choice["function"]["name"], "body.tool_choice")
    if tools and not chat.template.shows_tools:
        if not tools.forced:
            raise RowError(f"body.tools is set, and {NO_TOOLS}; use another model, or force a call with tool_choice")
        chat.notices.warn(UNSEEN_TOOL)
    return tools


def in_terms_of(line: Line, message: str) -> str:
    """Reword an error so that it names a setting by the body's key, if that is where it came from."""

    def name(option: re.Match[str]) -> str:
        keys = _KEYS_OF_OPTIONS.get(option[1], (option[1],))
        return next((line.key(key) for key in keys if key in line.body), option[0])

    return re.sub(r"\bsampling\.(\w+)", name, message)


def logit_adjustment_of(line: Line, vocabulary_size: int) -> LogitAdjustment | None:
    """None if the body changes no logit. Raises `RowError`."""
    body = line.body
    biases = {int(token): float(bias) for token, bias in body.get("logit_bias", {}).items()}
    if (last := max(biases, default=0)) >= vocabulary_size:
        raise RowError(f"body.logit_bias has the token {last}, which the model does not have")
    presence, frequency = body.get("presence_penalty", 0), body.get("frequency_penalty", 0)
    return LogitAdjustment(tuple(biases.items()), presence, frequency) if biases or presence or frequency else None


def _schema(line: Line) -> str | None:
    response_format = line.body["response_format"]
    if response_format["type"] != "json_schema":
        return '{"type":"object"}' if response_format["type"] == "json_object" else None
    try:
        return schema_as_text(response_format["json_schema"]["schema"])
    except Unenforceable as error:
        raise RowError(f"{line.key('response_format')} {error}") from None


def _top_logprobs(line: Line, usual: int | None) -> int | None:
    body = line.body
    if not line.is_chat:
        return int(body["logprobs"]) if "logprobs" in body else usual
    if body.get("logprobs", usual is not None):
        return int(body.get("top_logprobs", usual or 0))
    if body.get("top_logprobs"):
        raise RowError("body.top_logprobs needs body.logprobs to be true")
    return None
