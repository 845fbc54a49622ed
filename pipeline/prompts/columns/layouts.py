"""Finds the prompt's columns when there is no template, from the usual layouts of chat and instruction data."""

import json
import re
from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.core.compatibility import LAYOUTS, Behaviour
from pipeline.errors import Refusal, RowError
from pipeline.prompts.chat.messages import SPEAKER_KEYS, TEXT_KEYS, parse_messages
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tables.nulls import is_null

_PROMPT_NAMES = ("messages", "prompt", "text")
_CONVERSATION_NAMES = ("conversations", "conversation", "chat", "dialog", "dialogue")
_SYSTEM_NAMES = ("system", "system_prompt")
# Columns with these names hold messages that come before the question, or that answer it.
_NOT_THE_QUESTION = ("history", "context", "chosen", "rejected", "completion", "response", "output", "answer")


class Layout(NamedTuple):
    """The columns that a prompt is read from, and how to read them."""

    column: str
    others: tuple[str, ...] = ()  # further columns that `messages` reads
    messages: Callable[[Cells], list[Any]] | None = None  # reads a row's conversation. None if `column` is plain text
    is_guessed: bool = False

    def note(self, columns: Sequence[str], has_system: bool) -> str | None:
        """A note if the columns were guessed, or a likely one is unread. `has_system` means prompt.system is set."""
        read = (self.column, *self.others)
        expected = [*_CONVERSATION_NAMES, "instruction", *([] if self.messages else ["tools"])]
        expected += [] if has_system else [*_SYSTEM_NAMES, "systeminstruction"]
        unread = [column for column in columns if column.strip().casefold() in expected and column not in read]
        if not (unread or self.is_guessed):
            return None
        rest = f", and not from {' or '.join(map(repr, unread))}" if unread else ""
        return f"The prompt is made from {' and '.join(map(repr, read))}{rest}. A prompt.template chooses the columns."


def named_layout(columns: Sequence[str], strings: Sequence[str], media: Sequence[str]) -> Layout:
    """Use the column `messages`, `prompt` or `text`, or else the only one of `strings`. Raises `Refusal`."""
    column = _first(_PROMPT_NAMES, [name for name in columns if name not in media])
    if column is None:
        texts = [name for name in strings if name not in media]
        if media and not texts:
            raise Refusal("The dataset has media and no text. Ask something, as in prompt.template='Describe this.'")
        if len(texts) != 1:
            raise _which_column(columns, texts)
        column = texts[0]
    if column.strip().casefold() == "messages":
        return Layout(column, messages=lambda cells: parse_messages(cells.get(column), column))
    return Layout(column)


def find_layout(
    schema: pa.Schema,
    columns: Sequence[str],
    media: Sequence[str],
    settings: Container[str | None],
    is_chat: bool,
    behaviour: Behaviour,
) -> Layout:
    """Recognise the dataset's layout. `settings` are columns that options use for other things. Raises `Refusal`."""
    fields = [field for field in schema if field.name not in media]
    strings = [field.name for field in fields if _is_string(field.type)]
    chats = [field.name for field in fields if _holds_messages(field.type)]
    nested = [field.name for field in fields if field.name not in settings and _has_nested_string(field.type)]
    named = _first(_PROMPT_NAMES, [column for column in columns if column not in media])
    if named and (named not in chats or named.strip().casefold() == "messages"):
        return named_layout(columns, strings, media)

    system = _first(_SYSTEM_NAMES, strings)
    chat = named or _first(_CONVERSATION_NAMES, chats)
    instruction = None if chat or not is_chat else _instruction(fields, system)
    if not (chat or instruction):
        questions = [name for name in chats if name.strip().casefold() not in _NOT_THE_QUESTION]
        as_json = _first(_CONVERSATION_NAMES, strings) if is_chat else None
        chat = as_json or (questions[0] if len(questions) == 1 else None)
    if chat and behaviour.has(LAYOUTS):
        return _conversation(chat, system, bool(media), may_be_plain=strings == [chat])
    if instruction and (instruction.others or len(strings) > 1) and behaviour.has(LAYOUTS):
        if set(nested) <= set(instruction.others):
            return instruction
        raise _which_column(columns, strings)  # the instruction may be about the text in a nested column
    if len(strings) == 1 and nested and behaviour.has(LAYOUTS):
        raise _which_column(columns, strings)  # the only string column may be just an id
    return named_layout(columns, strings, media)


def cell_text(cell: object, column: str | None, option: str = "prompt.template") -> str:
    """The cell as text. If it is not text, the error suggests a template in `option`."""
    if is_null(cell):
        raise RowError(f"{column!r} is null")
    if isinstance(cell, list | dict | bytes):
        raise RowError(f"{column!r} is not text; say how to show it with {option}")
    return str(cell)


