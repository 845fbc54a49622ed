"""A step's queries, and the prefixes that they share."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.positions import last_keys
from pipeline.backends.protocol import Attention
from pipeline.core.step import Step

Integers = NDArray[np.int64]


def ranges(starts: Integers | int, counts: Integers) -> Integers:
    """`range(start, start + count)` for each pair, joined."""
    return np.repeat(starts - np.cumsum(counts) + counts, counts) + np.arange(counts.sum())


class Runs(NamedTuple):
    """Stretches of neighbouring queries of one request. Neighbouring runs with one `group` share a prefix."""

    first: Integers  # the index of its first query
    size: Integers
    table: Integers
    group: Integers
    shared: Integers  # every query of the group sees the keys before this position
    start: Integers  # the positions of the other keys that it needs
    end: Integers


@dataclass(frozen=True)
class Queries:
    positions: Integers
    tables: Integers
    pages: Integers
    page_size: int
    last_keys: Integers

    @classmethod
    def of(cls, step: Step) -> "Queries":
        positions, tables, pages = (
            np.array(each, np.int64) for each in (step.positions, step.table_starts, step.pages)
        )
        return cls(positions, tables, pages, step.page_size, last_keys(step).astype(np.int64))

    def only(self, indexes: Integers) -> "Queries":
        return replace(
            self, positions=self.positions[indexes], tables=self.tables[indexes], last_keys=self.last_keys[indexes]
        )

    def slots(self, tables: Integers, starts: Integers | int, ends: Integers) -> Integers:
        """Where the keys of these spans lie, joined."""
        places = ranges(tables * self.page_size + starts, ends - starts)
        return places + self._page_shifts[places // self.page_size]

    def runs(self, attention: Attention, share: bool, longest: int | None = None) -> Runs:
        indexes = np.arange(len(self.positions))
        begins = (np.diff(self.tables, prepend=-1) != 0) | (np.diff(self.positions, prepend=-2) != 1)
        if attention.chunk:
            begins |= self.positions % attention.chunk == 0
        if longest:
            begins = (indexes - np.maximum.accumulate(indexes * begins)) % longest == 0
        first = indexes[begins]
        count = np.diff(first, append=len(indexes))
        table, position = self.tables[first], self.positions[first]
        first_keys, last = attention.first_keys(self.positions), first + count - 1

        sees_all = first_keys[last] == 0
        group, shared = _group(self._common_prefixes(table, position * sees_all * share).tolist())
        start, end = np.where(sees_all, shared, first_keys[first]), self.last_keys[last] + 1
        return Runs(first, count, table, group, shared, start, end)

    @cached_property
    def _page_shifts(self) -> Integers:
        return (self.pages - np.arange(len(self.pages))) * self.page_size

    def _common_prefixes(self, tables: Integers, limits: Integers) -> Integers:
        """How many keys each table shares with the next, in whole pages."""
        common = np.minimum(limits[:-1], limits[1:]) // self.page_size
        pairs, offsets = np.repeat(np.arange(len(common)), common), ranges(0, common)
        differs = self.pages[tables[pairs] + offsets] != self.pages[tables[pairs + 1] + offsets]
        np.minimum.at(common, pairs[differs], offsets[differs])
        return np.asarray(common * self.page_size)


def _group(common: list[int]) -> tuple[Integers, Integers]:
    """A run joins the group before it if that saves reads, unless it shares far more with the run after it."""
    sizes, prefixes = [1], [0]
    for before, after in zip(common, [*common[1:], 0], strict=False):
        size, prefix = sizes[-1], prefixes[-1]
        joint = min(prefix, before) if size > 1 else before
        if size * joint > (size - 1) * prefix and 2 * before >= after:
            sizes[-1], prefixes[-1] = size + 1, joint
        else:
            sizes.append(1)
            prefixes.append(0)
    return np.repeat(np.arange(len(sizes)), sizes), np.repeat(prefixes, sizes)
