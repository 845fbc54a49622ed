"""Turns rows into the token ids that transformers would give the model."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pipeline.errors import Refusal, RowError, first_line
from pipeline.media.loader import MediaLoader
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.families import PRESET_FOR
from pipeline.options import PromptOptions
from pipeline.prompts.control_tokens import ControlTokens
from pipeline.prompts.media_columns import MediaColumns
from pipeline.prompts.messages import Message, read_messages
from pipeline.prompts.row_media import RowMedia
from pipeline.prompts.template import Template
from pipeline.prompts.turn_encoder import TurnEncoder
from pipeline.step import Placed

Cells = Mapping[str, Any]


class Built(NamedTuple):
    ids: list[int]
    media: tuple[Placed, ...] = ()


class PromptBuilder:
    def __init__(
        self,
        options: PromptOptions,
        checkpoint: Checkpoint,
        columns: Sequence[str],
        text_columns: Sequence[str],
        media: tuple[MediaColumns, MediaLoader] | None = None,
        answer_tokens: int = 0,
    ) -> None:
        self._chat = options.chat
        self._tokenizer = checkpoint.tokenizer
        self._architecture = checkpoint.architecture
        self._family = checkpoint.family
        self._media = media
        self._answer_tokens = answer_tokens
        self._encoder = checkpoint.tokenizer.backend_tokenizer
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._controls = ControlTokens(self._encoder)
        self._turns = TurnEncoder(self._encoder)
        trust: Callable[[str], str] = str if options.special_tokens else self._controls.trust
        self._defuse: Callable[[str], str] = str if options.special_tokens else self._controls.defuse

        needed = media[0].needs if media else []
        names = [*columns, *(media[0].aliases if media else [])]
        self.source = _template_source(options)
        self._template = self._system = self.column = None
        if self.source is None:
            self.column = _prompt_column(columns, text_columns, needed)
        else:
            self._template = Template(self.source, "prompt.file" if options.file else "prompt.template", names, trust)
        if options.system is not None:
            self._system = Template(options.system, "prompt.system", names, trust)
        used = {self.column, *(name for each in (self._template, self._system) if each for name in each.columns)}
        self.columns = [name for name in columns if name in used or name in needed]

        if options.chat and not self._tokenizer.chat_template:
            raise Refusal(f"{checkpoint.name} has no chat template. Use prompt.chat=false for raw completion.")
        if not options.chat and self._system:
            raise Refusal("prompt.system needs prompt.chat=true. For raw completion, put its text in the template.")
        if not options.chat and self.column == "messages":
            raise Refusal("A messages column needs prompt.chat=true. For raw completion, give a prompt.template.")

    def build(self, cells: Cells) -> Built:
        """Raises `RowError`. Several threads may call it."""
        media = RowMedia(self._family, *self._media, cells) if self._family and self._media else None
        messages = self._messages(cells, media)
        if self._chat:
            text = self._apply_chat_template(messages, media)
        else:
            text = media.as_text(messages[0]["content"]) if media else messages[0]["content"]
        ids = self._encode(media.expand(text) if media else text)
        return Built(ids, media.locate(ids) if media else ())

    def _messages(self, cells: Cells, media: RowMedia | None) -> list[Message]:
        shown = {**cells, **media.cells} if media else cells
        if self.column == "messages":
            # A model that takes media has a template that joins parts with nothing between them.
            show_part, joint = media.mark_part if media else _refuse_part, "" if self._family else "\n"
            messages = self._defuse_all(read_messages(cells.get("messages"), show_part, joint))
        else:
            text = self._template.render(shown) if self._template else self._cell_text(cells)
            messages = [{"role": "user", "content": self._defuse(text)}]
        if self._system:
            system = self._defuse(self._system.render(shown))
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

    def _defuse_all(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._defuse_all(item) for item in value]
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse_all(item) for key, item in value.items()}
        return self._defuse(value) if isinstance(value, str) else value

    def _apply_chat_template(self, messages: list[Message], media: RowMedia | None) -> str:
        if media:
            messages = media.as_parts(messages)
        elif self._family:
            messages = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
        try:
            text = str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # the template is the checkpoint's, and may raise anything
            raise RowError(f"the model's chat template refused the row: {first_line(error)}") from None
        return self._family.preamble + text if self._family else text

    def _token_ids(self, text: str) -> list[int]:
        defused = self._controls.is_defused(text)
        # A tokenizer leaves BOS to its chat template, and a processor does not.
        framed = not self._chat or bool(self._family)
        if not framed and not defused:
            return self._turns.encode(text)
        encoder = self._controls.tokenizer_for_defused if defused else self._encoder
        ids = list(encoder.encode_batch_fast([text], add_special_tokens=framed)[0].ids)
        return ids[1:] if framed and ids[:2] == [self._tokenizer.bos_token_id] * 2 else ids

    def _encode(self, text: str) -> list[int]:
        try:
            ids = self._token_ids(text)
        except (TypeError, UnicodeError):
            raise RowError("the prompt is not valid Unicode") from None
        context_length = self._architecture.context_length
        if not ids:
            raise RowError("the prompt is empty")
        if len(ids) >= context_length:
            raise RowError(f"the prompt has {len(ids)} tokens, and the model's context holds {context_length}")
        if max(ids) >= self._architecture.vocabulary_size:
            raise RowError(f"the tokenizer gave token {max(ids)}, which the model does not have")
        return ids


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


def _prompt_column(columns: Sequence[str], strings: Sequence[str], media: Sequence[str]) -> str:
    text_columns = [name for name in strings if name not in media]
    for name in ("messages", "prompt", "text"):
        if name in columns and name not in media:
            return name
    if len(text_columns) == 1:
        return text_columns[0]
    if media and not text_columns:
        raise Refusal("The dataset has media and no text. Ask something, as in prompt.template='Describe this.'")
    example = next(iter(text_columns or columns), "column")
    example = example if example.isidentifier() else f'row["{example}"]'
    raise Refusal(
        f"Which column is the prompt? The columns are: {', '.join(columns)}.\n"
        f"Give a template, such as prompt.template='Summarise: {{{{ {example} }}}}'."
    )
