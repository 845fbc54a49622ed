"""The eviction policy: least recently used first, but last of all a prefix that a waiting request will read."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")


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
