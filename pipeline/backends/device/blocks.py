"""Plans attention for a kernel that takes a padded batch and a mask, and returns no log-sum-exp.

Without that, results over a prefix and a suffix cannot be merged. So rows that share a prefix form a block, whose keys
are the prefix and then each row's own, and the mask hides the rows from each other. Blocks are padded into calls.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pipeline.backends.device.arrays import Array, Arrays
from pipeline.backends.device.queries import Integers, Queries, Runs, ranges
from pipeline.backends.specs import Attention, KvCacheSpec

# Costs are counted in products of one query with one key.
READ_COST = 4  # of gathering a key
CALL_COST = 2**15
# How far padding may multiply a call's work. Decoding rows have little work each, so fewer calls matter more.
PADDING_OF_DECODING, PADDING_OF_PROMPTS = 2, 1.2

# These bound a call's memory. Cutting a prompt into pieces also skips most of what causality hides.
GATHERED_BYTES = 256 * 2**20
MAX_PRODUCTS = 2**23
MAX_QUERIES = 256


class Call(NamedTuple):
    queries: Array  # [blocks, queries] of indexes
    keys: Array  # [blocks, keys] of slots
    mask: Array  # [blocks, 1, queries, keys]


class Plan(NamedTuple):
    calls: list[Call]
    places: Array  # each query's index in the calls' concatenated results


@dataclass
class _Block:
    runs: range
    shared: int
    queries: int
    keys: int


def keys_within(size: int, attention: Attention) -> int:
    """How many keys, with their values, fit in `size` bytes at 16 bits."""
    return max(1, size // (4 * attention.cache.kv_heads * attention.cache.head_size))


@dataclass
class BlockKernel(ABC):
    """An `AttentionKernel` that runs such calls."""

    xp: Arrays

    def computes(self, attention: Attention) -> bool:
        return isinstance(attention.cache, KvCacheSpec) and not attention.soft_cap

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Plan:
        most_queries = int(np.clip(MAX_PRODUCTS // (queries.positions.max() + 1), 1, MAX_QUERIES))
        xp, runs = self.xp, queries.runs(attention, share, most_queries)
        calls, places, results = [], np.empty_like(queries.positions), 0
        for blocks in _batches(_blocks(runs, most_queries), keys_within(GATHERED_BYTES, attention)):
            indexes, keys, (shared, start, end) = _lay_out(queries, runs, blocks, attention)
            real = np.flatnonzero(indexes >= 0)
            places[indexes.ravel()[real]] = results + real
            results += indexes.size

            at = xp.arange(keys.shape[1])
            shared, start, end = (xp.upload(bound[:, None, :, None]) for bound in (shared, start, end))
            mask = (at < shared) | ((at >= start) & (at < end))
            slots = xp.upload(keys) if queries.source_slots is None else queries.source_slots[xp.upload(keys)]
            calls.append(Call(xp.upload(indexes.clip(0)), slots, mask))
        return Plan(calls, xp.upload(places))

    def attend(self, pool: Array, queries: Array, plan: Plan, sinks: Array | None = None) -> Array:
        return self.xp.concatenate([self._run(pool, queries, call, sinks) for call in plan.calls], 0)[plan.places]

    @abstractmethod
    def _run(self, pool: Array, queries: Array, call: Call, sinks: Array | None) -> Array:
        """One call's results, as [blocks * queries, heads, size]."""


def _blocks(runs: Runs, most_queries: int) -> list[_Block]:
    """Merge runs into blocks, while the products that the mask discards cost less than gathering the prefix again."""
    blocks: list[_Block] = []
    columns = (np.diff(runs.group, prepend=-1) == 0, runs.shared, runs.size, runs.end - runs.start)
    for run, (same_group, shared, count, own) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        if same_group:
            last = blocks[-1]
            discarded = last.queries * own + count * (last.keys - shared)
            if discarded <= READ_COST * shared and last.queries + count <= most_queries:
                blocks[-1] = _Block(range(last.runs.start, run + 1), shared, last.queries + count, last.keys + own)
                continue
        blocks.append(_Block(range(run, run + 1), shared, count, shared + own))
    return blocks


def _batches(blocks: list[_Block], most_keys: int) -> list[list[_Block]]:
    decoding = [block for block in blocks if block.queries == len(block.runs)]
    prompts = [block for block in blocks if block.queries > len(block.runs)]
    return _padded(decoding, PADDING_OF_DECODING, most_keys) + _padded(prompts, PADDING_OF_PROMPTS, most_keys)


def _padded(blocks: list[_Block], allowance: float, most_keys: int) -> list[list[_Block]]:
    """Batch the blocks. A new batch starts when padding would pass the allowance, or memory its bounds."""
    batches: list[list[_Block]] = []
    queries = keys = work = 0
    for block in sorted(blocks, key=lambda block: (block.queries.bit_length(), block.keys), reverse=True):
        own_work = (block.queries + READ_COST) * block.keys
        queries, keys, work = max(queries, block.queries), max(keys, block.keys), work + own_work
        if batches:
            gathered = (len(batches[-1]) + 1) * keys
            fits = gathered <= most_keys and gathered * queries <= MAX_PRODUCTS
            if fits and gathered * (queries + READ_COST) <= allowance * work + CALL_COST:
                batches[-1].append(block)
                continue
        batches.append([block])
        queries, keys, work = block.queries, block.keys, own_work
    return batches


def _lay_out(
    queries: Queries, all_runs: Runs, blocks: list[_Block], attention: Attention
) -> tuple[Integers, Integers, Integers]:
    """The blocks' query indexes (-1 is padding), their slots, and the three bounds of what each query sees."""
    sizes = np.array([len(block.runs) for block in blocks])
    runs = Runs(*(column[ranges(np.array([block.runs.start for block in blocks]), sizes)] for column in all_runs))
    leaders, block_of = np.cumsum(sizes) - sizes, np.repeat(np.arange(len(blocks)), sizes)
    height, width = max(block.queries for block in blocks), max(block.keys for block in blocks)

    own, shared = runs.end - runs.start, runs.shared[leaders]
    before = np.cumsum(own) - own
    offsets = runs.shared + before - before[leaders][block_of]
    own_slots = queries.slots(runs.table, runs.start, runs.end)
    # Padding is a slot that has been written, since even a masked NaN would spread.
    keys = np.full((len(blocks), width), own_slots[0])
    keys.ravel()[ranges(np.arange(len(blocks)) * width, shared)] = queries.slots(runs.table[leaders], 0, shared)
    keys.ravel()[ranges(block_of * width + offsets, own)] = own_slots

    members, run_of = ranges(runs.first, runs.size), np.repeat(np.arange(len(own)), runs.size)
    cells = ranges(block_of * height + runs.first - runs.first[leaders][block_of], runs.size)
    shift = offsets[run_of] - runs.start[run_of]  # from a position to its place among the keys
    start = np.maximum(shift + attention.first_keys(queries.positions[members]), offsets[run_of])
    indexes = np.full((len(blocks), height), -1)
    indexes.ravel()[cells] = members
    bounds = np.ones((3, indexes.size), np.int64)  # padding sees one key, so that its softmax is finite
    bounds[:, cells] = runs.shared[run_of], start, shift + queries.last_keys[members] + 1
    return indexes, keys, bounds.reshape(3, *indexes.shape)
