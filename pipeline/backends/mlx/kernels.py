"""Attention over the paged cache with MLX's fused operation, which takes its keys as one dense array."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Literal, NamedTuple

import mlx.core as mx
import numpy as np

from pipeline.backends.device import blocks
from pipeline.backends.device.arrays import Arrays
from pipeline.backends.device.blocks import Block, BlockKernel, Call
from pipeline.backends.device.queries import Integers, Queries, Runs
from pipeline.backends.mlx.stream import values_of
from pipeline.backends.mlx.trials import agree, random_array
from pipeline.backends.specs import Attention, KvCacheSpec

MIN_PAIRED_PREFIX = 128  # a shorter one is cheaper to gather again than a pair's second call is to make
TRIAL_WINDOW = 40  # short, so that one key too many shows


class PlainKernel(BlockKernel):
    """Each block has a gather and a mask of its own."""

    def _run(self, pool: mx.array, queries: mx.array, call: Call, sinks: mx.array | None) -> mx.array:
        keys, values = _gather(pool, _head_indexes(call.keys, pool.shape[1] // 2), queries.dtype)
        return _attend(queries[call.queries], keys, values, call.mask, None, sinks)


class View(NamedTuple):
    """Queries that attend to a slice of the gathered keys, which MLX reads without a copy."""

    queries: mx.array  # [blocks, queries] of indexes
    keys: slice
    mask: mx.array | Literal["causal"]
    window: int | None = None


class Gather(NamedTuple):
    keys: mx.array  # see `_head_indexes`
    views: list[View]


class Plan(NamedTuple):
    gathers: list[Gather]
    places: mx.array  # each query's index in the views' concatenated results


@dataclass
class ViewKernel:
    """Lets several blocks read one gather, and leaves causality and windows to MLX, which skips the keys they hide."""

    xp: Arrays

    def computes(self, attention: Attention) -> bool:
        return isinstance(attention.cache, KvCacheSpec) and not attention.soft_cap

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Plan:
        return _Planner(self.xp, queries, attention).plan(share)

    def attend(self, pool: mx.array, queries: mx.array, plan: Plan, sinks: mx.array | None = None) -> mx.array:
        results = []
        for gather in plan.gathers:
            keys, values = _gather(pool, gather.keys, queries.dtype)
            for indexes, span, mask, window in gather.views:
                results.append(_attend(queries[indexes], keys[:, :, span], values[:, :, span], mask, window, sinks))
        return mx.concatenate(results)[plan.places]


class _Planner:
    """Makes the gathers of one step. Long prompts are taken out first, and the other queries form blocks."""

    def __init__(self, xp: Arrays, queries: Queries, attention: Attention) -> None:
        self._xp, self._queries, self._attention = xp, queries, attention
        self._most_queries = blocks.most_queries(queries)
        self._is_causal = np.array_equal(queries.last_keys, queries.positions)
        self._left = np.arange(len(queries.positions))  # the queries that no long prompt has taken
        self._order: list[Integers] = []  # the query of each result so far, or -1 for padding

    def plan(self, share: bool) -> Plan:
        count, gathers = len(self._left), list(self._long_prompts())
        if len(self._left):
            gathers += self._blocks(share)
        return Plan(gathers, self._xp.upload(blocks.places(self._order, count)))

    def _long_prompts(self) -> Iterator[Gather]:
        """A prompt's keys are gathered once, however many pieces its queries are cut into."""
        queries, tables = self._queries, self._queries.tables
        if not (self._is_causal and np.any(tables[self._most_queries :] == tables[: -self._most_queries])):
            return
        runs = queries.runs(self._attention, share=False)
        for run in np.flatnonzero(runs.size > self._most_queries)[:, None]:
            members, start = runs.first[run] + np.arange(runs.size[run].item()), runs.start[run].item()
            self._left, views = np.setdiff1d(self._left, members, assume_unique=True), []
            for piece in np.array_split(members, -(-len(members) // self._most_queries)):
                positions = queries.positions[piece]
                span = slice(int(self._attention.first_keys(positions)[0]) - start, int(positions[-1]) + 1 - start)
                views.append(View(self._indexes(piece[None]), span, "causal", self._attention.window))
            yield self._gather(queries.slots(runs.table[run], start, runs.end[run])[None], views)

    def _blocks(self, share: bool) -> Iterator[Gather]:
        queries = self._queries if len(self._left) == len(self._queries.positions) else self._queries.only(self._left)
        runs = queries.runs(self._attention, share, self._most_queries)
        most_keys = blocks.keys_within(blocks.GATHERED_BYTES, self._attention)
        singles, pairs = _paired(blocks.form_blocks(runs, self._most_queries), runs)
        for batch in blocks.batches(singles, most_keys):
            indexes, slots, bounds = blocks.lay_out(queries, runs, batch, self._attention)
            sizes = {(len(block.runs), block.queries, block.keys) for block in batch}
            if self._is_causal and sizes == {(1, indexes.shape[1], slots.shape[1])}:  # lone runs, with no padding
                view = View(self._block_indexes(indexes), slice(None), "causal", self._attention.window)
            else:
                view = View(self._block_indexes(indexes), slice(None), self._mask(0, slots.shape[1], bounds))
            yield self._gather(slots, [view])
        for batch in blocks.batches(list(pairs), most_keys // 2):
            yield self._pairs(queries, runs, [pairs[both] for both in batch])

    def _pairs(self, queries: Queries, runs: Runs, pairs: list[tuple[Block, Block]]) -> Gather:
        """The prefix lies between the own keys of two blocks, so that it is a part of a slice for each."""
        (left, left_slots, left_bounds), (right, right_slots, right_bounds) = (
            blocks.lay_out(queries, runs, list(side), self._attention) for side in zip(*pairs, strict=True)
        )
        shared = np.array([[block.shared] for block, _ in pairs])
        before, longest = max(block.keys - block.shared for block, _ in pairs), int(shared.max())
        own = np.take_along_axis(left_slots, np.minimum(shared + np.arange(before), left_slots.shape[1] - 1), 1)
        left_bounds[1:] -= shared + before
        views = [
            View(self._block_indexes(left), slice(before + longest), self._mask(-before, longest, left_bounds)),
            View(self._block_indexes(right), slice(before, None), self._mask(0, right_slots.shape[1], right_bounds)),
        ]
        return self._gather(np.concatenate([own, right_slots], 1), views)

    def _mask(self, first: int, end: int, bounds: Integers) -> mx.array:
        """For the keys at these places, counted from the start of the prefix."""
        at = mx.arange(first, end)
        shared, start, stop = (self._xp.upload(bound[:, None, :, None]) for bound in bounds)
        in_prefix: mx.array = (at >= 0) & (at < shared) if first else at < shared
        return mx.logical_or(in_prefix, (at >= start) & (at < stop))

    def _block_indexes(self, indexes: Integers) -> mx.array:
        return self._indexes(np.where(indexes < 0, -1, self._left[indexes]))

    def _indexes(self, indexes: Integers) -> mx.array:
        """Upload the queries of the next view."""
        self._order.append(indexes)
        return mx.array(indexes.clip(0).astype(np.int32))

    def _gather(self, slots: Integers, views: list[View]) -> Gather:
        sources, uploaded = self._queries.source_slots, self._xp.upload(slots)
        read = uploaded if sources is None else sources[uploaded]
        return Gather(_head_indexes(read, self._attention.cache.kv_heads), views)


def _paired(formed: list[Block], runs: Runs) -> tuple[list[Block], dict[Block, tuple[Block, Block]]]:
    """The blocks that stay single, and pairs of like ones over one prefix, each under a block as large as either."""
    singles, pairs = list[Block](), {}
    for _, group in groupby(formed, lambda block: (runs.group[block.runs.start], block.is_decoding)):
        alike = list(group)
        paired = len(alike) // 2 * 2 if alike[0].shared >= MIN_PAIRED_PREFIX else 0
        singles += alike[paired:]
        for pair in zip(alike[:paired:2], alike[1:paired:2], strict=True):
            larger = max(pair, key=lambda block: block.queries)
            pairs[larger._replace(keys=max(block.keys for block in pair))] = pair
    return singles, pairs


def _head_indexes(slots: mx.array, kv_heads: int) -> mx.array:
    """From [blocks, keys] of slots to [2, blocks, heads, keys] of heads, so that the gather needs no transpose."""
    return slots[:, None, :] * (2 * kv_heads) + mx.arange(2 * kv_heads).reshape(2, 1, kv_heads, 1)


def _gather(pool: mx.array, heads: mx.array, dtype: mx.Dtype) -> mx.array:
    return mx.take(pool.reshape(-1, pool.shape[2]), heads, axis=0).astype(dtype)


def _attend(
    queries: mx.array,
    keys: mx.array,
    values: mx.array,
    mask: mx.array | str,
    window: int | None,
    sinks: mx.array | None,
) -> mx.array:
    """From [blocks, queries, heads, size] to [blocks * queries, heads, size]."""
    result = mx.fast.scaled_dot_product_attention(
        queries.swapaxes(1, 2),
        keys,
        values,
        scale=keys.shape[3] ** -0.5,
        window_size=window or -1,
        mask=mask,
        sinks=sinks,
    )
    return result.swapaxes(1, 2).flatten(0, 1)


def views_agree(xp: Arrays, attention: Attention, dtype: mx.Dtype) -> bool:
    """A trial on the layer's own heads, with each kind of view for both of MLX's kernels: of few queries, and many."""
    attention, rng, checks = replace(attention, window=attention.window and TRIAL_WINDOW), np.random.default_rng(0), []
    prefix, page_size = 2 * MIN_PAIRED_PREFIX, 8
    pool = random_array(rng, (2 * prefix, *attention.cache.slot_shape), dtype)
    # Each step is a few rows over one prefix: how many, their own keys, and how many of those are queries.
    for rows, own, count in ((1, 300, 300), (1, 20, 20), (1, 3, 3), (1, 1, 1), (4, 70, 70), (4, 1100, 1)):
        pages = rng.integers(len(pool) // page_size, size=(rows, -(-(prefix + own) // page_size)), dtype=np.int32)
        pages[:, : prefix // page_size] = pages[0, : prefix // page_size]
        positions = np.tile(np.arange(prefix + own - count, prefix + own), rows)
        step = Queries(
            positions, np.repeat(np.arange(rows) * pages.shape[1], count), pages.ravel(), page_size, positions
        )
        queries = 2 * random_array(rng, (len(positions), attention.heads, attention.cache.head_size), dtype)
        plain, views = PlainKernel(xp), ViewKernel(xp)
        for sinks in (None, 4 * random_array(rng, (attention.heads,), dtype)):
            expected = plain.attend(pool, queries, plain.plan(step, attention, True), sinks)
            checks.append(agree(views.attend(pool, queries, views.plan(step, attention, True), sinks), expected))
    return bool(values_of(mx.stack(checks)).all())
