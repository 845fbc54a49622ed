"""Turns rows into the token ids that transformers would give the model."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import Refusal, RowError
from pipeline.media.loader import MediaLoader
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.families import PRESET_FOR
from pipeline.options import PromptOptions
from pipeline.prompts.built import Built, Cells, TooLong
from pipeline.prompts.chat_template import ChatTemplate
from pipeline.prompts.column_names import prompt_column
from pipeline.prompts.growth import size
from pipeline.prompts.media_columns import MediaColumns
from pipeline.prompts.messages import Message, edit_contents, parse_messages, read_messages
from pipeline.prompts.prompt_encoder import PromptEncoder
from pipeline.prompts.row_media import RowMedia
from pipeline.prompts.template import Template
from pipeline.prompts.truncation import Edit, edit_strings, truncate

__all__ = ["Built", "Cells", "PromptBuilder"]


class PromptBuilder:
    def __init__(
        self,
        options: PromptOptions,
        checkpoint: Checkpoint,
        columns: Sequence[str],
        text_columns: Sequence[str],
        media: tuple[MediaColumns, MediaLoader] | None = None,
        answer_tokens: int = 0,
        constants: Cells | None = None,
    ) -> None:
        """`constants` are what a template may use besides cells. A column of the same name comes first."""
        self._chat = ChatTemplate(checkpoint) if options.chat else None
        self._family = checkpoint.family
        self._media = media
        self._truncates = options.overflow == "truncate"
        self._encoder = PromptEncoder(checkpoint, options.chat, answer_tokens if self._truncates else 0)
        trust: Callable[[str], str] = str if options.special_tokens else self._encoder.controls.trust
        self._defuse: Callable[[str], str] = str if options.special_tokens else self._encoder.controls.defuse

        needed = media[0].needs if media else []
        constants = {name: value for name, value in (constants or {}).items() if name not in columns}
        names = [*columns, *constants, *(media[0].aliases if media else [])]
        self.source = _template_source(options)
        self._template = self._system = self.column = None
        if self.source is None:
            self.column = prompt_column(columns, text_columns, needed)
        else:
            self._template = Template(self.source, "prompt.file" if options.file else "prompt.template", names, trust)
        if options.system is not None:
            self._system = Template(options.system, "prompt.system", names, trust)
        used = {self.column, *(name for each in (self._template, self._system) if each for name in each.columns)}
        self.columns = [name for name in columns if name in used or name in needed]
        self.constants = {name: value for name, value in constants.items() if name in used}
        self._cuttable = [name for name in self.columns if name not in needed]
        self._is_conversation = str(self.column).strip().casefold() == "messages"

        if options.chat and not checkpoint.tokenizer.chat_template:
            raise Refusal(f"{checkpoint.name} has no chat template. Use prompt.chat=false for raw completion.")
        if not options.chat and self._system:
            raise Refusal("prompt.system needs prompt.chat=true. For raw completion, put its text in the template.")
        if not options.chat and self._is_conversation:
            raise Refusal("A messages column needs prompt.chat=true. For raw completion, give a prompt.template.")

    def build(self, cells: Cells) -> Built:
        """Raises `RowError`. Several threads may call it."""
        try:
            return self._build(cells)
        except TooLong as error:
            if self._truncates:
                return self._truncated(cells, error)
            raise RowError(f"{error}; prompt.overflow=truncate shortens the row's text") from None

    def _truncated(self, cells: Cells, error: TooLong) -> Built:
        texts = {name: cells.get(name) for name in self._cuttable}
        chats = {str(self.column): parse_messages(texts.pop(str(self.column)))} if self._is_conversation else {}

        def edited(edit: Edit) -> Cells:
            contents = {name: edit_contents(chat, edit) for name, chat in chats.items()}
            return {**cells, **edit_strings(texts, edit), **contents}

        try:
            return truncate(edited, self._build, self._encoder.room, error)
        except RecursionError:
            raise RowError(f"{error}, and a cell is nested too deeply to shorten") from None

    def _build(self, cells: Cells) -> Built:
        media = RowMedia(self._family, *self._media, cells) if self._family and self._media else None
        messages = self._messages(cells, media)
        if self._chat:
            text = (self._family.preamble if self._family else "") + self._chat.apply(self._as_parts(messages, media))
        else:
            text = media.as_text(messages[0]["content"]) if media else messages[0]["content"]
        ids = self._encoder.encode(media.expand(text) if media else text)
        return Built(ids, media.locate(ids) if media else ())

    def _messages(self, cells: Cells, media: RowMedia | None) -> list[Message]:
        shown = {**cells, **self.constants, **(media.cells if media else {})}
        if self._is_conversation:
            # A model that takes media has a template that joins parts with nothing between them.
            show_part, joint = media.mark_part if media else _refuse_part, "" if self._family else "\n"
            messages = self._defused(read_messages(cells.get(str(self.column)), show_part, joint))
        else:
            text = self._template.render(shown) if self._template else self._cell_text(cells)
            messages = [{"role": "user", "content": self._defused(text)}]
        if self._system:
            system = self._defused(self._system.render(shown))
            if messages[0]["role"] == "system":
                system += "\n\n" + messages.pop(0)["content"]
            messages.insert(0, {"role": "system", "content": system})
        if media:
            first = next((message for message in messages if message["role"] == "user"), messages[-1])
            first["content"] = media.unplaced([message["content"] for message in messages]) + first["content"]
        return list(messages)

    def _cell_text(self, cells: Cells) -> str:
        cell = cells.get(str(self.column))
        if cell is None or cell != cell:  # pandas writes a null as NaN
            raise RowError(f"{self.column!r} is null")
        if isinstance(cell, list | dict | bytes):
            raise RowError(f"{self.column!r} is not text; say how to show it with prompt.template")
        return str(cell)

    def _defused(self, value: Any) -> Any:
        self._encoder.check_length(size(value))  # first, as even a search through a huge cell is slow
        return self._defuse_all(value)

    def _defuse_all(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._defuse_all(item) for item in value]
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse_all(item) for key, item in value.items()}
        return self._defuse(value) if isinstance(value, str) else value

    def _as_parts(self, messages: list[Message], media: RowMedia | None) -> list[Message]:
        if media:
            return media.as_parts(messages)
        if self._family:
            return [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        return messages


def _refuse_part(part: dict[str, Any]) -> str:
    presets = (preset for kind, preset in PRESET_FOR.items() if kind in str(part.get("type")))
    mend = next((f"; it needs media.enabled=true and a model such as {preset}" for preset in presets), "")
    raise RowError(f"a message has a part that is not text{mend}")


def _template_source(options: PromptOptions) -> str | None:
    if options.file is None:
        return options.template
    if options.template is not None:
        raise Refusal("Give prompt.template or prompt.file, not both.")
    try:
        # Editors end a file with a newline that nobody meant for the model.
        source = Path(options.file).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"Cannot read prompt.file={options.file}: {error}") from None
    if not source.strip():
        raise Refusal(f"prompt.file={options.file} is empty.")
    return source
