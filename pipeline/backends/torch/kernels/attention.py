"""Paged attention in Triton. It reads the pool in place, a tile for each program, and merges partial results.

A KV head's query heads are rows of one product, so its keys are read once for them all. Scores are in base 2. Every sum
has a fixed order, so a run repeats to the bit.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.specs import Attention, LatentCacheSpec

LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a query which sees none of a block's keys gets no NaN
MIN_DEPTH = 16  # of a product on tensor cores
MERGED_RESULTS, MERGED_NUMBERS = 8, 512  # a program of the merge takes this many results of this size at a time


class Block(NamedTuple):
    """What a program holds at once."""

    rows: int  # pairs of a query and a head
    keys: int
    warps: int
    stages: int


# By the widest values that each serves. They fit the 99 KiB of shared memory of the smallest GPUs, and spill nothing.
BLOCKS = {64: Block(64, 64, 4, 3), 128: Block(64, 64, 4, 3), 256: Block(32, 32, 4, 3), 512: Block(16, 32, 8, 2)}
# Without tensor cores, a thread holds the whole depth of its operands.
FLOAT32_BLOCKS = {32: Block(32, 32, 4, 2), 128: Block(16, 32, 8, 2), 512: Block(16, 16, 8, 1)}


class Layout(NamedTuple):
    """A kernel is compiled for each. Triton's tensors have sides that are powers of two, which are called widths."""

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    value_width: int
    tail_width: int  # of what a latent row holds after its value. It is 0 where keys and values are apart
    slot_size: int
    page_size: int
    capped: bool
    tile_heads: int  # of one KV head, in one tile
    head_tiles: int  # how many programs a tile takes for each KV head
    block: Block


class Tables(NamedTuple):
    """A `Tiling` on the device, with the step's pages."""

    tiles: Tensor
    queries: Tensor
    pages: Tensor
    results: int  # how many there may be
    merges: bool


@cache
def layout_of(attention: Attention, page_size: int, item_size: int) -> Layout:
    """`item_size` is that of the activations or of the cache, whichever is larger."""
    spec, group = attention.cache, attention.heads // attention.cache.kv_heads
    value_size = spec.rank if isinstance(spec, LatentCacheSpec) else spec.head_size
    blocks = FLOAT32_BLOCKS if item_size == torch.float32.itemsize else BLOCKS
    if value_size > max(blocks):
        raise ValueError(f"it takes heads of up to {max(blocks)} numbers, and the model's have {value_size}")
    block = blocks[min(width for width in blocks if width >= value_size)]
    tail_width = _width(spec.head_size - value_size) if isinstance(spec, LatentCacheSpec) else 0
    sizes = spec.head_size, value_size, _width(value_size), tail_width, math.prod(spec.slot_shape), page_size
    tiles = min(group, block.rows), triton.cdiv(group, block.rows)
    return Layout(attention.heads, spec.kv_heads, *sizes, bool(attention.soft_cap), *tiles, block)


