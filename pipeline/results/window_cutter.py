"""Cuts a dataset into windows. Each window becomes one part of the result table."""

from collections.abc import Iterator

from pipeline.results.resume_state import Span


class WindowCutter:
    """Keeps the `spans` of an earlier run's parts, and divides the rest of `rows` into windows of `size` bytes."""

    def __init__(self, spans: list[Span], size: int, rows: int) -> None:
        self._spans = spans[::-1]
        self._size, self._rows = size, rows
        self._number, self._first = (spans[-1].number + 1, spans[-1].end) if spans else (0, 0)
        self._placed = self._filled = 0

    def place(self, count: int, row_bytes: int) -> Iterator[tuple[int | None, int | None]]:
        """Yield a pair for each of the next `count` rows: the number of its window, and that window's number of rows.

        The first is None if the row's part is already finished. The second is None except on a window's last row.
        """
        first, self._placed = self._placed, self._placed + count
        for index in range(first, self._placed):
            if self._spans:
                span = self._spans.pop() if index == self._spans[-1].end - 1 else self._spans[-1]
                yield None if span.stays else span.number, span.end - span.first if index == span.end - 1 else None
                continue
            self._filled += row_bytes
            if self._filled + row_bytes <= self._size and index < self._rows - 1:
                yield self._number, None
            else:
                yield self._number, index + 1 - self._first
                self._number, self._first, self._filled = self._number + 1, index + 1, 0
