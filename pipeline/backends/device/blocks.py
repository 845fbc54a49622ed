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
READ_COST = 4  # of reading a key that has been gathered
GATHER_COST = 20  # of gathering it too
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


class Block(NamedTuple):
    runs: range
    shared: int
    queries: int
    keys: int

    @property
    def is_decoding(self) -> bool:
        return self.queries == len(self.runs)


def keys_within(size: int, attention: Attention) -> int:
    """How many keys, with their values, fit in `size` bytes at 16 bits."""
    return max(1, size // (4 * attention.cache.kv_heads * attention.cache.head_size))


def most_queries(queries: Queries) -> int:
    """How many a block may have in this step."""
    return int(np.clip(MAX_PRODUCTS // (queries.positions.max() + 1), 1, MAX_QUERIES))


def places(order: list[Integers], count: int) -> Integers:
    """Each query's index among the results, given the query of each result, or -1 for padding."""
    joined, found = np.concatenate([part.ravel() for part in order]), np.empty(count, np.int64)
    real = np.flatnonzero(joined >= 0)
    found[joined[real]] = real
    return found


@dataclass
class BlockKernel(ABC):
    """An `AttentionKernel` that runs such calls."""

    xp: Arrays

    def computes(self, attention: Attention) -> bool:
        return isinstance(attention.cache, KvCacheSpec) and not attention.soft_cap

    def plan(self, queries: Queries, attention: Attention, share: bool) -> Plan:
        xp, longest, calls, order = self.xp, most_queries(queries), [], []
        runs = queries.runs(attention, share, longest)
        for blocks in batches(form_blocks(runs, longest), keys_within(GATHERED_BYTES, attention)):
            indexes, keys, (shared, start, end) = lay_out(queries, runs, blocks, attention)
            order.append(indexes)
            at = xp.arange(keys.shape[1])
            shared, start, end = (xp.upload(bound[:, None, :, None]) for bound in (shared, start, end))
            mask = (at < shared) | ((at >= start) & (at < end))
            slots = xp.upload(keys) if queries.source_slots is None else queries.source_slots[xp.upload(keys)]
            calls.append(Call(xp.upload(indexes.clip(0)), slots, mask))
        return Plan(calls, xp.upload(places(order, len(queries.positions))))

    def attend(self, pool: Array, queries: Array, plan: Plan, sinks: Array | None = None) -> Array:
        return self.xp.concatenate([self._run(pool, queries, call, sinks) for call in plan.calls], 0)[plan.places]

    @abstractmethod
    def _run(self, pool: Array, queries: Array, call: Call, sinks: Array | None) -> Array:
        """One call's results, as [blocks * queries, heads, size]."""


def form_blocks(runs: Runs, longest: int) -> list[Block]:
    """Merge runs into blocks, while the products that the mask discards cost less than a block for each would.

    A run joins if it discards less than reading the prefix costs, or the whole block less than gathering it.
    """
    blocks, in_block = list[Block](), 0
    columns = (np.diff(runs.group, prepend=-1) == 0, runs.shared, runs.size, runs.end - runs.start)
    for run, (same_group, shared, count, own) in enumerate(zip(*(column.tolist() for column in columns), strict=True)):
        if same_group:
            last = blocks[-1]
            discarded = last.queries * own + count * (last.keys - shared)
            in_block += discarded
            is_worth_it = discarded <= READ_COST * shared or in_block <= GATHER_COST * shared
            if is_worth_it and last.queries + count <= longest:
                blocks[-1] = Block(range(last.runs.start, run + 1), shared, last.queries + count, last.keys + own)
                continue
        blocks.append(Block(range(run, run + 1), shared, count, shared + own))
        in_block = 0
    return blocks


def batches(blocks: list[Block], most_keys: int) -> list[list[Block]]:
    """The blocks of each call."""
    decoding = [block for block in blocks if block.is_decoding]
    prompts = [block for block in blocks if not block.is_decoding]
    return _padded(decoding, PADDING_OF_DECODING, most_keys) + _padded(prompts, PADDING_OF_PROMPTS, most_keys)


def _padded(blocks: list[Block], allowance: float, most_keys: int) -> list[list[Block]]:
    """Batch the blocks. A new batch starts when padding would pass the allowance, or memory its bounds."""
    calls: list[list[Block]] = []
    queries = keys = work = 0
    for block in sorted(blocks, key=lambda block: (block.queries.bit_length(), block.keys), reverse=True):
        own_work = (block.queries + READ_COST) * block.keys
        queries, keys, work = max(queries, block.queries), max(keys, block.keys), work + own_work
        if calls:
            gathered = (len(calls[-1]) + 1) * keys
            fits = gathered <= most_keys and gathered * queries <= MAX_PRODUCTS
            if fits and gathered * (queries + READ_COST) <= allowance * work + CALL_COST:
                calls[-1].append(block)
                continue
        calls.append([block])
        queries, keys, work = block.queries, block.keys, own_work
    return calls


def lay_out(
    queries: Queries, all_runs: Runs, blocks: list[Block], attention: Attention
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
