"""Cuts a step's attention into tiles, each of which is one program's work for each KV head.

A tile is a few neighbouring queries and a span of the keys in one page table. A query may be in several tiles: those of
its group's prefix, and the splits of a long context. Each gives it a partial result, and those are then merged.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.backends.device.queries import Integers, Queries, Runs, ranges
from pipeline.backends.specs import Attention

MIN_SPLIT_BLOCKS = 4  # a shorter split would spend more on its partial result than on its keys


class TileSize(NamedTuple):
    queries: int
    keys: int  # in each of the blocks that a program reads in turn
    ample: int  # this many tiles keep the whole device busy

    def most_tiles(self, queries: int) -> int:
        """Each query alone, a prefix for each pair, and the splits."""
        return queries + queries // 2 + self.ample

    def most_results(self, queries: int) -> int:
        return 2 * queries + self.ample * min(self.queries, queries)


class Tiling(NamedTuple):
    """Result `i` is the first of query `i`. A query's further results are adjacent, after all of those."""

    # Columns: the first query, their number, the page table, the first key, the end, and which result of theirs it is.
    tiles: NDArray[np.int32]
    # Columns: a query's first key, its last, where its further results start, and their number.
    queries: NDArray[np.int32]
    is_decoding: bool  # every row has one query


def tile(queries: Queries, attention: Attention, share: bool, size: TileSize) -> Tiling:
    runs, first_keys = queries.runs(attention, share), attention.first_keys(queries.positions)
    leaders = np.concatenate([[True], runs.group[1:] != runs.group[:-1]]).nonzero()[0]
    members = np.add.reduceat(runs.size, leaders)
    prefixes = _worthwhile_prefixes(runs, leaders, members, size)
    shared = prefixes.repeat(members)

    run, first, count = _cut(runs.first, runs.size, size.queries)
    last = first + count - 1
    own = first, count, runs.table[run], np.maximum(first_keys[first], shared[first]), queries.last_keys[last] + 1
    group, first, count = _cut(runs.first[leaders], members * (prefixes > 0), size.queries)
    common = first, count, runs.table[leaders[group]], np.zeros_like(first), prefixes[group]
    first, count, table, start, end = map(np.concatenate, zip(own, common, strict=True))

    # No split is longer than an even share of all the work, so at most `ample` tiles are added.
    blocks = _ceil(end - start, size.keys)
    longest = max(MIN_SPLIT_BLOCKS, int(_ceil(blocks.sum(), size.ample)))
    splits, prefix_splits = _ceil(blocks, longest), _ceil(_ceil(shared, size.keys), longest)
    result = np.concatenate([prefix_splits[own[0]], np.zeros(len(group), np.int64)])
    tiles = np.array([first, count, table, start, end, result], np.int32).T

    further = prefix_splits + splits[: len(run)].repeat(count[: len(run)]) - 1
    columns = first_keys, queries.last_keys, len(further) + further.cumsum() - further, further
    if splits.max() > 1:
        tiles, blocks = _split(tiles, blocks, splits, size.keys)
    longest_first = (-blocks).argsort(kind="stable")  # so that no long one runs alone
    return Tiling(tiles.take(longest_first, 0), np.array(columns, np.int32).T.copy(), len(runs.first) == len(further))


def _split(
    tiles: NDArray[np.int32], blocks: Integers, splits: Integers, keys: int
) -> tuple[NDArray[np.int32], Integers]:
    """Divide each tile's blocks of `keys` evenly among its splits. Returns those, and the blocks of each."""
    parts, split = tiles.repeat(splits, 0), ranges(0, splits)
    low, high = blocks.repeat(splits) * np.array([split, split + 1]) // splits.repeat(splits)
    start, end, result = parts.T[3:]
    parts.T[3:] = start + low * keys, np.minimum(start + high * keys, end), result + split
    return parts, high - low


def _worthwhile_prefixes(runs: Runs, leaders: Integers, members: Integers, size: TileSize) -> Integers:
    """Each group's prefix, or 0 if it is less than a block or sharing would not even halve its reads."""
    prefixes, alone = runs.shared[leaders], np.add.reduceat(_ceil(runs.size, size.queries), leaders)
    return np.where((prefixes >= size.keys) & (2 * _ceil(members, size.queries) <= alone), prefixes, 0)


def _cut(firsts: Integers, counts: Integers, most: int) -> tuple[Integers, Integers, Integers]:
    """Cut spans of queries into pieces of at most `most`. For each: its span, its first query, and their number."""
    pieces = _ceil(counts, most)
    span, offsets = np.arange(len(pieces)).repeat(pieces), ranges(0, pieces) * most
    return span, firsts[span] + offsets, np.minimum(counts[span] - offsets, most)


def _ceil(dividends: Integers, divisor: Integers | int) -> Integers:
    return (dividends + (divisor - 1)) // divisor
