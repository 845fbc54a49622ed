"""The allocator of KV cache pages. A page holds `page_size` tokens, and a slot is one token's place in the pool."""

from array import array
from collections.abc import Callable, Iterable, Sequence


class PagePool:
    """Reference-counted pages. Freed ones are reused first, so memory that a job never needs is never touched."""

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages, self.page_size, self.capacity_tokens = pages, page_size, pages * page_size
        self.ref_counts: list[int] = []
        self.on_free: Callable[[int], None] | None = None
        self._freed: list[int] = []
        self._slots = array("i")  # 0, 1, 2 and so on. A slice of it is made far sooner than the same range

    @property
    def free_pages(self) -> int:
        return self.pages - len(self.ref_counts) + len(self._freed)

    def would_grow(self, pages: int) -> bool:
        """Whether taking this many would touch a page that has never been used."""
        return len(self._freed) < min(pages, self.free_pages)

    def slots(self, page_table: Sequence[int], start: int, end: int) -> "array[int]":
        """The slots of the positions from `start` up to `end`."""
        size, every, slots = self.page_size, self._slots, array("i")
        every.extend(range(len(every), len(self.ref_counts) * size))
        for page in page_table[start // size : -(-end // size)]:
            slots += every[page * size : page * size + size]
        return slots[start % size : start % size + end - start]

    def take(self) -> int:
        assert self.free_pages, "the caller makes room first"
        if self._freed:
            page = self._freed.pop()
            self.ref_counts[page] = 1
            return page
        self.ref_counts.append(1)
        return len(self.ref_counts) - 1

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_counts[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.ref_counts[page] -= 1
            if not self.ref_counts[page]:
                self._freed.append(page)
                if self.on_free:
                    self.on_free(page)
