"""Matches up column names across a dataset's files, which may differ in padding and letter case."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from pipeline.errors import Refusal
from pipeline.inputs.data_file import DataFile

MAX_COLUMNS = 20_000
_PADDING = re.compile(r"\A[\s\ufeff\u200b\u200e\u200f\u2060]*")


def strip_name(name: str) -> str:
    """The name without the spaces and invisible characters around it."""
    return _PADDING.sub("", _PADDING.sub("", name)[::-1])[::-1]


class ColumnNames:
    """The dataset's column names so far. A name that differs only in case from an earlier file's is that column."""

    def __init__(self) -> None:
        self._known: dict[str, None] = {}
        self._by_folded: dict[str, str] = {}

    def begin_file(self, file: DataFile) -> None:
        self._file = file
        self._by_folded = {name.casefold(): name for name in reversed(self._known)}

    def resolve(self, spelled: Iterable[str]) -> list[str]:
        """The dataset's name for each column of one header. Two columns of a file are never merged."""
        names = list(spelled)
        for name, count in Counter(names).most_common(1):
            if count > 1:
                raise Refusal(f"{self._file.shown_path} has {count} columns named {name!r}. Rename all but one.")
        for change in (strip_name, self._known_spelling):
            changed = list(map(change, names))
            counts = Counter(changed)
            names = [new if counts[new] == 1 else old for old, new in zip(names, changed, strict=True)]
        self._known.update(dict.fromkeys(names))
        if len(self._known) > MAX_COLUMNS:
            raise Refusal(f"{self._file.shown_path} takes the dataset past {MAX_COLUMNS:,} columns.")
        return names

    def partition(self, stored: Collection[str]) -> dict[str, str | None]:
        """The columns that the file's partition folders add to the `stored` ones, with their values."""
        taken = {name.casefold() for name in stored}
        added = {key: value for key, value in self._file.partition.items() if strip_name(key).casefold() not in taken}
        return dict(zip(self.resolve(added), added.values(), strict=True))

    def _known_spelling(self, name: str) -> str:
        return name if name in self._known else self._by_folded.get(name.casefold(), name)
