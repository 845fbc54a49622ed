"""A model's chat template, and what trial conversations show of how it lays out thoughts and tool calls."""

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
from pipeline.prompts.messages import Message
from pipeline.prompts.thought_formats import BRACKETS, ThoughtFormat, format_in_template, format_in_vocabulary

Variables = Mapping[str, Any]

# Stand-ins in trial conversations, which no template will trim or mistake.
REPLY, THOUGHT, TOOL = "PrefoldReply7319", "PrefoldThought7319", "prefold_tool_7319"
TRIAL_ARGUMENTS = {"a": "x", "b": 3}
_TRIAL_PARAMETERS = {"type": "object", "properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}
_TRIAL_TOOLS = [{"type": "function", "function": {"name": TOOL, "description": "?", "parameters": _TRIAL_PARAMETERS}}]


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, file: str | None = None) -> None:
        """`file` replaces the checkpoint's own template. With neither, `source` is empty."""
        self._tokenizer = checkpoint.tokenizer
        self._takes_parts = bool(checkpoint.family)
        self.own_source = _read(file) if file else None
        self.source = str(self.own_source or self._tokenizer.chat_template or "")
        self.shows_role = lru_cache(64)(self._shows_role)

    def render(
        self,
        messages: list[Message],
        variables: Variables | None = None,
        tools: list[Any] | None = None,
        continues: bool = False,
    ) -> str:
        """Up to where the model writes: a new turn, or if it `continues`, the end of the last message."""
        try:
            # transformers takes longer to prepare a chat than to render it, and a role and a content need nothing.
            if not tools and not continues and all(len(message) == 2 for message in messages):
                return self._compiled.render(variables or {}, messages=messages)
            return self._apply(messages, variables, tools, not continues, continues)
        except Exception as error:  # the template may raise anything
            raise RowError(f"the model's chat template refused the row: {first_line(error)}") from None

    def message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": text}] if self._takes_parts else text}

    @cached_property
    def reserved_names(self) -> frozenset[str]:
        """What a variable may not be called, since transformers would take it for an argument of its own."""
        functions = self._tokenizer.apply_chat_template, chat_template_utils.render_jinja_template
        names = {name for function in functions for name in inspect.signature(function).parameters}
        return frozenset(names - {"documents"} | {"messages", "self"})

    @cached_property
    def variable_names(self) -> set[str]:
        """Those that the template reads."""
        named = self.own_source or self._tokenizer.chat_template
        sources = named.values() if isinstance(named, dict) else [named]
        return {name for source in sources for name in meta.find_undeclared_variables(_sandbox(source).parse(source))}

    @cached_property
    def switch(self) -> Mapping[bool, Variables]:
        """The variables that turn thinking on and off. Empty if the template has none."""
        candidates: list[dict[bool, Variables]] = [
            {True: {name: True}, False: {name: False}}
            for name in ("enable_thinking", "thinking")
            if name in self.source
        ]
        if format_in_template(self.source) is BRACKETS:
            candidates.append({True: {"reasoning_effort": "high"}, False: {"reasoning_effort": "none"}})
        for candidate in candidates:
            on, off = (self.trial_prompt(variables) for variables in candidate.values())
            if on and off and on != off:
                return candidate
        return {}

    @cached_property
    def mentions_thoughts(self) -> bool:
        return format_in_template(self.source) is not None

    @cached_property
    def thought_format(self) -> ThoughtFormat | None:
        """With the template's own spacing around the tags, where it shows that."""
        backend = self._tokenizer.backend_tokenizer
        known = format_in_template(self.source) or format_in_vocabulary(
            lambda tag: backend.token_to_id(tag) is not None
        )
        if not known or known.channel:
            return known
        thought, closed, gap = self._trial_thought.partition(REPLY)[0].rpartition(known.closing)
        if not closed or gap.strip():
            return known
        before, shown, after = thought.rpartition(known.opening)[2].partition(THOUGHT)
        if shown and not (before + after).strip():
            return replace(known, before=before, after=after, gap=gap)
        return replace(known, gap=gap)

    @cached_property
    def shows_thoughts(self) -> bool:
        """Whether it lays out a reply's reasoning, in any format."""
        return THOUGHT in self._trial_thought

    @cached_property
    def shows_tools(self) -> bool:
        return TOOL in self._trial([], tools=_TRIAL_TOOLS)

    @cached_property
    def trims_prefill(self) -> bool:
        with suppress(RowError):
            return (
                self.render([self.message("user", "?"), self.message("assistant", f"{REPLY} ")], continues=True)[-1]
                != " "
            )
        return False

    def _shows_role(self, role: str) -> bool:
        """As the first message, or as a later one."""
        question, message = self.message("user", "?"), self.message(role, REPLY)
        for messages in ([message, question], [question, message]):
            with suppress(RowError):
                if REPLY in self.render(messages):
                    return True
        return False

    def trial_prompt(self, variables: Variables) -> str:
        return self._trial([], variables)

    def before_answer(self, variables: Variables) -> str:
        """What the template writes between a prompt and the text of its answer."""
        prompt = self.trial_prompt(variables)
        before, shown, _ = self._trial([self.message("assistant", REPLY)], variables).partition(REPLY)
        return before.removeprefix(prompt) if prompt and shown and before.startswith(prompt) else ""

    def trial_call(self, arguments: object) -> str:
        """A conversation whose reply calls `TOOL`."""
        call = {"id": "call07319", "type": "function", "function": {"name": TOOL, "arguments": arguments}}
        return self._trial([self.message("assistant", "") | {"tool_calls": [call]}], tools=_TRIAL_TOOLS)

    @cached_property
    def _trial_thought(self) -> str:
        reply = self.message("assistant", REPLY) | dict.fromkeys(
            ("reasoning_content", "thinking", "reasoning"), THOUGHT
        )
        return self._trial([reply], self.switch.get(True))

    def _trial(self, reply: list[Message], variables: Variables | None = None, tools: list[Any] | None = None) -> str:
        """A question and its `reply`, if there is one. Empty if the template refuses them."""
        try:
            return self._apply([self.message("user", "?"), *reply], variables, tools, not reply, False)
        except Exception:  # the template may raise anything
            return ""

    def _apply(
        self,
        messages: list[Message],
        variables: Variables | None,
        tools: list[Any] | None,
        opens: bool,
        continues: bool,
    ) -> str:
        ending = {"add_generation_prompt": opens, "continue_final_message": continues}
        given = {"tools": tools or None, "chat_template": self.own_source, "tokenize": False}
        return str(self._tokenizer.apply_chat_template(messages, **given, **ending, **(variables or {})))

    @cached_property
    def _compiled(self) -> Template:
        """With the variables that transformers would give it."""
        source = self._tokenizer.get_chat_template(self.own_source)
        environment = _sandbox(source)
        template = environment.from_string(source)
        given = {"tools": None, "documents": None, "add_generation_prompt": True}
        template.globals = {**environment.globals, **self._tokenizer.special_tokens_map, **given}
        return template


def _sandbox(source: str) -> Environment:
    """transformers' own, with its filters and tags."""
    environment: Environment = chat_template_utils._compile_jinja_template(source).environment
    return environment


def _read(file: str) -> str:
    try:
        source = Path(file).expanduser().read_text(encoding="utf-8-sig")
        _sandbox(source)
    except TemplateSyntaxError as error:
        raise Refusal(f"prompt.chat_template={file}, line {error.lineno}: {error.message}") from None
    except (OSError, UnicodeError) as error:
        raise Refusal(f"Cannot read prompt.chat_template={file:.200}, a Jinja file: {error!s:.200}") from None
    if "messages" not in source:
        raise Refusal(f"prompt.chat_template={file} never reads `messages`. For a row's own text, use prompt.file.")
    return source
