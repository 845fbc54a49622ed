"""Ranks without a sort: finds where a row's tokens, taken from the likeliest down, reach a count or a mass.

Each pass sums what lies at or above each of a few pivots, and keeps the interval in which the target is reached. It
reads only the listed words, whose largest score is not below that interval. They are few after a pass or two.
"""

# Triton has tuples and no lists, so these grow.
# mypy: disable-error-code="assignment"

from typing import NamedTuple

import triton
import triton.language as tl

from pipeline.backends.torch.kernels.sampling_scores import INFINITY, read_tile

PIVOTS = tl.constexpr(8)
MOST_PASSES = tl.constexpr(100)  # each leaves a seventh of the interval, so these span float32


class Search(NamedTuple):
    """A row's place to search, inside a kernel. A score's weight is exp((score - peak) * sharpness)."""

    maxima: tl.tensor  # of each word
    words: tl.tensor  # room to list them
    peak: tl.tensor
    sharpness: tl.tensor


class Prefix(NamedTuple):
    """The likeliest tokens of a row: those above a score, and the first `ties` of those at it. Counts are float32."""

    score: tl.tensor
    ties: tl.tensor
    count: tl.tensor
    mass: tl.tensor


@triton.jit
def weight(search, scores):
    return tl.exp((scores - search.peak) * search.sharpness)


@triton.jit
def list_words(search, floor, first, end, sizes: tl.constexpr):
    """List, in order, the words from `first` up to `end` that reach `floor`. Returns how many groups they have."""
    count, at = 0, first
    tl.debug_barrier()
    while at < end:
        words = at + tl.arange(0, sizes.tile)
        is_listed = tl.load(search.maxima + words, words < end, -INFINITY) >= floor
        places = count + tl.cumsum(is_listed.to(tl.int32), 0)
        tl.store(search.words + places - 1, words, is_listed)
        count, at = tl.max(places), at + sizes.tile
    tl.debug_barrier()
    return 4 * count


@triton.jit
def listed_tile(row, search, at, listed, sizes: tl.constexpr):
    """The tokens and the scores of the listed groups from `at`."""
    places = at + tl.arange(0, sizes.tile)
    groups = tl.load(search.words + (places >> 2), places < listed, 0) * 4 + (places & 3)
    tokens, _, _, scores = read_tile(row, groups, places < listed, sizes)
    return tokens, scores


@triton.jit
def running_sums(values):
    """Of a tile, in the order of its tokens."""
    sums = tl.sum(values, 1)
    return (tl.cumsum(sums, 0) - sums)[:, None] + tl.cumsum(values, 1)


@triton.jit
def shortest_prefix(row, search, within, floor, target, is_count, sizes: tl.constexpr):
    """The shortest prefix whose count or mass reaches `target`, or else the longest, and how many groups are listed.

    It has no score below `floor`, is no longer than the prefix `within`, and has at least one token.
    """
    score, listed = _find_score(row, search, tl.maximum(floor, within.score), target, is_count, sizes)
    zeros = tl.full((sizes.tile,), 0, tl.float32)
    counts, masses, ties, at = zeros, zeros, zeros, 0
    while at < listed:
        _, scores = listed_tile(row, search, at, listed, sizes)
        counts += tl.sum((scores > score).to(tl.float32), 1)
        masses += tl.sum(tl.where(scores > score, weight(search, scores), 0), 1)
        ties += tl.sum((scores == score).to(tl.float32), 1)
        at += sizes.tile
    count, mass, each = tl.sum(counts), tl.sum(masses), tl.maximum(weight(search, score), 1e-37)
    # Only exact division keeps a prefix that reaches its target exactly from taking one token more.
    needed = tl.where(is_count, target - count, tl.ceil(tl.div_rn(target - mass, each)))
    most = tl.minimum(tl.sum(ties), tl.where(score == within.score, within.ties, INFINITY))
    taken = tl.maximum(tl.minimum(needed, most), 1.0)
    return Prefix(score, taken, count + taken, mass + taken * each), listed


@triton.jit
def _find_score(row, search, low, target, is_count, sizes: tl.constexpr):
    """The score of that prefix's last token. It lies from `low` to `high`, and below `ceiling`."""
    high, ceiling = search.peak, tl.full((), INFINITY, tl.float32)
    listed, passes = sizes.tile + 1, 0
    while passes < MOST_PASSES:
        if listed > sizes.tile:
            listed = list_words(search, low, 0, sizes.words, sizes)
        pivots = (low,)
        for step in tl.static_range(1, PIVOTS - 1):
            pivots += (tl.minimum(low + (high - low) * (step / (PIVOTS - 1)), high),)
        pivots += (high,)
        sums, least, greatest = _measure(row, search, listed, pivots, ceiling, is_count, sizes)
        if least < greatest:
            bounds = pivots + (ceiling,)  # noqa: RUF005 (Triton cannot unpack)
            above = bounds[1]
            for step in tl.static_range(1, PIVOTS):
                is_reached = sums[step] >= target
                low = tl.where(is_reached, pivots[step], low)
                above = tl.where(is_reached, bounds[step + 1], above)
            low, high, ceiling = tl.maximum(low, least), tl.minimum(above, greatest), above
            high, passes = tl.maximum(low, high), passes + 1
        else:
            low, passes = least, MOST_PASSES
    return low, listed


@triton.jit
def _measure(row, search, listed, pivots, ceiling, is_count, sizes: tl.constexpr):
    """The count or mass from each pivot up, the least score from the first up, and the greatest below `ceiling`."""
    zeros = tl.full((sizes.tile,), 0, tl.float32)
    least, greatest, at = zeros + INFINITY, zeros - INFINITY, 0
    sums = ()
    for _pivot in tl.static_range(PIVOTS):
        sums += (zeros,)
    while at < listed:
        _, scores = listed_tile(row, search, at, listed, sizes)
        measures, added = tl.where(is_count, 1.0, weight(search, scores)), ()
        for step in tl.static_range(PIVOTS):
            added += (sums[step] + tl.sum(tl.where(scores >= pivots[step], measures, 0), 1),)
        least = tl.minimum(least, tl.min(tl.where(scores >= pivots[0], scores, INFINITY), 1))
        greatest = tl.maximum(greatest, tl.max(tl.where(scores < ceiling, scores, -INFINITY), 1))
        sums, at = added, at + sizes.tile
    totals = ()
    for step in tl.static_range(PIVOTS):
        totals += (tl.sum(sums[step]),)
    return totals, tl.min(least), tl.max(greatest)
