"""Sampling options that make no sense together."""

from pipeline.options import SamplingOptions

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
    for name in (*_CONSTRAINTS, "processors", "reasoning"):
        if is_speech and getattr(sampling, name):
            return f"sampling.{name} does not apply to a speech model, which transcribes a recording piece by piece"
    for name in (name for name in _CONSTRAINTS if getattr(sampling, name)):
        for other, reason in _REASONS.items():
            # With two columns, some rows may have a schema and others a stop.
            if other != name and getattr(sampling, other) and (name, other) != ("json_schema_column", "stop_column"):
                return f"sampling.{name} cannot be combined with sampling.{other}: {reason}"
    return None