def _which_column(columns: Sequence[str], strings: Sequence[str]) -> Refusal:
    example = next(iter(strings or columns), "column")
    example = example if example.isidentifier() else f'row["{example}"]'
    return Refusal(
        f"Which column is the prompt? The columns are: {', '.join(columns)}.\n"
        f"Give a template, such as prompt.template='Summarise: {{{{ {example} }}}}'."
    )


def _conversation(column: str, system: str | None, has_media: bool, may_be_plain: bool) -> Layout:
    """A column of messages under any name, as in ShareGPT. If it `may_be_plain`, other text is a user message."""

    def messages(cells: Cells) -> list[Any]:
        cell = cells.get(column)
        is_plain = isinstance(cell, str) and not re.match(r"\s*\[\s*\{", cell)
        if is_plain and not may_be_plain:
            raise RowError(f"{column!r} is not a list of messages; choose the prompt's columns with prompt.template")
        turns = [{"role": "user", "content": cell}] if is_plain else parse_messages(cell, column)
        turns = list(map(_with_image_parts, turns)) if has_media else turns
        has_system = isinstance(turns[0], dict) and turns[0].get("role") == "system"
        return turns if has_system else [*_turn("system", cells, system), *turns]

    return Layout(column, (system,) if system else (), messages, is_guessed=not may_be_plain)


def _with_image_parts(message: Any) -> Any:
    """Turn each `<image>`, which marks the place of one of the row's images in LLaVA's data, into an image part."""
    if not isinstance(message, dict) or not isinstance(text := message.get("content"), str) or "<image>" not in text:
        return message
    pieces = filter(None, re.split(r"\n?(<image>)\n?", text))
    return message | {"content": [{"type": "image"} if piece == "<image>" else {"text": piece} for piece in pieces]}


def _instruction(fields: list[pa.Field], system: str | None) -> Layout | None:
    """An instruction and its input or context, as in Alpaca and Dolly. The column of answers is not read."""
    names = [field.name for field in fields]
    if not (column := find_column("instruction", [field.name for field in fields if _is_string(field.type)])):
        return None
    subjects = [found for name in ("input", "context") if (found := find_column(name, names))]
    history = find_column("history", names)

    def messages(cells: Cells) -> list[Any]:
        if not _turn("user", cells, column):
            raise RowError(f"{column!r} is null")
        text = "\n\n".join(turn["content"] for name in (column, *subjects) for turn in _turn("user", cells, name))
        return [*_turn("system", cells, system), *_history(cells, history), {"role": "user", "content": text}]

    return Layout(column, tuple(name for name in (*subjects, system, history) if name), messages, is_guessed=True)


def _turn(role: str, cells: Cells, column: str | None) -> list[dict[str, str]]:
    """A list with the cell as a message, or an empty list for an empty cell. A list of texts becomes paragraphs."""
    cell = cells.get(column) if column else None
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        cell = "\n\n".join(cell)
    return [] if is_null(cell) or cell == "" else [{"role": role, "content": cell_text(cell, column)}]


def _history(cells: Cells, column: str | None) -> list[Any]:
    """The earlier turns in a cell, which holds messages or [question, answer] pairs."""
    items = (cells.get(column) if column else None) or []
    with suppress(ValueError, RecursionError):
        items = json.loads(items) if isinstance(items, str) else items
    if isinstance(items, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        roles = ("user", "assistant")
        return [{"role": role, "content": text} for pair in items for role, text in zip(roles, pair, strict=True)]
    if isinstance(items, list) and all(isinstance(item, dict) for item in items):
        return parse_messages(items, str(column))
    raise RowError(f"{column!r} is not earlier turns; choose the prompt's columns with prompt.template")


def _first(names: Sequence[str], columns: Sequence[str]) -> str | None:
    return next(filter(None, (find_column(name, columns) for name in names)), None)


def _is_string(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def _holds_messages(kind: pa.DataType) -> bool:
    if not (pa.types.is_list(kind) or pa.types.is_large_list(kind)) or not pa.types.is_struct(kind.value_type):
        return False
    keys = {field.name for field in kind.value_type}
    return not keys.isdisjoint(SPEAKER_KEYS) and not keys.isdisjoint(TEXT_KEYS)


def _has_nested_string(kind: pa.DataType) -> bool:
    children = [kind.field(index).type for index in range(kind.num_fields)]
    return any(_is_string(child) or _has_nested_string(child) for child in children)
