"""Builds a row's prompt: the same token ids that transformers would give the model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from pipeline.core.options import PromptOptions
from pipeline.errors import Refusal, RowError
from pipeline.media.loader import MediaLoader
from pipeline.models.families import PRESET_FOR
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.formatter import Chat, ChatSettings
from pipeline.prompts.chat.messages import Message, edit_contents, with_text
from pipeline.prompts.chat.template import PROBE_REPLY, after_reply
from pipeline.prompts.columns.layouts import Layout, cell_text, named_layout
from pipeline.prompts.media.columns import MediaColumns
from pipeline.prompts.media.placeholders import RowMedia
from pipeline.prompts.templates.row_template import Template
from pipeline.prompts.templates.sandbox import text_size
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt, TooLong
from pipeline.prompts.tokenizing.prompt_encoder import PromptEncoder
from pipeline.prompts.truncation import Build, Edit, edit_strings, truncate

MapRows = Callable[..., Iterable[Any]]
HISTORY = "\0history"  # the key, among a row's cells, of the earlier prompt and its reply as a `TokenizedPrompt`
_CONVERSATION = "\0conversation"  # the key of a row's messages among its cells, whichever columns they came from


class FromCell(NamedTuple):
    """A template variable that is read from one of the row's cells. It may stand in for that cell."""

    column: str
    read: Callable[[object], object]  # may raise `RowError`


class Prompts(ABC):
    """Makes one task's prompts from its rows."""

    columns: list[str]  # the columns that `build` reads
    reads_whole_row = False  # so that the order of the columns counts too
    settings_columns: Sequence[str] = ()  # the columns that a row's own settings come from
    source: str | None = None  # of the template, if there is one
    column: str | None = None  # the column that holds the prompt, if there is no template
    constants: Cells = MappingProxyType({})  # the variables besides cells that the templates use

    @abstractmethod
    def build(self, cells: Cells) -> TokenizedPrompt: ...

    def build_all(self, rows: Sequence[Cells], map_rows: MapRows = map) -> list[TokenizedPrompt | RowError]:
        """Each row's prompt, or why it has none. `map_rows` may spread the rows over threads."""

        def build(cells: Cells) -> TokenizedPrompt | RowError:
            try:
                return self.build(cells)
            except RowError as error:
                return RowError(str(error))  # its traceback would keep the row's text and media alive

        return list(map_rows(build, rows))

    def settings(self, cells: Cells) -> ChatSettings:
        return ChatSettings()


