"""A model's chat template, and what it supports. That is found by rendering probes: short made-up conversations."""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, Template, TemplateSyntaxError, meta
from transformers.utils import chat_template_utils

from pipeline.errors import Refusal, RowError, first_line
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.messages import Message
from pipeline.prompts.chat.reasoning_formats import BRACKETED_THINK, ReasoningFormat, template_format, vocabulary_format

Variables = Mapping[str, Any]

# Texts to look for in a rendered probe. No template will trim them or contain them by chance.
PROBE_REPLY, PROBE_REASONING, PROBE_TOOL = "PrefoldReply7319", "PrefoldThought7319", "prefold_tool_7319"
PROBE_ARGUMENTS = {"a": "x", "b": 3}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
_PROBE_TOOLS = [{"type": "function", "function": {"name": PROBE_TOOL, "description": "?", "parameters": _PARAMETERS}}]


class ChatTemplate:
    """The checkpoint's chat template, or the one in `file`. With neither, `source` is empty."""

    def __init__(self, checkpoint: Checkpoint, file: str | None = None) -> None:
        self._tokenizer = checkpoint.tokenizer
        self.custom_source = _read(file) if file else None
        self.source = str(self.custom_source or self._tokenizer.chat_template or "")
        self.mentioned_format = template_format(self.source)  # the reasoning format whose tags are in the source
        self.renders_role = lru_cache(64)(self._renders_role)
        # Whether even plain text must be a list of parts. A template that takes both may set a list out differently.
        self.takes_parts = checkpoint.has_released_media
        if checkpoint.is_multimodal and self.source and not self.takes_parts:
            self.takes_parts = not self._renders_strings()

    def render(
        self,
        messages: list[Message],
        variables: Variables | None = None,
        tools: list[Any] | None = None,
        continues: bool = False,
    ) -> str:
        """The text up to where the model writes: a new turn, or if it `continues`, the end of the last message."""
        try:
            # transformers takes longer to prepare a chat than to render it, and plain messages need no preparing.
            if not tools and not continues and all(len(message) == 2 for message in messages):
                return self._compiled.render(variables or {}, messages=messages)
            ending = {"add_generation_prompt": not continues, "continue_final_message": continues}
            return self._apply(messages, variables, tools=tools or None, **ending)
        except Exception as error:  # the template may raise anything
            raise RowError(f"the model's chat template refused the row: {first_line(error)}") from None

    def message(self, role: str, content: str | list[Any]) -> Message:
        is_wrapped = self.takes_parts and isinstance(content, str)
        return {"role": role, "content": [{"type": "text", "text": content}] if is_wrapped else content}

    @cached_property
    def reserved_names(self) -> frozenset[str]:
        """Names that a variable may not have, since transformers would take it for an argument of its own."""
        functions = self._tokenizer.apply_chat_template, chat_template_utils.render_jinja_template
        names = {name for function in functions for name in inspect.signature(function).parameters}
        return frozenset(names - {"documents"} | {"messages", "self"})

    @cached_property
    def variable_names(self) -> set[str]:
        """The variables that the template reads."""
        named = self.custom_source or self._tokenizer.chat_template
        sources = named.values() if isinstance(named, dict) else [named]
        return {name for source in sources for name in meta.find_undeclared_variables(_sandbox(source).parse(source))}

    @cached_property
    def thinking_switch(self) -> Mapping[bool, Variables]:
        """The variables that turn thinking on (True) and off (False). Empty if the template has none."""
        candidates: list[dict[bool, Variables]] = [
            {True: {name: True}, False: {name: False}}
            for name in ("enable_thinking", "thinking")
            if name in self.source
        ]
        if self.mentioned_format is BRACKETED_THINK:
            candidates.append({True: {"reasoning_effort": "high"}, False: {"reasoning_effort": "none"}})
        for candidate in candidates:
            on, off = (self.probe([], variables) for variables in candidate.values())
            if on and off and on != off:
                return candidate
        return {}

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The tags that mark reasoning, with the template's own whitespace around them if a probe shows it."""
        known = self.mentioned_format or vocabulary_format(self._tokenizer.backend_tokenizer)
        if not known or known.channel:
            return known
        reasoning, closed, gap = self._probe_reasoning.partition(PROBE_REPLY)[0].rpartition(known.closing)
        if not closed or gap.strip():
            return known
        before, shown, after = reasoning.rpartition(known.opening)[2].partition(PROBE_REASONING)
        if shown and not (before + after).strip():
            return replace(known, before=before, after=after, gap=gap)
        return replace(known, gap=gap)

    @cached_property
    def renders_reasoning(self) -> bool:
        """Whether the template renders a past reply's reasoning, even in a format that is not known."""
        return PROBE_REASONING in self._probe_reasoning

    @cached_property
    def shows_tools(self) -> bool:
        return PROBE_TOOL in self.probe([], tools=_PROBE_TOOLS)

    @cached_property
    def trims_prefill(self) -> bool:
        messages = [self.message("user", "?"), self.message("assistant", f"{PROBE_REPLY} ")]
        with suppress(RowError):
            return self.render(messages, continues=True)[-1] != " "
        return False

    def _renders_strings(self) -> bool:
        with suppress(RowError):
            return PROBE_REPLY in self.render([{"role": "user", "content": PROBE_REPLY}])
        return False

    def _renders_role(self, role: str) -> bool:
        """Whether a message of this role is rendered, either as the first message or as a later one."""
        question, message = self.message("user", "?"), self.message(role, PROBE_REPLY)
        for messages in ([message, question], [question, message]):
            with suppress(RowError):
                if PROBE_REPLY in self.render(messages):
                    return True
        return False

    def before_answer(self, variables: Variables) -> str:
        """What the template writes between a prompt and the text of its answer."""
        prompt = self.probe([], variables)
        before, shown, _ = self.probe([self.message("assistant", PROBE_REPLY)], variables).partition(PROBE_REPLY)
        return before.removeprefix(prompt) if prompt and shown and before.startswith(prompt) else ""

    def probe_call(self, arguments: object) -> str:
        """Render a conversation whose reply calls `PROBE_TOOL`."""
        call = {"id": "call07319", "type": "function", "function": {"name": PROBE_TOOL, "arguments": arguments}}
        return self.probe([self.message("assistant", "") | {"tool_calls": [call]}], tools=_PROBE_TOOLS)

    @cached_property
    def _probe_reasoning(self) -> str:
        reasoning = dict.fromkeys(("reasoning_content", "thinking", "reasoning"), PROBE_REASONING)
        return self.probe([self.message("assistant", PROBE_REPLY) | reasoning], self.thinking_switch.get(True))

    def probe(self, reply: list[Message], variables: Variables | None = None, tools: list[Any] | None = None) -> str:
        """Render a question and its `reply`, if there is one. Empty if the template rejects them."""
        messages = [self.message("user", "?"), *reply]
        try:
            return self._apply(messages, variables, tools=tools, add_generation_prompt=not reply)
        except Exception:  # the template may raise anything
            return ""

    def _apply(self, messages: list[Message], variables: Variables | None, **arguments: Any) -> str:
        arguments |= {"chat_template": self.custom_source, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **arguments, **(variables or {})))

    @cached_property
    def _compiled(self) -> Template:
        """The template, with the globals that transformers would give it."""
        source = self._tokenizer.get_chat_template(self.custom_source)
        template = _sandbox(source).from_string(source)
        given = {"tools": None, "documents": None, "add_generation_prompt": True}
        template.globals = {**template.environment.globals, **self._tokenizer.special_tokens_map, **given}
        return template


def after_reply(conversation: str) -> str:
    """The text that follows `PROBE_REPLY` in a rendered conversation. Raises `RowError`."""
    _, shown, after = conversation.partition(PROBE_REPLY)
    if not shown:
        raise RowError("the model's chat template does not show earlier replies")
    return after


def _sandbox(source: str) -> Environment:
    """transformers' own Jinja environment, with its filters and tags."""
    environment: Environment = chat_template_utils._compile_jinja_template(source).environment
    return environment


def _read(file: str) -> str:
    try:
        source = Path(file).expanduser().read_text(encoding="utf-8-sig")
        _sandbox(source)
    except TemplateSyntaxError as error:
        raise Refusal(f"prompt.chat_template={file}, line {error.lineno}: {error.message}") from None
    except (OSError, UnicodeError, RuntimeError) as error:  # the last is for an unknown ~user
        raise Refusal(f"Cannot read prompt.chat_template={file:.200}, a Jinja file: {error!s:.200}") from None
    if "messages" not in source:
        raise Refusal(f"prompt.chat_template={file} never reads `messages`. For a row's own text, use prompt.file.")
    return source
