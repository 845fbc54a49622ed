"""Finds sampling options that cannot be used together. Each function returns the reason, or None if all is well."""

from pipeline.core.options import SamplingOptions
from pipeline.prompts.chat import ChatSettings

_CONSTRAINTS = ("json_schema", "json_schema_column", "regex")
_REASONS = {
    "regex": "an answer can follow only one of them. A schema's strings can have a pattern",
    "ignore_eos": "the answer ends when it is complete",
    "stop": "a stop could cut the answer short",
    "stop_column": "a stop could cut the answer short",
}


def conflict(sampling: SamplingOptions, is_speech: bool) -> str | None:
    if sampling.logprobs_mode != "raw" and sampling.logprobs is None:
        return "sampling.logprobs_mode needs sampling.logprobs"
    for name in (*_CONSTRAINTS, "processors", "reasoning", "max_reasoning_tokens"):
        if is_speech and getattr(sampling, name):
            return f"sampling.{name} does not apply to a speech model, which transcribes a recording piece by piece"
    for name in (name for name in _CONSTRAINTS if getattr(sampling, name)):
        for other, reason in _REASONS.items():
            # With two columns, some rows may have a schema and others a stop.
            if other != name and getattr(sampling, other) and (name, other) != ("json_schema_column", "stop_column"):
                return f"sampling.{name} cannot be combined with sampling.{other}: {reason}"
    return None


def chat_conflict(sampling: SamplingOptions, settings: ChatSettings) -> str | None:
    if not settings.tools:
        return None
    for name in ("json_schema", "regex"):
        if getattr(sampling, name):
            return f"sampling.{name} cannot be combined with tools, since an answer that follows it is never a call"
    if settings.tools.forced and settings.continues:
        return "a forced tool call cannot go on from a prefill"
    for name in ("stop", "ignore_eos"):
        if settings.tools.forced and getattr(sampling, name):
            return f"a forced tool call cannot be combined with sampling.{name}: {_REASONS[name]}"
    return None
