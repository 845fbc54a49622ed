"""The eviction policy: least recently used first, but last of all a prefix that a waiting request will read."""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


class WaitingPrompts:
    """The cache keys of the requests that have not started, sorted. A list must not change while it is here."""

    def __init__(self) -> None:
        self._sorted: list[list[int]] = []
        self._ids: set[int] = set()

    def add(self, keys: list[int]) -> None:
        self._ids.add(id(keys))
        insort(self._sorted, keys)

    def discard(self, keys: list[int]) -> None:
        if id(keys) in self._ids:
            self._ids.remove(id(keys))
            at = bisect_left(self._sorted, keys)
            while self._sorted[at] is not keys:
                at += 1
            del self._sorted[at]

    def any_starts_with(self, prefix: list[int]) -> bool:
        at = bisect_left(self._sorted, prefix)
        return at < len(self._sorted) and self._sorted[at][: len(prefix)] == prefix


class EvictionOrder(Generic[T]):
    """An LRU queue that sets aside the items which `must_stay`, in order, until nothing else is left."""

    def __init__(self, must_stay: Callable[[T], bool]) -> None:
        self._must_stay = must_stay
        self._queue: OrderedDict[T, None] = OrderedDict()
        self._aside: OrderedDict[T, None] = OrderedDict()

    def add(self, item: T) -> None:
        self.discard(item)
        self._queue[item] = None

    def discard(self, item: T) -> None:
        self._queue.pop(item, None)
        self._aside.pop(item, None)

    def pop(self) -> T | None:
        if not self._aside or self._must_stay(next(iter(self._aside))):
            while self._queue:
                item, _ = self._queue.popitem(last=False)
                if not self._must_stay(item):
                    return item
                self._aside[item] = None
        return self._aside.popitem(last=False)[0] if self._aside else None
