"""Applies a chat template under the settings that the job and each row give: thinking, tools, variables and prefill."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from pipeline.core.compatibility import CHANNELS, CHAT_COLUMNS, LABELS_AFTER_THOUGHT, Behaviour
from pipeline.core.notices import Notices
from pipeline.core.options import PromptOptions
from pipeline.errors import Refusal, RowError, first_line, suggestion
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.messages import Message, with_arguments
from pipeline.prompts.chat.reasoning_formats import THINK, ReasoningFormat
from pipeline.prompts.chat.template import PROBE_ARGUMENTS, ChatTemplate, Variables
from pipeline.prompts.chat.tools import Tools, read_tools, read_tools_option
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.prompts.tokenizing.prompt_encoder import PromptEncoder
from pipeline.tables.nulls import is_null

_CHAT_OPTIONS = ("thinking", "chat_template", "chat_template_kwargs", "tools", "tool_choice", "prefill")
_STANDARD_ROLES = ("system", "user", "assistant", "tool")
NO_TOOLS = "the model's chat template has no place for tools"
UNSEEN_TOOL = f"{NO_TOOLS}, so the model is made to call one whose description it has not seen."


@dataclass(frozen=True)
class ChatSettings:
    """The chat settings of one row."""

    thinking: bool | None = None  # None leaves it to the template
    variables: str = "{}"  # chat_template_kwargs, as JSON so that the settings are hashable
    tools: Tools | None = None
    continues: bool = False  # the last message is the start of the answer, as with continue_final_message
    prefill: str = ""  # the text of that message
    is_raw: bool = False  # raw completion: no chat template, and the answer continues the prompt's text


def given_chat_options(options: PromptOptions) -> list[str]:
    """The names of the chat options that are not at their defaults."""
    return [name for name in _CHAT_OPTIONS if getattr(options, name) != getattr(PromptOptions(), name)]


class Chat:
    """Turns a row's messages and settings into the text of its prompt, for one task.

    `columns` are the dataset's, and may hold each row's tools and variables. Raises `Refusal` for unusable options.
    """

    def __init__(
        self,
        options: PromptOptions,
        checkpoint: Checkpoint,
        columns: Sequence[str] = (),
        has_conversations: bool = False,
        behaviour: Behaviour | None = None,
        is_follow_up: bool = False,
    ) -> None:
        self._options, self._checkpoint, self.is_follow_up = options, checkpoint, is_follow_up
        self.behaviour = behaviour or Behaviour()
        self.is_raw = not options.chat
        self.template = ChatTemplate(checkpoint, options.chat_template)
        self.notices = Notices("the chat")
        self.scores_labels = False
        self.has_prefill = bool(options.prefill)
        self._before_answer = lru_cache(64)(lambda variables: self.template.before_answer(json.loads(variables)))
        if self.is_raw and (given := given_chat_options(options)):
            raise Refusal(f"prompt.{given[0]} needs prompt.chat=true.")

        reads_tools_column = has_conversations and options.tools is not False
        self._tools_column = self._optional_column("tools", columns) if reads_tools_column else None
        self._variables_column = self._optional_column("chat_template_kwargs", columns)
        self.columns = [column for column in (self._tools_column, self._variables_column) if column]
        self.tools = read_tools_option(options.tools) if options.tools else None
        self.may_call = bool(self.tools or self._tools_column) and options.tool_choice != "none"
        self.defaults = self._read_job_settings()

    @cached_property
    def reasoning_format(self) -> ReasoningFormat | None:
        """The template's reasoning format. A folder that the first release began knows only `<think>` tags."""
        found = self.template.reasoning_format
        return found if found is None or found.tag == THINK.tag or self.behaviour.has(CHANNELS) else None

    @property
    def facts(self) -> dict[str, object]:
        """The contents of the files that the options name, for the job's fingerprint."""
        tools = self.tools.text if self.tools else self._options.tools and "[]"
        contents = {"prompt.chat_template": self.template.custom_source, "prompt.tools": tools}
        return {option: content for option, content in contents.items() if content is not None}

    def for_labels(self) -> "Chat":
        """This chat for a task that scores labels: its prompts end where the answer begins, with no room to reason."""
        can_reason = not self.is_raw and (self.template.mentioned_format or self.template.thinking_switch)
        if can_reason and not self.behaviour.has(LABELS_AFTER_THOUGHT):
            return self
        chat = copy(self)
        chat.scores_labels = True
        if self.defaults.thinking is None:
            chat.defaults = replace(self.defaults, thinking=False)
        return chat

    def settings(self, cells: Cells) -> ChatSettings:
        """The job's settings, overridden by the row's cells. Raises `RowError`."""
        settings = self.defaults
        if column := self._variables_column:
            settings = self.with_variables(settings, _unless_empty(cells.get(column)) or {}, repr(column))
        if column := self._tools_column:
            tools = self._tools_of(_unless_empty(cells.get(column)), column)
            settings = replace(settings, tools=self.offered_tools(tools))
        return settings

    def offered_tools(self, tools: Tools | None) -> Tools | None:
        """Apply the job's `prompt.tool_choice` to these tools. Raises `RowError`."""
        choice = self._options.tool_choice
        if choice in ("auto", "none"):
            return tools if choice == "auto" else None
        if not tools:
            raise RowError(f"prompt.tool_choice is {choice}, and the row has no tools")
        return tools.forcing(None if choice == "required" else choice, "prompt.tool_choice")

    def with_variables(self, settings: ChatSettings, given: Any, source: str) -> ChatSettings:
        """Add template variables from a mapping or its JSON. They may turn thinking on or off. Raises `RowError`."""
        try:
            variables = json.loads(given) if isinstance(given, str) else given
            if not isinstance(variables, dict):
                raise ValueError("it is not a mapping")
            merged = json.dumps(json.loads(settings.variables) | variables, ensure_ascii=False)
        except (ValueError, TypeError, RecursionError) as error:
            raise RowError(f"{source} should map names to JSON values: {first_line(error)}") from None
        for name in variables:
            if name in self.template.reserved_names:
                raise RowError(f"{source} may not set {name!r}")
            if name != "enable_thinking" and name not in self.template.variable_names:
                near = suggestion(name, self.template.variable_names)
                self.notices.warn(f"{source} has {name!r:.60}, which the model's chat template never reads.{near}")
        return replace(settings, variables=merged, thinking=self._thinking_set_by(variables, settings.thinking))

    def variables(self, settings: ChatSettings) -> Variables:
        """The variables to render the template with, including those that turn thinking on or off."""
        variables: Variables = {} if settings.variables == "{}" else json.loads(settings.variables)
        if settings.thinking is None:
            return variables
        return {**variables, **self.template.thinking_switch.get(settings.thinking, {})}

    def prompt(self, messages: list[Message], settings: ChatSettings, escape: Callable[[Any], Any]) -> str:
        """The prompt's text. `escape` is applied to the text of the tools and variables. Raises `RowError`."""
        variables, tools = self.variables(settings), escape(settings.tools.listed) if settings.tools else None
        if messages[-1]["role"] == "assistant" and not settings.continues:
            self.notices.warn(
                "a conversation ends with the assistant's turn, and the model sees that before it answers."
            )
        messages = [turn if turn["role"] in _STANDARD_ROLES else self._with_known_role(turn) for turn in messages]
        if any("tool_calls" in message for message in messages):
            messages = with_arguments(messages, self._arguments_type)
        text = self.template.render(messages, variables and escape(variables), tools, settings.continues)
        if not settings.continues and (settings.thinking is False or self.scores_labels):
            return text + self._text_to_skip_reasoning(text, settings)
        return text

    def untrimmed(self, prompt: Sequence[int], settings: ChatSettings) -> Sequence[int]:
        """Put back the whitespace that the template trimmed from the end of a prefill, or return `prompt` itself."""
        spaces = settings.prefill.removeprefix(settings.prefill.rstrip())
        if not spaces or not self.template.trims_prefill:
            return prompt
        return self._encoder.join(list(map(int, prompt)), spaces)

    def leading_space(self, settings: ChatSettings) -> str:
        """The whitespace that the template puts before an answer, and that the model has therefore learnt to write."""
        if settings.is_raw or settings.continues:
            return ""
        lead: str = self._before_answer(json.dumps(self.variables(settings)))
        return lead if lead.isspace() else ""

    @cached_property
    def _encoder(self) -> PromptEncoder:
        return PromptEncoder(self._checkpoint, True, 0)

    def _with_known_role(self, message: Message) -> Message:
        """The message with a role that the template knows. Raises `RowError`, since the template would drop it."""
        if self.template.renders_role(role := message["role"]):
            return message
        if role == "developer":
            return message | {"role": "system"}
        raise RowError(f"the model's chat template has no place for a message with the role {role!r:.40}")

    def _read_job_settings(self) -> ChatSettings:
        options = self._options
        settings = ChatSettings(None if options.thinking == "auto" else options.thinking, is_raw=self.is_raw)
        try:
            settings = replace(settings, tools=self.tools and self.offered_tools(self.tools))
            if options.chat_template_kwargs:
                settings = self.with_variables(settings, options.chat_template_kwargs, "prompt.chat_template_kwargs")
        except RowError as error:
            raise Refusal(f"{error}.".replace("?.", "?")) from None
        if options.thinking not in ("auto", settings.thinking):
            raise Refusal("prompt.thinking and prompt.chat_template_kwargs disagree on thinking. Give one.")
        if options.tool_choice != "auto" and not (self.tools or self._tools_column):
            raise Refusal("prompt.tool_choice needs prompt.tools, or a tools column beside messages.")
        if settings.tools and not self.template.shows_tools:
            if not settings.tools.forced:
                raise Refusal(f"prompt.tools is set, and {NO_TOOLS}. Use another model, or prompt.chat_template.")
            self.notices.warn(UNSEEN_TOOL)
        return settings

    def _tools_of(self, cell: Any, column: str) -> Tools | None:
        if cell is None:
            return self.tools
        if "{" not in str(cell) and str(cell).strip() != "[]":  # a column that only shares the name
            self.notices.warn(f"the column {column!r} has cells that are not lists of functions. Those are not read.")
            return self.tools
        if not self.template.shows_tools:
            self.notices.warn(f"{NO_TOOLS}, so the model does not see the column {column!r}.")
            if self._options.tool_choice == "auto":
                return None
        try:
            return read_tools(cell, repr(column))
        except RowError as error:
            raise RowError(f"{error}; prompt.tools=false leaves the column unread") from None

    def _optional_column(self, name: str, columns: Sequence[str]) -> str | None:
        column = None if self.is_raw else find_column(name, columns)
        return column if column and self.behaviour.has(CHAT_COLUMNS) else None

    def _thinking_set_by(self, variables: Variables, otherwise: bool | None) -> bool | None:
        """Whether these variables turn thinking on or off, or `otherwise` if they do neither."""
        for is_on in (True, False):
            for switch in (self.template.thinking_switch.get(is_on), {"enable_thinking": is_on}):
                if switch and switch.items() <= variables.items():
                    return is_on
        return otherwise

    def _text_to_skip_reasoning(self, prompt: str, settings: ChatSettings) -> str:
        """The text to append to `prompt`, so that the model writes its answer next and not its reasoning."""
        format, template = self.reasoning_format, self.template
        if format and prompt.rstrip().endswith(opening := format.opening.rstrip()):
            written, rest = prompt.rpartition(opening)[2], format.empty.removeprefix(opening)
            return rest.removeprefix(written) if rest.startswith(written) else format.closing + format.to_answer
        if format and format.header:  # the answer's header would rule out a tool call, which has its own
            return format.header if self.scores_labels or not settings.tools else ""
        if (before := self._before_answer(json.dumps(self.variables(settings)))).strip():
            return str(before)
        if not format or not self.scores_labels:
            return ""
        if template.thinking_switch:
            return format.empty if settings.thinking else ""
        # Some templates leave it to the model to open its reasoning, and mention the tags only to strip earlier turns.
        return format.empty if template.mentioned_format and not template.renders_reasoning else ""

    @cached_property
    def _arguments_type(self) -> type | None:
        """The type that the template needs for the arguments of a past tool call. None if it takes both."""
        as_mapping, as_text = map(self.template.probe_call, (PROBE_ARGUMENTS, json.dumps(PROBE_ARGUMENTS)))
        return None if as_mapping == as_text else dict if as_mapping else str


def _unless_empty(cell: Any) -> Any:
    with suppress(TypeError):  # pandas' NA is neither true nor false
        if is_null(cell) or (isinstance(cell, str) and cell.strip() in ("", "null")):
            return None
    return cell
