from collections.abc import Iterable


class PagePool:
    """Counts the holders of each page.

    Freed pages are reused before fresh ones, so memory that a job never needs is never touched.
    """

    def __init__(self, pages: int, page_size: int) -> None:
        self.pages = pages
        self.page_size = page_size
        self.holders: list[int] = []
        self._freed: list[int] = []

    @property
    def capacity_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def free_pages(self) -> int:
        return self.pages - len(self.holders) + len(self._freed)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def take(self) -> int:
        assert self.free_pages, "the caller makes room first"
        if self._freed:
            page = self._freed.pop()
            self.holders[page] = 1
            return page
        self.holders.append(1)
        return len(self.holders) - 1

    def retain(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] += 1

    def release(self, pages: Iterable[int]) -> None:
        for page in pages:
            self.holders[page] -= 1
            if not self.holders[page]:
                self._freed.append(page)