def attend(
    pool: Tensor, queries: Tensor, tables: Tables, layout: Layout, attention: Attention, sinks: Tensor | None
) -> Tensor:
    """From [tokens, heads * size] to [tokens, heads * value size]."""
    results = queries.new_empty(tables.results, layout.heads * layout.value_size)
    log_sums = queries.new_empty((tables.results, layout.heads), dtype=torch.float32)
    # Sinks are a flag and not a variant of the kernel, so that the trial's code is the model's.
    _attend[(len(tables.tiles) * layout.kv_heads * layout.head_tiles,)](
        *(pool, queries.contiguous(), results, log_sums, tables.tiles, tables.queries, tables.pages),
        *(results if sinks is None else sinks, int(sinks is not None)),
        *(float(attention.softmax_scale), float(attention.soft_cap or 0), layout),
        num_warps=layout.block.warps,
        num_stages=layout.block.stages,
    )
    if tables.merges:
        heads = min(MERGED_NUMBERS // layout.value_width, triton.next_power_of_2(layout.heads))
        grid = len(queries), triton.cdiv(layout.heads, heads)
        _merge[grid](results, log_sums, tables.queries, layout, heads, MERGED_RESULTS)
    return results[: len(queries)]


def _width(size: int) -> int:
    return max(MIN_DEPTH, int(triton.next_power_of_2(size)))


@triton.jit(do_not_specialize=["has_sinks"], do_not_specialize_on_alignment=["tiles", "of_queries", "pages", "sinks"])
def _attend(
    pool, queries, results, log_sums, tiles, of_queries, pages, sinks, has_sinks, scale, cap, layout: tl.constexpr
):
    """One tile's results for one KV head, and the log-sum-exp of each."""
    # Neighbouring programs take the heads of one tile, which lie together in the pool.
    program = tl.program_id(0)
    kv_head = program // layout.head_tiles % layout.kv_heads
    tile = tiles + program // (layout.head_tiles * layout.kv_heads) * 6
    first, count, table = tl.load(tile), tl.load(tile + 1), pages + tl.load(tile + 2)
    start, end, result = tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)
    if count > 0:
        group: tl.constexpr = layout.heads // layout.kv_heads
        rows = tl.arange(0, layout.block.rows)
        in_group = program % layout.head_tiles * layout.tile_heads + rows % layout.tile_heads
        is_real = (rows // layout.tile_heads < count) & (in_group < group)
        # Rows that pad the tile repeat a real one, and are not stored.
        tokens = first + tl.minimum(rows // layout.tile_heads, count - 1)
        heads = kv_head * group + tl.minimum(in_group, group - 1)
        first_keys, last_keys = tl.load(of_queries + tokens * 4), tl.load(of_queries + tokens * 4 + 1)
        # Every query sees the keys between these, since the bounds ascend in a row and all see their prefix.
        common_first, common_last = tl.load(of_queries + (first + count - 1) * 4), tl.load(of_queries + first * 4 + 1)
        last_keys, common_last = tl.minimum(last_keys, end - 1), tl.minimum(common_last, end - 1)

        own = queries + (tokens.to(tl.int64) * layout.heads + heads) * layout.head_size
        query = _load_rows(own, is_real, layout.value_size, layout.value_width)
        tail_size: tl.constexpr = layout.head_size - layout.value_size
        if layout.tail_width:
            query_tail = _load_rows(own + layout.value_size, is_real, tail_size, layout.tail_width)

        # A sink is a key with no value, which the first result starts from.
        takes_sink = (has_sinks != 0) & (result == 0) & is_real
        peak = tl.where(takes_sink, tl.load(sinks + heads, takes_sink, 0).to(tl.float32) * LOG2_E, NO_PEAK)
        total = takes_sink.to(tl.float32)
        mixed = tl.full((layout.block.rows, layout.value_width), 0, tl.float32)
        factor = (cap if layout.capped else scale) * LOG2_E
        offsets = tl.arange(0, layout.block.keys)
        next_pages = tl.load(table + (start + offsets) // layout.page_size, start + offsets < end, 0)
        for at in range(start, end, layout.block.keys):
            # Pages are looked up a block ahead. Otherwise that would take a stage from the reading of keys.
            positions, ahead = at + offsets, at + layout.block.keys + offsets
            slots = next_pages.to(tl.int64) * layout.page_size + positions % layout.page_size
            next_pages = tl.load(table + ahead // layout.page_size, ahead < end, 0)
            stored, is_written = pool + slots * layout.slot_size + kv_head * layout.head_size, positions < end
            keys = _load_rows(stored, is_written, layout.value_size, layout.value_width).to(query.dtype)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if layout.tail_width:
                tails = _load_rows(stored + layout.value_size, is_written, tail_size, layout.tail_width)
                scores = tl.dot(query_tail, tl.trans(tails.to(query.dtype)), scores, input_precision="ieee")
                values = keys
            else:
                values = _load_rows(stored + layout.slot_size // 2, is_written, layout.value_size, layout.value_width)
            if layout.capped:
                scores = 1 - 2 / (tl.exp2(scores * (2 * LOG2_E * scale / cap)) + 1)  # tanh
            if (at < common_first) | (at + layout.block.keys - 1 > common_last):
                sees = (positions[None, :] >= first_keys[:, None]) & (positions[None, :] <= last_keys[:, None])
                scores = tl.where(sees, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights, rescale = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * rescale + tl.sum(weights, 1)
            mixed *= rescale[:, None]
            mixed = tl.dot(weights.to(query.dtype), values.to(query.dtype), mixed, input_precision="ieee")

        total = tl.where(total == 0, 1, total)  # a split may lie wholly outside what a query sees
        places = tl.where(result == 0, tokens, tl.load(of_queries + tokens * 4 + 2) + result - 1)
        places = places.to(tl.int64) * layout.heads + heads
        columns = tl.arange(0, layout.value_width)[None, :]
        is_kept = is_real[:, None] & (columns < layout.value_size)
        tl.store(results + places[:, None] * layout.value_size + columns, mixed * (1 / total)[:, None], is_kept)
        tl.store(log_sums + places, peak + tl.log2(total), is_real)


@triton.jit
def _load_rows(starts, is_real, size: tl.constexpr, width: tl.constexpr):
    columns = tl.arange(0, width)[None, :]
    return tl.load(starts[:, None] + columns, is_real[:, None] & (columns < size), 0)


@triton.jit(do_not_specialize_on_alignment=["of_queries"])
def _merge(results, log_sums, of_queries, layout: tl.constexpr, height: tl.constexpr, depth: tl.constexpr):
    """Merge a query's further results into its first, for `height` of its heads, `depth` results at a time."""
    token = tl.program_id(0).to(tl.int64)
    further, count = tl.load(of_queries + token * 4 + 2), tl.load(of_queries + token * 4 + 3)
    if count > 0:
        heads = tl.program_id(1) * height + tl.arange(0, height)[:, None, None]
        columns = tl.arange(0, layout.value_width)[None, None, :]
        is_head, is_column = heads < layout.heads, columns < layout.value_size
        peak = tl.full((height, 1, 1), NO_PEAK, tl.float32)
        total = tl.full((height, 1, 1), 0, tl.float32)
        mixed = tl.full((height, 1, layout.value_width), 0, tl.float32)
        for at in range(0, count + 1, depth):
            numbers = at + tl.arange(0, depth)[None, :, None]
            places = tl.where(numbers == 0, token, further + numbers - 1) * layout.heads + heads
            is_real = is_head & (numbers <= count)
            sums = tl.load(log_sums + places, is_real, NO_PEAK)
            parts = tl.load(results + places * layout.value_size + columns, is_real & is_column, 0)
            new_peak = tl.maximum(peak, tl.max(sums, 1, keep_dims=True))
            weights, rescale = tl.exp2(sums - new_peak), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * rescale + tl.sum(weights, 1, keep_dims=True)
            mixed = mixed * rescale + tl.sum(weights * parts.to(tl.float32), 1, keep_dims=True)
        tl.debug_barrier()  # the first result is overwritten, and other threads may have read it
        own = results + (token * layout.heads + heads) * layout.value_size
        tl.store(own + columns, mixed / total, is_head & is_column)
