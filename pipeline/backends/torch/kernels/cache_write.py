"""One Triton kernel for all that comes between a layer's projection and its attention.

It applies the norms and RoPE in float32, flags KV that is not finite, writes the cache and makes the step's copies.
Programs run in any order, so a copy never reads a slot that this step writes: it computes that token's KV again.
"""

from functools import cache
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.device.operations import Norm

BLOCK_NUMBERS = 2048  # what a program holds at once
REGISTERS = 128  # left to itself, the assembler takes fewer and spills
MAX_TOKENS = 16  # for one program, where heads are few and narrow


class Rotation(NamedTuple):
    """A step's RoPE."""

    positions: Tensor  # [tokens, 4]: on each of three axes, and then 1 for a token with the long frequencies
    frequencies: Tensor  # the short ones, the long ones, the axis of each, and last the scale
    half: int  # the number of frequencies, which is half of the dimensions that it covers


class Heads(NamedTuple):
    """Some columns of a projection, and the norm of each head in them."""

    rows: Tensor
    norm: Norm | None = None


class Writes(NamedTuple):
    # Rows of a source and a slot. A source is a token's index, or ~slot. A row with a negative slot is skipped.
    table: Tensor
    finite: Tensor  # a flag for each token, which is cleared if its KV is not finite


class Layout(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int
    has_values: bool
    rope_start: int  # RoPE covers a head's dimensions from this one
    # A program's block, whose sides are powers of two.
    tokens: int
    query_height: int
    kv_height: int
    width: int


@cache
def _layout(heads: int, slot_shape: tuple[int, int], rope_start: int) -> Layout:
    (rows, size), power = slot_shape, triton.next_power_of_2
    kv_heads, most = max(1, rows // 2), max(1, BLOCK_NUMBERS // power(size))
    heights = min(most, power(heads)), min(most, power(kv_heads))
    tokens = min(MAX_TOKENS, most // heights[0])
    return Layout(heads, kv_heads, size, rows > 1, rope_start, tokens, *heights, power(size))


def write(
    pool: Tensor, parts: tuple[Heads, Heads, Heads], rotation: Rotation, writes: Writes, rope_start: int = 0
) -> Tensor:
    """Return the rotated queries. `parts` are the queries, the keys and the values, of which a latent pool has none."""
    queries = parts[0].rows
    layout = _layout(queries.shape[1] // pool.shape[2], pool.shape[1:], rope_start)
    rotated, counts = queries.new_empty(queries.shape), (len(queries), len(writes.table))
    # Norms and RoPE are not variants of the kernel, so that the trial's code is the model's.
    arguments = [
        argument
        for rows, norm in parts
        for argument in (rows, rows.stride(0), *((norm.weight, float(norm.epsilon)) if norm else (rotated, -1.0)))
    ]
    programs = sum(triton.cdiv(count, layout.tokens) for count in counts)
    _write[(programs,)](pool, rotated, *writes, *counts, *rotation, *arguments, layout, maxnreg=REGISTERS)
    return rotated


@triton.jit(
    do_not_specialize=["token_count", "write_count"],
    do_not_specialize_on_alignment=["writes", "finite", "positions", "frequencies"],
)
def _write(
    pool,
    rotated,
    writes,
    finite,
    token_count,
    write_count,
    positions,
    frequencies,
    half,
    queries,
    query_stride,
    query_weight,
    query_epsilon,
    keys,
    key_stride,
    key_weight,
    key_epsilon,
    values,
    value_stride,
    value_weight,
    value_epsilon,
    layout: tl.constexpr,
):
    """The first programs take the queries, and the others the writes. A negative epsilon stands for no norm."""
    size: tl.constexpr = layout.head_size
    query_programs = (token_count + layout.tokens - 1) // layout.tokens
    within = tl.arange(0, layout.tokens)[:, None, None].to(tl.int64)
    columns = tl.arange(0, layout.width)[None, None, :]
    if tl.program_id(0) < query_programs:
        tokens = tl.program_id(0) * layout.tokens + within
        turn = _turn(positions, frequencies, half, tokens, tokens < token_count, layout)
        for first in range(0, layout.heads, layout.query_height):
            heads = first + tl.arange(0, layout.query_height)[None, :, None]
            is_real = (tokens < token_count) & (heads < layout.heads) & (columns < size)
            given = queries + tokens * query_stride + heads * size
            query = _rotated(given, is_real, query_weight, query_epsilon, half, turn, layout)
            tl.store(rotated + (tokens * layout.heads + heads) * size + columns, query, is_real)
    else:
        entries = (tl.program_id(0) - query_programs) * layout.tokens + within
        sources = tl.load(writes + entries * 2, entries < write_count, 0).to(tl.int64)
        slots = tl.load(writes + entries * 2 + 1, entries < write_count, -1).to(tl.int64)
        turn = _turn(positions, frequencies, half, sources, sources >= 0, layout)
        part_size: tl.constexpr = layout.kv_heads * size
        slot_size: tl.constexpr = part_size * (2 if layout.has_values else 1)
        faults = tl.full((layout.tokens, layout.kv_height, layout.width), 0, tl.int1)
        for first in range(0, layout.kv_heads, layout.kv_height):
            heads = first + tl.arange(0, layout.kv_height)[None, :, None]
            is_real = (slots >= 0) & (heads < layout.kv_heads) & (columns < size)
            is_new, is_old = is_real & (sources >= 0), is_real & (sources < 0)
            source = pool + (-1 - sources) * slot_size + heads * size + columns
            target = pool + slots * slot_size + heads * size + columns
            given = keys + sources * key_stride + heads * size
            key = _rotated(given, is_new, key_weight, key_epsilon, half, turn, layout)
            faults |= _store(target, key, is_new, source, is_old)
            if layout.has_values:
                value = tl.load(values + sources * value_stride + heads * size + columns, is_new, 0).to(tl.float32)
                if value_epsilon >= 0:
                    weight = tl.load(value_weight + columns, columns < size, 0)
                    value *= _inverse_rms(value, value_epsilon, size) * weight
                faults |= _store(target + part_size, value, is_new, source + part_size, is_old)
        is_faulty = tl.max(tl.max(faults.to(tl.int32), 2, keep_dims=True), 1, keep_dims=True)
        tl.store(finite + sources, False, is_faulty != 0)


@triton.jit
def _turn(positions, frequencies, half, tokens, is_real, layout: tl.constexpr):
    """Each dimension's cosine and signed sine, times the scale. An angle is a float32 product, as in transformers."""
    dimensions = tl.arange(0, layout.width)[None, None, :] - layout.rope_start
    turns = (dimensions >= 0) & (dimensions < 2 * half)
    own = frequencies + tl.where(dimensions < half, dimensions, dimensions - half)
    axes = tl.load(own + 2 * half, turns, 0)
    of_token = positions + tokens * 4
    time, height = tl.load(of_token, is_real, 0), tl.load(of_token + 1, is_real, 0)
    width, is_long = tl.load(of_token + 2, is_real, 0), tl.load(of_token + 3, is_real, 0)
    position = tl.where(axes == 0, time, tl.where(axes == 1, height, width))
    angles = position.to(tl.float32) * tl.load(own + is_long * half, turns, 0)
    scale = tl.load(frequencies + 3 * half)
    return tl.where(turns, tl.cos(angles) * scale, 1), tl.sin(angles) * tl.where(dimensions < half, -scale, scale)


@triton.jit
def _rotated(given, is_real, weight, epsilon, half, turn, layout: tl.constexpr):
    """Heads after their norm and RoPE. `given` points to the start of each."""
    columns = tl.arange(0, layout.width)[None, None, :]
    heads = tl.load(given + columns, is_real, 0).to(tl.float32)
    partners = _partners(given, is_real, half, layout)
    if epsilon >= 0:
        factor, is_column = _inverse_rms(heads, epsilon, layout.head_size), columns < layout.head_size
        heads *= factor * tl.load(weight + columns, is_column, 0)
        partners *= factor * _partners(weight, is_column, half, layout)
    cosines, sines = turn
    return heads * cosines + partners * sines


@triton.jit
def _partners(given, is_real, half, layout: tl.constexpr):
    """For each dimension, the one that it rotates against, or 0. Two loads keep each of them contiguous."""
    columns = tl.arange(0, layout.width)[None, None, :]
    dimensions = columns - layout.rope_start
    later = tl.load(given + columns + half, is_real & (dimensions >= 0) & (dimensions < half), 0)
    earlier = tl.load(given + columns - half, is_real & (dimensions >= half) & (dimensions < 2 * half), 0)
    return later.to(tl.float32) + earlier.to(tl.float32)


@triton.jit
def _inverse_rms(heads, epsilon, size: tl.constexpr):
    return tl.rsqrt(tl.sum(heads * heads, 2, keep_dims=True) / size + epsilon)


@triton.jit
def _store(target, new, is_new, source, is_old):
    """Store `new`, with zeros for what the pool's type cannot hold, or else copy. Returns where zeros were stored."""
    new = new.to(target.dtype.element_ty)
    is_finite = tl.abs(new.to(tl.float32)) < float("inf")
    tl.store(target, tl.where(is_new & is_finite, new, tl.load(source, is_old, 0)), is_new | is_old)
    return is_new & ~is_finite
