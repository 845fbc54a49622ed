"""A step's attention queries on the host, grouped by the prefixes that they share. Kernels plan from these."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from pipeline.backends.device.arrays import Array
from pipeline.backends.positions import last_keys
from pipeline.backends.specs import Attention
from pipeline.core.step import Step

Integers = NDArray[np.int64]

PAGES_AT_ONCE = 128  # of each page table, when tables are compared


def ranges(starts: Integers | int, counts: Integers) -> Integers:
    """`range(start, start + count)` for each pair, concatenated."""
    shifts: Integers = (starts - counts.cumsum() + counts).repeat(counts)
    return shifts + np.arange(len(shifts))


class Runs(NamedTuple):
    """Runs of consecutive queries of one request, as columns. Adjacent runs with the same `group` share a prefix."""

    first: Integers  # the index of its first query
    size: Integers
    table: Integers  # where its page table starts
    group: Integers
    shared: Integers  # every query of the group sees the keys before this position
    start: Integers  # the positions of the other keys that it needs
    end: Integers


@dataclass(frozen=True)
class Queries:
    """Each query's position, page table and last visible key."""

    positions: Integers
    tables: Integers
    pages: NDArray[np.int32]  # a view of the step's
    page_size: int
    last_keys: Integers
    source_slots: Array | None = None  # where to read each slot, on a backend that has not yet made the step's copies

    @classmethod
    def of(cls, step: Step) -> "Queries":
        positions, tables = np.array(step.positions, np.int64), np.array(step.table_starts, np.int64)
        return cls(
            positions, tables, np.asarray(step.pages, np.int32), step.page_size, last_keys(step).astype(np.int64)
        )

    def only(self, indexes: Integers) -> "Queries":
        positions, tables, last = self.positions[indexes], self.tables[indexes], self.last_keys[indexes]
        return replace(self, positions=positions, tables=tables, last_keys=last)

    def slots(self, tables: Integers, starts: Integers | int, ends: Integers) -> Integers:
        """The slots of these spans of positions, concatenated."""
        places = ranges(tables * self.page_size + starts, ends - starts)
        return places + self._page_shifts[places // self.page_size]

    def runs(self, attention: Attention, share: bool, longest: int | None = None) -> Runs:
        """Split the queries into runs of at most `longest`. With `share`, group the runs by their common prefixes."""
        indexes = np.arange(len(self.positions))
        begins = np.ones(len(indexes), np.bool_)
        begins[1:] = (self.tables[1:] != self.tables[:-1]) | (self.positions[1:] != self.positions[:-1] + 1)
        if attention.chunk:
            begins |= self.positions % attention.chunk == 0
        if longest:
            begins = (indexes - np.maximum.accumulate(indexes * begins)) % longest == 0
        first = indexes[begins]
        count = np.concatenate([first[1:], [len(indexes)]]) - first
        table, position = self.tables[first], self.positions[first]
        first_keys, last = attention.first_keys(self.positions), first + count - 1

        sees_all = first_keys[last] == 0
        group, shared = _group(self._common_prefixes(table, np.where(sees_all & share, position, 0)))
        start, end = np.where(sees_all, shared, first_keys[first]), self.last_keys[last] + 1
        return Runs(first, count, table, group, shared, start, end)

    @cached_property
    def _page_shifts(self) -> Integers:
        return (self.pages - np.arange(len(self.pages))) * self.page_size

    def _common_prefixes(self, tables: Integers, limits: Integers) -> Integers:
        """How many keys each table shares with the next, in whole pages."""
        common, firsts = np.minimum(limits[:-1], limits[1:]) // self.page_size, self.pages[tables]
        common[firsts[:-1] != firsts[1:]] = 0
        compared = 0
        while (is_open := common > compared).any():
            # Each table is gathered once. A pair of neighbours here that is not open is already at its limit.
            rows = (np.concatenate([is_open, [False]]) | np.concatenate([[False], is_open])).nonzero()[0]
            starts, pairs = tables[rows] + compared, rows[:-1]
            width = min(PAGES_AT_ONCE, common.max() - compared, len(self.pages) - starts.max())
            pages = sliding_window_view(self.pages, width)[starts]
            differs = pages[:-1] != pages[1:]
            ends = differs.argmax(1)
            has_end = differs[np.arange(len(pairs)), ends]
            common[pairs[has_end]] = np.minimum(common[pairs], compared + ends)[has_end]
            compared += width
        return np.asarray(common * self.page_size)


def _group(common: Integers) -> tuple[Integers, Integers]:
    """Each run's group and that group's prefix, given how many keys each run shares with the next.

    A run joins the group before it if that saves reads, unless it shares far more with the run after it.
    """
    if not common.any():
        return np.arange(len(common) + 1), np.zeros(len(common) + 1, np.int64)
    afters = np.append(common[1:], 0)
    # Once two equal numbers in a row have settled a group's prefix, more of them change nothing but its size.
    is_settled = np.zeros(len(common), np.bool_)
    is_settled[2:] = (common[2:] == common[1:-1]) & (common[2:] == common[:-2])
    may_join = (common > 0) & (2 * common >= afters)
    joins, prefixes = np.append(False, may_join), np.zeros(len(common) + 1, np.int64)
    first = prefix = 0
    undecided = np.flatnonzero(may_join & ~is_settled)
    for before, shared in zip(undecided.tolist(), common[undecided].tolist(), strict=True):
        if not joins[before]:
            first, prefix = before, shared
        size, joint = before - first + 1, min(prefix, shared)
        if size * joint > (size - 1) * prefix:
            prefixes[first] = prefix = joint
        else:
            joins[before + 1] = False
    return np.cumsum(~joins) - 1, prefixes[np.maximum.accumulate(np.arange(len(joins)) * ~joins)]
