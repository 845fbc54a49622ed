"""Tells the user whether the model will reason before it answers, and warns when that is not what they asked for."""

from dataclasses import replace

from pipeline.prompts.chat.formatter import Chat


def reasoning_forecast(chat: Chat) -> str:
    """A sentence for a dry run that says whether the model will reason, and why."""
    format, template = chat.reasoning_format, chat.template
    if chat.scores_labels or chat.has_prefill:
        return "The model will not think: the prompt ends where its answer begins."
    if chat.defaults.thinking is False:
        return "The model will not think: thinking is off."
    if not _has_thinking_mode(chat):
        return "The model will not think: it has no thinking mode."
    if chat.is_raw:
        return "The model will think only if the prompt leads it to, since prompt.chat=false."
    prompt = template.probe([], chat.variables(chat.defaults))
    is_open = format and (format.header or prompt.rstrip().endswith(format.opening.rstrip()))
    if not is_open and not template.thinking_switch:
        return "The model may think first, if it was trained to. prompt.thinking=false rules that out."
    if not is_open and prompt == template.probe([], chat.variables(replace(chat.defaults, thinking=False))):
        return "The model will not think: its template has thinking off. prompt.thinking=true turns it on."
    return "The model will think before it answers. prompt.thinking=false turns that off."


def reasoning_warnings(chat: Chat) -> list[str]:
    """Notes for a job that will not get the reasoning it asks for, or whose reasoning will stay in its answers."""
    template, thinking = chat.template, chat.defaults.thinking
    if chat.is_raw or thinking is False:
        return []
    if thinking and (chat.scores_labels or chat.has_prefill):
        return [
            "Thinking is on, but the model cannot reason before a label or a prefill. "
            "To have it think and then choose, use sampling.regex."
        ]
    if thinking and not _has_thinking_mode(chat):
        return ["Thinking is on, but this model has no thinking mode."]
    if not template.reasoning_format and template.renders_reasoning:
        return ["This model's way of marking its reasoning is not known. Set prompt.thinking=false for answers alone."]
    return []


def _has_thinking_mode(chat: Chat) -> bool:
    return bool(chat.template.reasoning_format or chat.template.thinking_switch or chat.template.renders_reasoning)
