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
WHOLE_HEAD = 64  # a head up to this size is in one part
MERGED_NUMBERS = 1024  # of a result, for one program of the merge


class Block(NamedTuple):
    """What a program holds at once."""

    rows: int  # pairs of a query and a head
    keys: int
    warps: int
    stages: int


# By the most numbers that each serves in a key and its value. All fit the 99 KiB of shared memory of an sm89 GPU.
BLOCKS = {
    128: Block(64, 64, 4, 3),
    256: Block(64, 32, 4, 3),
    512: Block(32, 32, 4, 3),
    640: Block(16, 32, 4, 3),
    1024: Block(16, 16, 4, 3),
}
# Without tensor cores, a thread holds the whole depth of its operands.
FLOAT32_BLOCKS = {64: Block(64, 64, 8, 2), 256: Block(16, 32, 8, 2), 1024: Block(16, 16, 8, 1)}


class Layout(NamedTuple):
    """A kernel is compiled for each.

    A head is in two parts, each padded to a power of two, so that few sizes waste any work. The front of a latent row
    is its value. Halves of 64 also let each warp keep its own rows from the first product to the second.
    """

    heads: int
    kv_heads: int
    head_size: int
    value_size: int
    is_latent: bool
    front: int  # the size of each part
    back: int  # 0 if there is only one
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
    is_latent = isinstance(spec, LatentCacheSpec)
    value_size = spec.rank if isinstance(spec, LatentCacheSpec) else spec.head_size
    blocks, slot_size = FLOAT32_BLOCKS if item_size == torch.float32.itemsize else BLOCKS, math.prod(spec.slot_shape)
    block = next((block for most, block in blocks.items() if slot_size <= most * spec.kv_heads), None)
    if block is None:
        raise ValueError(f"the model's heads of {spec.head_size} are too wide for it")
    front = value_size if is_latent or value_size <= WHOLE_HEAD else triton.next_power_of_2(value_size) // 2
    head = spec.head_size, value_size, is_latent, front, spec.head_size - front
    tiles = min(group, block.rows), triton.cdiv(group, block.rows)
    return Layout(attention.heads, spec.kv_heads, *head, slot_size, page_size, bool(attention.soft_cap), *tiles, block)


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
        width = triton.next_power_of_2(layout.value_size)
        height = min(MERGED_NUMBERS // width, triton.next_power_of_2(layout.heads))
        grid = len(queries), triton.cdiv(layout.heads, height)
        _merge[grid](results, log_sums, tables.queries, layout, height, width)
    return results[: len(queries)]


@triton.constexpr_function
def _width(size):
    return max(MIN_DEPTH, 1 << (size - 1).bit_length())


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
        last_keys = tl.minimum(last_keys, end - 1)

        own = queries + (tokens.to(tl.int64) * layout.heads + heads) * layout.head_size
        query = _load_rows(own, is_real, layout.front)
        mixed = tl.full((layout.block.rows, _width(layout.front)), 0, tl.float32)
        if layout.back:
            query_back = _load_rows(own + layout.front, is_real, layout.back)
            mixed_back = tl.full((layout.block.rows, _width(layout.back)), 0, tl.float32)

        # A sink is a key with no value, which the first result starts from.
        takes_sink = tl.where(is_real, result, 1) < has_sinks
        peak = tl.where(takes_sink, tl.load(sinks + heads, takes_sink, 0).to(tl.float32) * LOG2_E, NO_PEAK)
        total = takes_sink.to(tl.float32)
        factor = (cap if layout.capped else scale) * LOG2_E
        offsets = tl.arange(0, layout.block.keys)
        next_pages = _pages(table, start + offsets, end, layout.page_size)
        for at in range(start, end, layout.block.keys):
            # Pages are looked up a block ahead. Otherwise that would take a stage from the reading of keys.
            positions = at + offsets
            slots = next_pages * layout.page_size + (positions.to(tl.uint32) % layout.page_size).to(tl.int32)
            next_pages = _pages(table, positions + layout.block.keys, end, layout.page_size)
            stored = pool + slots.to(tl.int64) * layout.slot_size + kv_head * layout.head_size
            is_written = positions < end  # other slots may hold NaN, which a weight of zero would not hide
            keys = _load_rows(stored, is_written, layout.front).to(query.dtype)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if layout.back:
                keys_back = _load_rows(stored + layout.front, is_written, layout.back).to(query.dtype)
                scores = tl.dot(query_back, tl.trans(keys_back), scores, input_precision="ieee")
            if layout.capped:
                scores = 1 - 2 / (tl.exp2(scores * (2 * LOG2_E * scale / cap)) + 1)  # tanh
            # A branch around the mask would hide from Triton that one product feeds the next.
            sees = (positions[None, :] >= first_keys[:, None]) & (positions[None, :] <= last_keys[:, None])
            scores = tl.where(sees, scores, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(scores, 1) * factor)
            weights, rescale = tl.exp2(scores * factor - new_peak[:, None]), tl.exp2(peak - new_peak)
            peak, total = new_peak, total * rescale + tl.sum(weights, 1)
            weights, stored = weights.to(query.dtype), stored + layout.slot_size // 2
            values = keys if layout.is_latent else _load_rows(stored, is_written, layout.front).to(query.dtype)
            mixed = tl.dot(weights, values, mixed * rescale[:, None], input_precision="ieee")
            if layout.front < layout.value_size:
                values_back = _load_rows(stored + layout.front, is_written, layout.back).to(query.dtype)
                mixed_back = tl.dot(weights, values_back, mixed_back * rescale[:, None], input_precision="ieee")

        total = tl.where(total == 0, 1, total)  # a split may lie wholly outside what a query sees
        places = tl.where(result == 0, tokens, tl.load(of_queries + tokens * 4 + 2) + result - 1)
        places = places.to(tl.int64) * layout.heads + heads
        kept, share = results + places * layout.value_size, (1 / total)[:, None]
        _store_rows(kept, mixed * share, is_real, layout.front)
        if layout.front < layout.value_size:
            _store_rows(kept + layout.front, mixed_back * share, is_real, layout.back)
        tl.store(log_sums + places, peak + tl.log2(total), is_real)


@triton.jit
def _pages(table, positions, end, page_size: tl.constexpr):
    return tl.load(table + (positions.to(tl.uint32) // page_size).to(tl.int32), positions < end, 0)


@triton.jit
def _load_rows(starts, is_real, size: tl.constexpr):
    columns = tl.arange(0, _width(size))[None, :]
    return tl.load(starts[:, None] + columns, is_real[:, None] & (columns < size), 0)


@triton.jit
def _store_rows(starts, rows, is_real, size: tl.constexpr):
    columns = tl.arange(0, _width(size))[None, :]
    tl.store(starts[:, None] + columns, rows, is_real[:, None] & (columns < size))


@triton.jit(do_not_specialize_on_alignment=["of_queries"])
def _merge(results, log_sums, of_queries, layout: tl.constexpr, height: tl.constexpr, width: tl.constexpr):
    """Merge a query's further results into its first, for `height` of its heads."""
    token = tl.program_id(0).to(tl.int64)
    further, count = tl.load(of_queries + token * 4 + 2).to(tl.int64), tl.load(of_queries + token * 4 + 3)
    if count > 0:
        heads = tl.program_id(1) * height + tl.arange(0, height)[:, None]
        columns = tl.arange(0, width)[None, :]
        is_head, offsets = heads < layout.heads, heads * layout.value_size + columns
        is_real, size = is_head & (columns < layout.value_size), layout.heads * layout.value_size
        peak, total = tl.load(log_sums + token * layout.heads + heads, is_head, 0), tl.full((height, 1), 1, tl.float32)
        mixed = tl.load(results + token * size + offsets, is_real, 0).to(tl.float32)
        for at in tl.range(count, loop_unroll_factor=8):  # so that a long context's many results are read together
            log_sum = tl.load(log_sums + (further + at) * layout.heads + heads, is_head, 0)
            part = tl.load(results + (further + at) * size + offsets, is_real, 0)
            new_peak = tl.maximum(peak, log_sum)
            weight, rescale = tl.exp2(log_sum - new_peak), tl.exp2(peak - new_peak)
            peak, total, mixed = new_peak, total * rescale + weight, mixed * rescale + weight * part
        tl.debug_barrier()  # several threads may have read a number that one now overwrites
        tl.store(results + token * size + offsets, mixed / total, is_real)
