"""The smaller pool of sliding-window layers, which read only a sequence's last tokens.

A page of the main pool may have a window page, for the same tokens in those layers. A running sequence pins the ones
within its window. The others stay until their room is needed, and those that no row will read again go first.
"""

from array import array
from bisect import bisect_right
from collections import Counter, OrderedDict
from dataclasses import dataclass

from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixTree
from pipeline.cache.sequence import CachedSequence
from pipeline.core.step import Step

NO_PAGE = -1
LIKELY_ENDING = 256  # a prompt that the queue does not show is likeliest to branch within this many tokens of the end


@dataclass
class _Window:
    """What one sequence pins: its pages from index `first` up to `end`, and the `sources` of its first step's copy."""

    start: int  # the position of its next token
    first: int
    end: int
    sources: set[int]
    resume_points: list[int]  # ascending
    stale: range  # the indexes of pages that the tree has too, perhaps without a window page


class WindowCache:
    """The pages of sliding-window layers, in which a token reads the last `window` positions.

    A bidirectional span may extend a chunk by up to `overrun` tokens.
    """

    def __init__(self, tree: RadixTree, pool: PagePool, window: int, max_chunk_tokens: int, overrun: int = 0) -> None:
        self.tree, self.pool, self.max_chunk_tokens = tree, pool, max_chunk_tokens
        self._window, self._horizon, self._size = window, max_chunk_tokens + overrun, pool.page_size
        assert pool.pages >= least_pages(window, self._horizon, pool.page_size)
        self.table = array("i")  # the window page of each page of the main pool
        self._pins: Counter[int] = Counter()
        self._unwanted, self._wanted = OrderedDict[int, None](), OrderedDict[int, None]()  # unpinned, next to go first
        self._sequences: dict[CachedSequence, _Window] = {}
        tree.pool.on_free = self._drop

    def usable_length(self, slots: "array[int]") -> int:
        """The longest prefix of a cache hit whose last window is still in this pool."""
        size, end = self._size, len(slots) // self._size
        has_page = [self.table[slot // size] != NO_PAGE for slot in slots[size - 1 :: size]]
        has_rest = all(self.table[slot // size] != NO_PAGE for slot in slots[end * size :])
        if has_rest and all(has_page[self._first_page(len(slots)) :]):
            return len(slots)
        while not all(needed := has_page[(first := self._first_page(end * size)) : end]):
            end = first + needed.index(False)
        return end * size

    def admit(self, sequence: CachedSequence, slots: "array[int]", matched: int) -> None:
        """Pin the last window of its hit. The main pool matched further, for `matched` tokens, if pages were lost."""
        start, size = len(slots), self._size
        points = sorted({matched, *sequence.resume_points(self.tree, start - self._window)})
        sources = {slot // size for slot in slots[start - start % size :]}
        stale = range(-(-start // size), matched // size)
        window = _Window(start, self._first_page(start), start // size, sources, points, stale)
        self._sequences[sequence] = window
        for page in (*sequence.pages[window.first : window.end], *sources):
            self._pin(page)

    def slide(self, sequence: CachedSequence) -> None:
        """Unpin what has fallen out of its window. Call it before the sequence takes pages for a step."""
        window = self._sequences[sequence]
        if sequence.num_computed <= window.start:
            return
        window.start = sequence.num_computed
        while window.sources:
            self._unpin(window.sources.pop(), is_wanted=True)
        for index in range(window.first, first := self._first_page(window.start)):
            page = sequence.pages[index]
            self._unpin(page, self._is_wanted(window, index))
            if page in self._unwanted and index < self._first_page(len(sequence.keys) - LIKELY_ENDING):
                self._unwanted.move_to_end(page, last=False)
        window.first = first

    def allocate(self, sequence: CachedSequence, length: int, spare_pages: int = 0) -> bool:
        """Give window pages to what its next step may write, up to `length`. False if there is no room."""
        window = self._sequences[sequence]
        end = -(-min(length, window.start + self._horizon) // self._size)
        if end <= window.end:
            return True
        if not self._make_room(end - window.end + spare_pages):
            return False
        self.table.extend([NO_PAGE] * (len(self.tree.pool.ref_counts) - len(self.table)))
        for page in sequence.pages[window.end : end]:
            self.table[page] = self.pool.take()
            self._pin(page)
        window.end = end
        return True

    def room_for_drafts(self, sequence: CachedSequence, count: int) -> int:
        return min(count, self._sequences[sequence].start + self._horizon - sequence.num_computed)

    def end_step(self, step: Step) -> None:
        step.window_pages = self.table
        span_ends = (step.slots[at + count - 1] for at, count in step.bidirectional)
        assert all(self.table[slot // self._size] != NO_PAGE for slot in span_ends), "a span is longer than `overrun`"

    def restore(self, sequence: CachedSequence) -> None:
        """Share the window pages that the sequence has recomputed with the tree's pages, which had lost theirs."""
        window, size = self._sequences[sequence], self._size
        assert sequence.node
        if not (done := range(window.stale.start, min(window.stale.stop, sequence.node.end // size))):
            return
        window.stale, slots = range(done.stop, window.stale.stop), sequence.node.path_slots()
        for index in done:
            ours, theirs = self.table[sequence.pages[index]], slots[index * size + size - 1] // size
            if ours != NO_PAGE and self.table[theirs] == NO_PAGE:
                self.pool.retain([ours])
                self.table[theirs] = ours
                (self._wanted if self._is_wanted(window, index) else self._unwanted)[theirs] = None

    def free(self, sequence: CachedSequence) -> None:
        if window := self._sequences.pop(sequence, None):
            for index in reversed(range(window.first, window.end)):
                self._unpin(sequence.pages[index], self._is_wanted(window, index))
            for page in window.sources:
                self._unpin(page, is_wanted=True)

    def _first_page(self, position: int) -> int:
        """The index of the first page that a token at this position reads."""
        return max(position - self._window + 1, 0) // self._size

    def _is_wanted(self, window: _Window, index: int) -> bool:
        """Whether a later request will resume with this page in its window."""
        at = bisect_right(window.resume_points, index * self._size)
        return at < len(window.resume_points) and self._first_page(window.resume_points[at]) <= index + 1

    def _pin(self, page: int) -> None:
        self._pins[page] += 1
        self._unwanted.pop(page, None)
        self._wanted.pop(page, None)

    def _unpin(self, page: int, is_wanted: bool) -> None:
        self._pins[page] -= 1
        if not self._pins[page]:
            del self._pins[page]
            (self._wanted if is_wanted else self._unwanted)[page] = None

    def _make_room(self, pages: int) -> bool:
        while self.pool.free_pages < pages and (order := self._unwanted or self._wanted):
            self._drop(next(iter(order)))
        return self.pool.free_pages >= pages

    def _drop(self, page: int) -> None:
        """Take a page's window page from it, if it has one."""
        if page < len(self.table) and self.table[page] != NO_PAGE:
            self.pool.release([self.table[page]])
            self.table[page] = NO_PAGE
            self._unwanted.pop(page, None)
            self._wanted.pop(page, None)


def least_pages(window: int, horizon: int, page_size: int) -> int:
    """The fewest pages with which a sequence of any length can run alone."""
    return (window + horizon) // page_size + 2
