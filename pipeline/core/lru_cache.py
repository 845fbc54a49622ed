"""A thread-safe LRU cache with a budget in bytes."""

import threading
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

import cachetools

T = TypeVar("T")


class LruCache(Generic[T]):
    """`get(key, make)` returns the cached value, or makes it. Other threads that want the same key wait for it."""

    def __init__(self, budget: int, size_of: Callable[[T], int]) -> None:
        budget = max(budget, 1)
        # A value larger than the budget counts as filling it, so that the latest value is always kept.
        self._values = cachetools.LRUCache[Hashable, T](budget, lambda value: min(size_of(value), budget))
        memoise = cachetools.cached(self._values, key=lambda key, make: key, condition=threading.Condition())
        self.get: Callable[[Hashable, Callable[[], T]], T] = memoise(lambda key, make: make())

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values
