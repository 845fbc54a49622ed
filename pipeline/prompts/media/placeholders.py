"""A row's media, from its cells to its placeholders.

Until the chat template is applied, each source is a mark in the text, so a template can put it anywhere.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any
from urllib.parse import quote

from pipeline.core.step import MediaPlaceholder
from pipeline.errors import RowError
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader
from pipeline.media.source import Kind, Source, source_of_part
from pipeline.models.families.family import Family
from pipeline.prompts.media_columns import MediaColumns
from pipeline.prompts.messages import Message
from pipeline.prompts.tokenizing.special_tokens import new_marker


@dataclass(frozen=True, repr=False)
class _Mark:
    """Not a string, so that a template which treats it as the cell's text gets an error."""

    text: str
    kind: Kind | None

    def __repr__(self) -> str:
        return self.text


class _Marks(list[_Mark]):
    """A cell's sources. Printed, it places them all."""

    def __repr__(self) -> str:
        return "".join(map(repr, self))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Marks(found) if isinstance(index, slice) else found


class RowMedia:
    def __init__(self, family: Family, columns: MediaColumns, loader: MediaLoader, cells: Mapping[str, Any]) -> None:
        self._family = family
        self._loader = loader
        self._folder = columns.folder_of(cells)
        self._marker = new_marker()
        self._sources: dict[str, Source] = {}
        self._items: list[Item] = []
        self._marks = {name: _Marks(map(self._mark, sources)) for name, sources in columns.sources(cells).items()}
        self._claimed: set[_Mark] = set()
        # As a template sees them. A cell with nothing in it is null, unless it is an empty list.
        self.cells = {name: marks if marks or cells.get(name) == [] else None for name, marks in self._marks.items()}
        self.cells |= dict.fromkeys(columns.aliases, self.cells.get("image"))

    def mark_part(self, part: dict[str, Any]) -> str:
        """A part that has only a type takes the next source of that kind from the columns."""
        if any(value is not None for key, value in part.items() if key not in ("type", "index")):
            return self._mark(source_of_part(part, self._folder)).text
        for mark in (mark for marks in self._marks.values() for mark in marks if mark not in self._claimed):
            if mark.kind is None or mark.kind in str(part.get("type")):
                self._claimed.add(mark)
                return mark.text
        raise RowError(f"a message has an empty {part.get('type')} part, and no media column has an item for it")

    def unplaced(self, texts: Sequence[str]) -> str:
        """The marks of the columns of which nothing has been placed."""
        for name, marks in self._marks.items():
            if 0 < (claimed := len(self._claimed.intersection(marks))) < len(marks):
                raise RowError(f"{name!r} has {len(marks)} items, and the messages have parts for {claimed}")
        whole = "".join(texts)
        return "".join(repr(marks) for marks in self._marks.values() if not any(mark.text in whole for mark in marks))

    def as_parts(self, messages: list[Message]) -> list[Message]:
        contents = self._split([message["content"] for message in messages])
        return [
            message | {"content": [self._part(each) for each in content] or [self._part("")]}
            for message, content in zip(messages, contents, strict=True)
        ]

    def as_text(self, text: str) -> str:
        (content,) = self._split([text])
        return "".join(each if isinstance(each, str) else self._family.without_chat(each.kind) for each in content)

    def expand(self, text: str) -> str:
        """Lay each item out, in place of the one placeholder that stands for it."""
        family = self._family
        spellings = "|".join(re.escape(family.placeholder(kind)) for kind in family.placeholders)
        found = re.findall(spellings, text)
        if found != [family.placeholder(item.kind) for item in self._items]:
            raise RowError(
                f"the prompt has {len(found)} media placeholders for {len(self._items)} items, or in another order; "
                "place an item by its column, as in {{ image }}, and not by the model's token"
            )
        items = iter(self._items)
        return re.sub(spellings, lambda _: family.lay_out(next(items)), text)

    def locate(self, ids: list[int]) -> tuple[MediaPlaceholder, ...]:
        placeholders, counts = set(self._family.placeholders.values()), list(map(self._family.count, self._items))
        positions = [at for at, token in enumerate(ids) if token in placeholders]
        if len(positions) != sum(counts):
            raise RowError(f"the prompt has {len(positions)} placeholder tokens, and its media needs {sum(counts)}")
        remaining = iter(positions)
        return tuple(
            MediaPlaceholder(item, _runs(list(islice(remaining, n))))
            for item, n in zip(self._items, counts, strict=True)
        )

    def _mark(self, source: Source) -> _Mark:
        name = new_marker()
        self._sources[name] = source
        return _Mark(self._marker + name, source.kind)

    def _split(self, texts: list[str]) -> list[list[str | Item]]:
        pieces = [re.split(f"{self._marker}({'|'.join(self._sources) or '(?!)'})", text) for text in texts]
        traces = self._marker[:4], quote(self._marker[:4]), ascii(self._marker[:4]).strip("'")
        if any(trace in piece for each in pieces for piece in each for trace in traces):
            raise RowError("the template treats a media cell as text; it can only be placed")
        measured = iter(self._loader.measure([self._sources[name] for each in pieces for name in each[1::2]]))
        contents: list[list[str | Item]] = [[] for _ in texts]
        for content, each in zip(contents, pieces, strict=True):
            for at, piece in enumerate(each):
                content += next(measured) if at % 2 else filter(None, [piece])
        self._items = [each for content in contents for each in content if isinstance(each, Item)]
        return contents

    def _part(self, content: str | Item) -> dict[str, str]:
        return {"type": "text", "text": content} if isinstance(content, str) else self._family.part(content.kind)


def _runs(positions: list[int]) -> tuple[tuple[int, int], ...]:
    groups = (list(group) for _, group in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
    return tuple((group[0][1], len(group)) for group in groups)