class PromptBuilder(Prompts):
    """Renders a row's cells as messages, applies the chat template, lays out the media and tokenises the result.

    `constants` are template variables besides the cells, such as `choices`. A column of the same name wins.
    """

    def __init__(
        self,
        options: PromptOptions,
        checkpoint: Checkpoint,
        columns: Sequence[str],
        media: tuple[MediaColumns, MediaLoader] | None = None,
        answer_tokens: int = 0,
        constants: Cells | None = None,
        chat: Chat | None = None,
        layout: Layout | None = None,
    ) -> None:
        self._chat = chat or Chat(options, checkpoint)
        self._family, self._media_fault = checkpoint.media, checkpoint.media_fault
        self._media = media
        self._truncates = options.overflow == "truncate"
        self._encoder = PromptEncoder(checkpoint, options.chat, answer_tokens if self._truncates else 0)
        trust: Edit = str if options.special_tokens else self._encoder.special.trust
        self._escape: Edit = str if options.special_tokens else self._encoder.special.escape

        needed = media[0].needs if media else []
        sources = {name: value.column for name, value in (constants or {}).items() if isinstance(value, FromCell)}
        hidden = {name for name in columns if sources.get(name) != name}
        constants = {name: value for name, value in (constants or {}).items() if name not in hidden}
        sources = {name: column for name, column in sources.items() if name in constants}
        names = [*dict.fromkeys([*columns, *constants]), *(media[0].aliases if media else [])]
        self.source = template_source(options)
        self._template = None
        if self.source is None:
            layout = layout or named_layout(columns, (), needed)
        else:
            self._template = Template(self.source, "prompt.file" if options.file else "prompt.template", names, trust)
        self.column = layout.column if layout else None
        self._read_conversation = layout.messages if layout else None
        self._system = None if options.system is None else Template(options.system, "prompt.system", names, trust)
        self._prefill = Template(options.prefill, "prompt.prefill", names, trust) if options.prefill else None

        in_settings = [*self._chat.columns, *(self._prefill.columns if self._prefill else ())]
        self.settings_columns = [sources.get(name, name) for name in in_settings]
        rendered = {name for template in (self._template, self._system) if template for name in template.columns}
        if layout:
            rendered |= {layout.column, *layout.others}
        used = rendered.union(in_settings)
        used |= {column for name, column in sources.items() if name in used}
        self.columns = [name for name in columns if name in used or name in needed]
        self.reads_whole_row = any(own.reads_whole_row for own in (self._template, self._system, self._prefill) if own)
        self.constants = {name: value for name, value in constants.items() if name in used}
        in_conversation = (layout.column, *layout.others) if layout and layout.messages else ()
        kept_whole = *needed, *in_conversation, *sources.values()
        self._truncatable = [name for name in columns if name in rendered and name not in kept_whole]

        if options.chat and not self._chat.template.source:
            raise Refusal(
                f"{checkpoint.name} has no chat template. "
                "Use prompt.chat=false for raw completion, or give one with prompt.chat_template."
            )
        if not options.chat and self._system:
            raise Refusal("prompt.system needs prompt.chat=true. For raw completion, put its text in the template.")
        if not options.chat and self._read_conversation:
            raise Refusal("A messages column needs prompt.chat=true. For raw completion, give a prompt.template.")

    def settings(self, cells: Cells) -> ChatSettings:
        """The row's chat settings, which need only its `settings_columns`. Raises `RowError`."""
        settings = self._chat.settings(cells)
        prefill = self._encoder.special.unmarked(self._render_prefill(cells))
        return replace(settings, continues=True, prefill=prefill) if prefill else settings

    def build(self, cells: Cells, settings: ChatSettings | None = None) -> TokenizedPrompt:
        """The row's prompt, truncated if the options allow that and it is too long. Thread-safe. Raises `RowError`."""
        settings, answer = settings or self._chat.settings(cells), []
        if prefill := self._render_prefill(cells):  # never truncated
            settings, answer = replace(settings, continues=True), [{"role": "assistant", "content": prefill}]
        if self._read_conversation:
            cells = {**cells, _CONVERSATION: self._read_conversation(cells)}
        build = partial(self._build, settings=settings, answer=answer)
        try:
            return build(cells)
        except TooLong as error:
            if self._truncates:
                return self._truncated(cells, build, error)
            raise RowError(f"{error}; prompt.overflow=truncate shortens the row's text") from None

    def _render_prefill(self, cells: Cells) -> str:
        return self._render(self._prefill, cells) if self._prefill else ""

    def _render(self, template: Template, cells: Cells) -> str:
        variables = dict(cells)
        for name, value in self.constants.items():
            if name in template.columns:
                variables[name] = value.read(cells.get(value.column)) if isinstance(value, FromCell) else value
        return template.render(variables)

    def _truncated(self, cells: Cells, build: Build, error: TooLong) -> TokenizedPrompt:
        texts = {name: cells.get(name) for name in self._truncatable}

        def edited(edit: Edit) -> Cells:
            contents = {_CONVERSATION: edit_contents(cells[_CONVERSATION], edit)} if self._read_conversation else {}
            return {**cells, **edit_strings(texts, edit), **contents}

        try:
            return truncate(edited, build, self._encoder.room, error)
        except RecursionError:
            raise RowError(f"{error}, and a cell is nested too deeply to shorten") from None

    def _build(self, cells: Cells, settings: ChatSettings, answer: list[Message]) -> TokenizedPrompt:
        """Build without truncating. `answer` holds the prefill as an assistant message, or is empty."""
        media = RowMedia(self._family, *self._media, cells) if self._family and self._media else None
        messages = self._messages(cells, media)
        if self._chat.is_raw:
            text = media.as_text(messages[0]["content"]) if media else messages[0]["content"]
        else:
            text = (self._family.preamble if self._family else "") + self._chat_text(messages, answer, settings, media)
        ids = self._encoder.encode(media.expand(text) if media else text)
        return TokenizedPrompt(ids, media.locate(ids) if media else ())

    def _chat_text(
        self, messages: list[Message], answer: list[Message], settings: ChatSettings, media: RowMedia | None
    ) -> str:
        messages = messages + edit_strings(answer, self._escape)
        if media:
            messages = media.as_parts(messages)
        if (template := self._chat.template).takes_parts:
            messages = [turn | template.message(turn["role"], turn["content"]) for turn in messages]
        return self._chat.prompt(messages, settings, self._checked_and_escaped)

    def _messages(self, cells: Cells, media: RowMedia | None) -> list[Message]:
        with_media = {**cells, **(media.cells if media else {})}
        if self._read_conversation:
            # A multimodal template joins parts with nothing between them.
            separator = "" if media or self._chat.template.takes_parts else "\n"
            messages = with_text(cells[_CONVERSATION], media.mark_part if media else self._refuse_part, separator)
            messages = self._checked_and_escaped(messages)
        else:
            column = str(self.column)
            text = self._render(self._template, with_media) if self._template else cell_text(cells.get(column), column)
            messages = [{"role": "user", "content": self._checked_and_escaped(text)}]
        if self._system:
            system = self._checked_and_escaped(self._render(self._system, with_media))
            if messages[0]["role"] == "system":
                system += "\n\n" + messages.pop(0)["content"]
            messages.insert(0, {"role": "system", "content": system})
        if media:
            first = next((message for message in messages if message["role"] == "user"), messages[-1])
            first["content"] = media.unplaced([message["content"] for message in messages]) + first["content"]
        return messages

    def _refuse_part(self, part: dict[str, Any]) -> str:
        presets = (preset for kind, preset in PRESET_FOR.items() if kind in str(part.get("type")))
        hint = next((f"; it needs media.enabled=true and a model such as {preset}" for preset in presets), "")
        if self._media_fault:
            hint = f", and the model's media cannot be run: {self._media_fault}"
        raise RowError(f"a message has a part that is not text{hint}")

    def _checked_and_escaped(self, value: Any) -> Any:
        self._encoder.check_length(text_size(value))  # first, because even searching a huge cell is slow
        return edit_strings(value, self._escape, keys_too=True)


