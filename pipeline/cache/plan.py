"""What the rows that wait will need, and so what to evict last."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class Plan:
    """The keys of the rows that have not begun. A list must not change while it is here."""

    def __init__(self) -> None:
        self._sorted: list[list[int]] = []
        self._rows: set[int] = set()

    def add(self, keys: list[int]) -> None:
        self._rows.add(id(keys))
        insort(self._sorted, keys)

    def discard(self, keys: list[int]) -> None:
        if id(keys) in self._rows:
            self._rows.remove(id(keys))
            at = bisect_left(self._sorted, keys)
            while self._sorted[at] is not keys:
                at += 1
            del self._sorted[at]

    def needs(self, prefix: list[int]) -> bool:
        at = bisect_left(self._sorted, prefix)
        return at < len(self._sorted) and self._sorted[at][: len(prefix)] == prefix


class EvictionOrder(Generic[T]):
    """Oldest first, but what must stay is set aside until nothing else is left. Those keep their order."""

    def __init__(self, must_stay: Callable[[T], bool]) -> None:
        self._must_stay = must_stay
        self._unseen: OrderedDict[T, None] = OrderedDict()
        self._aside: OrderedDict[T, None] = OrderedDict()

    def add(self, item: T) -> None:
        self.discard(item)
        self._unseen[item] = None

    def discard(self, item: T) -> None:
        self._unseen.pop(item, None)
        self._aside.pop(item, None)

    def pop(self) -> T | None:
        if not self._aside or self._must_stay(next(iter(self._aside))):
            while self._unseen:
                item, _ = self._unseen.popitem(last=False)
                if not self._must_stay(item):
                    return item
                self._aside[item] = None
        return self._aside.popitem(last=False)[0] if self._aside else None
