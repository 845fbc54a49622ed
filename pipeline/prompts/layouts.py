"""Which columns are the prompt when there is no template: the usual layouts of chat and instruction data."""

import json
import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.core.compatibility import LAYOUTS, Behaviour
from pipeline.errors import RowError
from pipeline.prompts.built import Cells
from pipeline.prompts.column_names import find_column, prompt_column, which_column
from pipeline.prompts.messages import SPEAKER_KEYS, TEXT_KEYS, parse_messages

_CONVERSATION_NAMES = ("conversations", "conversation", "chat", "dialog", "dialogue")
_SYSTEM_NAMES = ("system", "system_prompt")
# Messages under these names come before the question, or answer it.
_NOT_THE_QUESTION = ("history", "context", "chosen", "rejected", "completion", "response", "output", "answer")


class Layout(NamedTuple):
    column: str
    others: tuple[str, ...] = ()  # further columns that `messages` reads
    messages: Callable[[Cells], list[Any]] | None = None  # of a row, unless `column` is plain text
    is_guessed: bool = False

    def note(self, columns: Sequence[str], has_system: bool) -> str | None:
        """For the user, if the choice of columns may surprise. With `has_system`, an option gives the system prompt."""
        read = (self.column, *self.others)
        expected = [*_CONVERSATION_NAMES, "instruction", *([] if self.messages else ["tools"])]
        expected += [] if has_system else [*_SYSTEM_NAMES, "systeminstruction"]
        unread = [column for column in columns if column.strip().casefold() in expected and column not in read]
        if not (unread or self.is_guessed):
            return None
        rest = f", and not from {' or '.join(map(repr, unread))}" if unread else ""
        return f"The prompt is made from {' and '.join(map(repr, read))}{rest}. A prompt.template chooses the columns."


def named_layout(columns: Sequence[str], strings: Sequence[str], media: Sequence[str]) -> Layout:
    """The column `messages`, `prompt` or `text`, or else the only one of `strings`. Raises `Refusal`."""
    column = prompt_column(columns, strings, media)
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
    """`settings` are the columns that options name, such as that of right answers. Raises `Refusal`."""
    fields = [field for field in schema if field.name not in media]
    strings = [field.name for field in fields if _is_string(field.type)]
    chats = [field.name for field in fields if _holds_messages(field.type)]
    nested = [
        field.name for field in fields if field.name not in settings and any(map(_is_string, _leaves(field.type)))
    ]
    named = _first(("messages", "prompt", "text"), [column for column in columns if column not in media])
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
        raise which_column(columns, strings)  # the instruction may be about that text
    if len(strings) == 1 and nested and behaviour.has(LAYOUTS):
        raise which_column(columns, strings)  # the lone string may be only an id
    return named_layout(columns, strings, media)


def _conversation(column: str, system: str | None, has_media: bool, may_be_plain: bool) -> Layout:
    """Messages under any name, as ShareGPT has them."""

    def messages(cells: Cells) -> list[Any]:
        cell = cells.get(column)
        if isinstance(cell, str) and not re.match(r"\s*\[\s*\{", cell):
            if not may_be_plain:
                raise RowError(
                    f"{column!r} is not a list of messages; choose the prompt's columns with prompt.template"
                )
            cell = [{"role": "user", "content": cell}]
        turns = parse_messages(cell, column)
        turns = list(map(_with_image_parts, turns)) if has_media else turns
        has_system = isinstance(turns[0], dict) and turns[0].get("role") == "system"
        return turns if has_system else [*_turn("system", cells, system), *turns]

    return Layout(column, (system,) if system else (), messages, is_guessed=not may_be_plain)


def _with_image_parts(message: Any) -> Any:
    """LLaVA's data has <image>, on a line of its own, where a picture of the row belongs."""
    if not isinstance(message, dict) or not isinstance(text := message.get("content"), str) or "<image>" not in text:
        return message
    pieces = filter(None, re.split(r"\n?(<image>)\n?", text))
    return message | {"content": [{"type": "image"} if piece == "<image>" else {"text": piece} for piece in pieces]}


def _instruction(fields: list[pa.Field], system: str | None) -> Layout | None:
    """An instruction and what it is about, as Alpaca and Dolly have them. The column of answers is not read."""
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
    """The cell as a message, unless it is empty. A list of texts becomes paragraphs."""
    cell = cells.get(column) if column else None
    if isinstance(cell, list) and all(isinstance(item, str) for item in cell):
        cell = "\n\n".join(cell)
    if isinstance(cell, list | dict | bytes):
        raise RowError(f"{column!r} is not text; say how to show it with prompt.template")
    return [] if cell is None or cell != cell or cell == "" else [{"role": role, "content": str(cell)}]


def _history(cells: Cells, column: str | None) -> list[Any]:
    """Earlier messages, or [question, answer] pairs."""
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


def _leaves(kind: pa.DataType) -> Iterator[pa.DataType]:
    """The types inside a nested one."""
    for index in range(kind.num_fields):
        inner = kind.field(index).type
        yield from _leaves(inner) if inner.num_fields else [inner]