class FollowUpBuilder(PromptBuilder):
    """Builds the prompt of a follow-up task: one more turn after an earlier task's prompt and answer.

    It appends to the history's own token ids, since tokenising the history again could miss the prefix cache.
    """

    def __init__(self, options: PromptOptions, checkpoint: Checkpoint, *arguments: Any) -> None:
        if options.system is not None or (options.template is None and options.file is None):
            raise Refusal("A task that follows another needs a prompt.template or prompt.file, and no prompt.system.")
        super().__init__(options, checkpoint, *arguments)

    def _build(self, cells: Cells, settings: ChatSettings, answer: list[Message]) -> TokenizedPrompt:
        history, (message,) = cells[HISTORY], self._messages(cells, None)
        text = message["content"]
        if not self._chat.is_raw:
            earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE_REPLY}]
            text = after_reply(self._chat_text([*earlier, message], answer, settings, None))
        return TokenizedPrompt(self._encoder.encode(text, history.ids), history.media)


def template_source(options: PromptOptions) -> str | None:
    if options.file is None:
        return options.template
    if options.template is not None:
        raise Refusal("Give prompt.template or prompt.file, not both.")
    try:
        # Editors end a file with a newline that nobody meant for the model.
        source = Path(options.file).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError, RuntimeError) as error:  # the last is for an unknown ~user
        raise Refusal(f"Cannot read prompt.file={options.file}: {error}") from None
    if not source.strip():
        raise Refusal(f"prompt.file={options.file} is empty.")
    return source
