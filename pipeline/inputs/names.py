"""One list of column names for files that spell them in different ways."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

from pipeline.errors import Refusal
from pipeline.inputs.files import DataFile

MOST_COLUMNS = 20_000
_PADDING = re.compile(r"\A[\s\ufeff\u200b\u200e\u200f\u2060]*")


def tidy(name: str) -> str:
    """Less the spaces and invisible marks around it."""
    return _PADDING.sub("", _PADDING.sub("", name)[::-1])[::-1]


class ColumnNames:
    """A name that differs only in letter case from one in an earlier file means the same column."""

    def __init__(self) -> None:
        self._known: dict[str, None] = {}
        self._earlier: dict[str, str] = {}

    def begin(self, file: DataFile) -> None:
        self._file = file
        self._earlier = {name.casefold(): name for name in reversed(self._known)}

    def line_up(self, spelled: Iterable[str]) -> list[str]:
        """The dataset's names for one header. No two columns are ever merged."""
        names = list(spelled)
        for name, count in Counter(names).most_common(1):
            if count > 1:
                raise Refusal(f"{self._file.shown_path} has {count} columns named {name!r}. Rename all but one.")
        for change in (tidy, self._as_earlier):
            changed = list(map(change, names))
            counts = Counter(changed)
            names = [new if counts[new] == 1 else old for old, new in zip(names, changed, strict=True)]
        self._known.update(dict.fromkeys(names))
        if len(self._known) > MOST_COLUMNS:
            raise Refusal(f"{self._file.shown_path} takes the dataset past {MOST_COLUMNS:,} columns.")
        return names

    def partition(self, stored: Collection[str]) -> dict[str, str | None]:
        """The columns that the file's folders add to those it stores."""
        taken = {name.casefold() for name in stored}
        added = {key: value for key, value in self._file.partition.items() if tidy(key).casefold() not in taken}
        return dict(zip(self.line_up(added), added.values(), strict=True))

    def _as_earlier(self, name: str) -> str:
        return name if name in self._known else self._earlier.get(name.casefold(), name)
