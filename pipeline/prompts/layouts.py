"""Which columns are the prompt when there is no template: the usual layouts of chat and instruction data."""

import json
import re
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.compatibility import LAYOUTS, Behaviour
from pipeline.errors import RowError
from pipeline.prompts.built import Cells
from pipeline.prompts.column_names import find_column, prompt_column, which_column
from pipeline.prompts.messages import SPEAKER_KEYS, TEXT_KEYS, parse_messages

_CONVERSATION_NAMES = ("conversations", "conversation", "chat", "dialog", "dialogue")


class Layout(NamedTuple):
    column: str
    others: tuple[str, ...] = ()  # further columns that `messages` reads
    messages: Callable[[Cells], list[Any]] | None = None  # of a row, unless `column` is plain text
    passed_over: str | None = None  # a column that the user may have meant instead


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
    named = _first(("messages", "prompt", "text"), [column for column in columns if column not in media])
    known_chat = _first(_CONVERSATION_NAMES, chats + strings)
    chat = named if named in chats else known_chat or (chats[0] if len(chats) == 1 else None)
    instruction = find_column("instruction", strings)
    has_nested_text = any(any(map(_is_string, _leaves(field.type))) for field in fields if field.name not in settings)

    if named and named.strip().casefold() == "messages":
        return named_layout(columns, strings, media)
    if named and named not in chats:
        return Layout(named, passed_over=instruction or (chat if chat in chats else None))
    if chat and (is_chat or chat in chats) and behaviour.has(LAYOUTS):
        return _conversation(chat, _first(("system", "system_prompt"), strings), bool(media))
    if instruction and is_chat and (len(strings) > 1 or has_nested_text) and behaviour.has(LAYOUTS):
        return _instruction(instruction, strings, find_column("history", columns))
    if len(strings) == 1 and has_nested_text and behaviour.has(LAYOUTS):
        raise which_column(columns, strings)  # the lone string may be only an id
    return named_layout(columns, strings, media)


def _conversation(column: str, system: str | None, has_media: bool) -> Layout:
    """Messages under any name, as ShareGPT has them. A cell that is plain text is one message."""

    def messages(cells: Cells) -> list[Any]:
        cell = cells.get(column)
        if isinstance(cell, str) and not re.match(r"\s*\[\s*\{", cell):
            cell = [{"role": "user", "content": cell}]
        turns = parse_messages(cell, column)
        turns = list(map(_with_image_parts, turns)) if has_media else turns
        has_system = isinstance(turns[0], dict) and turns[0].get("role") == "system"
        return turns if has_system else [*_turn("system", cells, system), *turns]

    return Layout(column, (system,) if system else (), messages)


def _with_image_parts(message: Any) -> Any:
    """LLaVA's data has <image>, on a line of its own, where a picture of the row belongs."""
    if not isinstance(message, dict) or not isinstance(text := message.get("content"), str) or "<image>" not in text:
        return message
    pieces = filter(None, re.split(r"\n?(<image>)\n?", text))
    return message | {"content": [{"type": "image"} if piece == "<image>" else {"text": piece} for piece in pieces]}


def _instruction(column: str, strings: Sequence[str], history: str | None) -> Layout:
    """An instruction and what it is about, as Alpaca and Dolly have them. The column of answers is not read."""
    subject, system = _first(("input", "context"), strings), _first(("system", "system_prompt"), strings)

    def messages(cells: Cells) -> list[Any]:
        if not _turn("user", cells, column):
            raise RowError(f"{column!r} is null")
        text = "\n\n".join(turn["content"] for name in (column, subject) for turn in _turn("user", cells, name))
        return [*_turn("system", cells, system), *_exchanges(cells, history), {"role": "user", "content": text}]

    return Layout(column, tuple(name for name in (subject, system, history) if name), messages)


def _turn(role: str, cells: Cells, column: str | None) -> list[dict[str, str]]:
    """The cell as a message, unless it is empty."""
    cell = cells.get(column) if column else None
    return [] if cell is None or cell != cell or cell == "" else [{"role": role, "content": str(cell)}]


def _exchanges(cells: Cells, column: str | None) -> list[dict[str, Any]]:
    pairs = (cells.get(column) if column else None) or []
    with suppress(ValueError, RecursionError):
        pairs = json.loads(pairs) if isinstance(pairs, str) else pairs
    if not isinstance(pairs, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in pairs):
        raise RowError(f"{column!r} should be a list of [question, answer] pairs")
    roles = ("user", "assistant")
    return [{"role": role, "content": text} for pair in pairs for role, text in zip(roles, pair, strict=True)]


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
