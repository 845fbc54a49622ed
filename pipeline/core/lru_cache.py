import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class LruCache(Generic[T]):
    """Keeps the values used last, within a budget of bytes, and always the very last. Each is made by one thread."""

    def __init__(self, budget: int, size_of: Callable[[T], int]) -> None:
        self._budget = budget
        self._size_of = size_of
        self._used = 0
        self._values: OrderedDict[Hashable, T] = OrderedDict()
        self._making: dict[Hashable, Future[T]] = {}
        self._lock = threading.Lock()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        mine: Future[T] = Future()
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
                return self._values[key]
            future = self._making.setdefault(key, mine)
        if future is not mine:
            return future.result()
        try:
            value = make()
            self._keep(key, value)
        except BaseException as error:
            mine.set_exception(error)
            raise
        finally:
            del self._making[key]
        mine.set_result(value)
        return value

    def _keep(self, key: Hashable, value: T) -> None:
        with self._lock:
            self._values[key] = value
            self._used += self._size_of(value)
            while self._used > self._budget and len(self._values) > 1:
                self._used -= self._size_of(self._values.popitem(last=False)[1])
