"""Turns a row's media into placeholder tokens in its prompt.

Until the chat template is applied, a unique mark stands for each source, so that a template can put it anywhere.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from typing import Any
from urllib.parse import quote

from pipeline.core.step import MediaPlaceholder
from pipeline.errors import RowError
from pipeline.media.item import Item
from pipeline.media.loader import MediaLoader
from pipeline.media.source import Kind, Source, source_of_part
from pipeline.models.families.media import MediaFamily
from pipeline.prompts.chat.messages import Message
from pipeline.prompts.media.columns import MediaColumns
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.prompts.tokenizing.special_tokens import new_marker


@dataclass(frozen=True, repr=False)
class _Mark:
    """Prints as the mark of one source. It is not a string, so a template that treats it as text gets an error."""

    text: str
    kind: Kind | None

    def __repr__(self) -> str:
        return self.text


class _Marks(list[_Mark]):
    """The marks of one cell's sources. Printing the list places them all."""

    def __repr__(self) -> str:
        return "".join(map(repr, self))

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return _Marks(found) if isinstance(index, slice) else found


class RowMedia:
    """One row's media. Call `as_parts` or `as_text` on the marked text, then `expand`, then `locate` on the tokens."""

    def __init__(self, family: MediaFamily, columns: MediaColumns, loader: MediaLoader, cells: Cells) -> None:
        self._family = family
        self._loader = loader
        self._folder = columns.folder_of(cells)
        self._marker = new_marker()
        self._sources: dict[str, Source] = {}
        self._items: list[Item] = []
        self._marks = {name: _Marks(map(self._mark, sources)) for name, sources in columns.sources(cells).items()}
        self._claimed: set[_Mark] = set()
        # The media cells as a template sees them. One with no source is null, unless it is an empty list.
        self.cells = {name: marks if marks or cells.get(name) == [] else None for name, marks in self._marks.items()}
        self.cells |= dict.fromkeys(columns.aliases, self.cells.get("image"))

    def mark_part(self, part: dict[str, Any]) -> str:
        """The mark for a message's media part. A part with only a type takes the columns' next source of that kind."""
        if any(value is not None for key, value in part.items() if key not in ("type", "index")):
            return self._mark(source_of_part(part, self._folder)).text
        for mark in (mark for marks in self._marks.values() for mark in marks if mark not in self._claimed):
            if mark.kind is None or mark.kind in str(part.get("type")):
                self._claimed.add(mark)
                return mark.text
        raise RowError(f"a message has an empty {part.get('type')} part, and no media column has an item for it")

    def unplaced(self, texts: Sequence[str]) -> str:
        """The marks of the columns that none of `texts` has placed."""
        for name, marks in self._marks.items():
            if 0 < (claimed := len(self._claimed.intersection(marks))) < len(marks):
                raise RowError(f"{name!r} has {len(marks)} items, and the messages have parts for {claimed}")
        whole = "".join(texts)
        return "".join(repr(marks) for marks in self._marks.values() if not any(mark.text in whole for mark in marks))

    def as_parts(self, messages: list[Message]) -> list[Message]:
        """Split each message that has marks into the text and media parts that a chat template takes."""
        contents = self._split([message["content"] for message in messages])
        return [
            message | {"content": list(map(self._part, content))} if self._marker in message["content"] else message
            for message, content in zip(messages, contents, strict=True)
        ]

    def as_text(self, text: str) -> str:
        (content,) = self._split([text])
        return "".join(part if isinstance(part, str) else self._family.without_chat(part.kind) for part in content)

    def expand(self, text: str) -> str:
        """Replace each item's single placeholder with the full run that the model expects for it."""
        family = self._family
        spellings = "|".join(re.escape(family.placeholder(kind)) for kind in family.placeholders)
        found = re.findall(spellings, text)
        if found != [family.placeholder(item.kind) for item in self._items]:
            raise RowError(
                f"the prompt has {len(found)} media placeholders for {len(self._items)} items, or in another order; "
                "place an item by its column, as in {{ image }}, and not by the model's token"
            )
        if family.one_item and len(found) > 1:
            raise RowError(f"it has {len(found)} pictures, and this model can be run with only one to a row")
        items = iter(self._items)
        return re.sub(spellings, lambda _: family.lay_out(next(items)), text)

    def locate(self, ids: list[int]) -> tuple[MediaPlaceholder, ...]:
        """Find the positions of each item's placeholder tokens."""
        placeholders, counts = set(self._family.placeholders.values()), list(map(self._family.count, self._items))
        positions = [at for at, token in enumerate(ids) if token in placeholders]
        if len(positions) != sum(counts):
            raise RowError(f"the prompt has {len(positions)} placeholder tokens, and its media needs {sum(counts)}")
        remaining = iter(positions)
        runs = (_runs(list(islice(remaining, count))) for count in counts)
        return tuple(map(MediaPlaceholder, self._items, runs))

    def _mark(self, source: Source) -> _Mark:
        name = new_marker()
        self._sources[name] = source
        return _Mark(self._marker + name, source.kind)

    def _split(self, texts: list[str]) -> list[list[str | Item]]:
        """Split each text at its marks, and measure the sources. One source may give several items."""
        splits = [re.split(f"{self._marker}({'|'.join(self._sources) or '(?!)'})", text) for text in texts]
        traces = self._marker[:4], quote(self._marker[:4]), ascii(self._marker[:4]).strip("'")
        if any(trace in piece for pieces in splits for piece in pieces for trace in traces):
            raise RowError("the template treats a media cell as text; it can only be placed")
        measured = iter(self._loader.measure([self._sources[name] for pieces in splits for name in pieces[1::2]]))
        contents: list[list[str | Item]] = [[] for _ in texts]
        for content, pieces in zip(contents, splits, strict=True):
            for at, piece in enumerate(pieces):
                content += next(measured) if at % 2 else filter(None, [piece])
        self._items = [part for content in contents for part in content if isinstance(part, Item)]
        return contents

    def _part(self, content: str | Item) -> dict[str, str]:
        return {"type": "text", "text": content} if isinstance(content, str) else self._family.part(content.kind)


def _runs(positions: list[int]) -> tuple[tuple[int, int], ...]:
    """The start and length of each run of consecutive positions."""
    groups = (list(group) for _, group in groupby(enumerate(positions), lambda pair: pair[1] - pair[0]))
    return tuple((group[0][1], len(group)) for group in groups)
