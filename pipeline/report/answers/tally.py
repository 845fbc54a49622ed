"""Counts answers in bounded memory."""

import json
from collections import Counter
from functools import lru_cache

import xxhash

from pipeline.tasks.evaluation import label

MAX_KEYS = 20_000
LONGEST_KEY = 80
NO_ANSWER = ""  # no label is empty


class Tally:
    """A count of each answer, by the rules that accuracy matches them by.

    Free text may differ in every row. So past `MAX_KEYS` the rarer half is forgotten, and the counts are lower bounds.
    """

    def __init__(self) -> None:
        self.counts, self.total, self.is_exact = Counter[str](), 0, True
        self._spellings: dict[str, str] = {}

    def add(self, value: object, count: int = 1) -> str:
        """Returns the key that it is counted under."""
        key = _text_key(value) if isinstance(value, str) and len(value) <= LONGEST_KEY else _key(value)
        if key not in self._spellings:
            if len(self._spellings) == MAX_KEYS:
                self.counts, self.is_exact = Counter(dict(self.counts.most_common(MAX_KEYS // 2))), False
                self._spellings = {kept: self._spellings[kept] for kept in self.counts}
            self._spellings[key] = as_text(value)[: 2 * LONGEST_KEY]
        self.counts[key] += count
        self.total += count
        return key

    @property
    def empty(self) -> int:
        return self.counts[NO_ANSWER]

    @property
    def repeats(self) -> bool:
        """Whether any answer comes twice."""
        return max(self.counts.values(), default=0) > 1

    def name(self, key: str) -> str:
        """The answer as it was first spelled."""
        return self._spellings[key] if key != NO_ANSWER else "(none)"

    def commonest(self, limit: int) -> list[tuple[str, int]]:
        return [(self.name(key), count) for key, count in self.counts.most_common(limit) if count]


def as_text(value: object) -> str:
    if isinstance(value, dict | list | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return "" if value is None else str(value).strip()


def _key(value: object) -> str:
    text = label(value) or NO_ANSWER
    return text if len(text) <= LONGEST_KEY else xxhash.xxh3_128_hexdigest(text.encode(errors="replace"))


_text_key = lru_cache(1024)(_key)
