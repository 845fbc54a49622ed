"""A row's scores in Triton: its logits after their transform, repetition penalty, biases and mask.

Scores are never stored. Each pass makes them again in registers, from the logits as the head left them. A tile is
[groups, 8]: a group is the 8 tokens of one byte of a mask, which a thread reads in one load. Four groups are a word.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

INFINITY = tl.constexpr(float("inf"))
# The lines of `Inputs.table`, each with an entry for every row and one more. The first six hold float32.
TEMPERATURE, TOP_K, TOP_P, MIN_P, PENALTY, UNIFORM = map(tl.constexpr, range(6))
IS_RANDOM, IS_PROCESSED = map(tl.constexpr, range(6, 8))
# These say where in the table a row's list starts. Its biases are pairs of a token and a float32.
PENALISED, BIASES, ASKED = map(tl.constexpr, range(8, 11))
LINES = 11
# What the scan finds in each chunk of a row. A total is of weights, against the chunk's own peak.
PEAK, FIRST_AT_PEAK, LOWEST, TOTAL, RAW_PEAK, RAW_LOWEST, RAW_TOTAL = map(tl.constexpr, range(7))
STATISTICS = tl.constexpr(7)


class Sizes(NamedTuple):
    vocabulary: int
    words: int
    chunk: int  # the groups that one program scans
    chunks: int
    padded_chunks: int  # to a power of two
    tile: int  # the groups that a search reads at a time


class Inputs(NamedTuple):
    """The buffers of all rows. One that no row needs may be any other of its type."""

    logits: Tensor
    table: Tensor
    masks: Tensor  # [rows, words]
    penalised: Tensor  # [rows, words], with a bit for each token
    bias_owners: Tensor  # [rows, words]: the row of `biases` that holds a word's, or -1
    biases: Tensor  # [one for each bias, 32]


class Row(NamedTuple):
    """All that one row's scores are made from, inside a kernel."""

    logits: tl.tensor
    scale: tl.tensor
    soft_cap: tl.tensor  # 0 is off
    has_mask: tl.tensor
    mask: tl.tensor
    has_penalty: tl.tensor
    penalised: tl.tensor
    penalty: tl.tensor
    has_biases: tl.tensor
    bias_owners: tl.tensor
    biases: tl.tensor


@triton.jit
def entry(table, line: tl.constexpr, past: tl.constexpr = 0):
    """This program's row's entry in a line of the table."""
    value = tl.load(table + line * (tl.num_programs(0) + 1) + tl.program_id(0) + past)
    if line < IS_RANDOM:
        value = value.to(tl.float32, bitcast=True)
    return value


@triton.jit
def open_row(inputs, scale, soft_cap, has_masks, is_edited, sizes: tl.constexpr):
    """This program's row. Unless it `is_edited`, its scores are its raw logits."""
    table, index = inputs.table, tl.program_id(0).to(tl.int64)
    return Row(
        inputs.logits + index * sizes.vocabulary,
        scale,
        soft_cap,
        is_edited & (has_masks != 0),
        inputs.masks + index * sizes.words,
        is_edited & (entry(table, PENALISED) < entry(table, PENALISED, 1)),
        inputs.penalised + index * sizes.words,
        entry(table, PENALTY),
        is_edited & (entry(table, BIASES) < entry(table, BIASES, 1)),
        inputs.bias_owners + index * sizes.words,
        inputs.biases,
    )


@triton.jit
def raw_logits(row, tokens, is_present):
    logits = tl.load(row.logits + tokens, is_present, 0).to(tl.float32) * row.scale
    if row.soft_cap != 0:  # tanh, which the interpreter lacks
        logits = row.soft_cap * (1 - 2 / (tl.exp(logits * (2 / row.soft_cap)) + 1))
    return logits


@triton.jit
def read_tile(row, groups, is_live, sizes: tl.constexpr):
    """The tokens of these groups, whether each exists, and their raw logits and scores. An absent one scores -inf."""
    within, words = tl.arange(0, 8)[None, :], groups >> 2
    tokens, bits = groups[:, None] * 8 + within, (groups & 3)[:, None] * 8 + within
    is_present = is_live[:, None] & (tokens < sizes.vocabulary)
    raw = raw_logits(row, tokens, is_present)
    scores = raw
    if row.has_penalty:
        is_penalised = (tl.load(row.penalised + words, is_live, 0)[:, None] >> bits) & 1 != 0
        scores = tl.where(is_penalised, tl.where(raw < 0, raw * row.penalty, _divided(raw, row.penalty)), raw)
    if row.has_biases:
        owners = tl.load(row.bias_owners + words, is_live, -1)[:, None]
        scores += tl.load(row.biases + owners.to(tl.int64) * 32 + bits, owners >= 0, 0)
    if row.has_mask:
        scores = tl.where((tl.load(row.mask + words, is_live, 0)[:, None] >> bits) & 1 != 0, scores, -INFINITY)
    return tokens, is_present, raw, tl.where(is_present, scores, -INFINITY)


@triton.jit
def _divided(values, divisor):
    """One step of Newton's method rounds it as the host does, so that 16-bit logits tie alike on both."""
    quotients = values * (1 / divisor)
    return tl.fma(tl.fma(-quotients, divisor, values), 1 / divisor, quotients)


@triton.jit(do_not_specialize=["last_stride"], do_not_specialize_on_alignment=["last_tokens"])
def scatter_edits(inputs, last_tokens, last_stride, sizes: tl.constexpr):
    """Lay a row's lists of penalised tokens and of biases out by word, so that a tile can look its own up."""
    table, lanes, offset = inputs.table, tl.arange(0, sizes.chunk), tl.program_id(0).to(tl.int64) * sizes.words
    penalised, owners = inputs.penalised + offset, inputs.bias_owners + offset

    at, end = entry(table, PENALISED), entry(table, PENALISED, 1)
    if at < end:
        _fill(penalised, 0, sizes)
    while at < end:
        is_live = at + lanes < end
        tokens = tl.load(table + at + lanes, is_live, 0)
        tokens = tl.where(tokens < 0, tl.load(last_tokens + (-1 - tokens) * last_stride, tokens < 0, 0), tokens)
        tl.atomic_or(penalised + (tokens >> 5), (1 << (tokens & 31)).to(tl.int32), is_live, "relaxed")
        at += sizes.chunk

    start = tl.load(table + BIASES * (tl.num_programs(0) + 1))
    first, last = (entry(table, BIASES) - start) // 2, (entry(table, BIASES, 1) - start) // 2
    if first < last:
        _fill(owners, -1, sizes)
    at = first
    while at < last:
        places = at + lanes
        tokens = tl.load(table + start + 2 * places, places < last, 0)
        tl.atomic_max(owners + (tokens >> 5), places, places < last, "relaxed")
        tl.store(inputs.biases + places.to(tl.int64)[:, None] * 32 + tl.arange(0, 32), 0.0, (places < last)[:, None])
        at += sizes.chunk
    tl.debug_barrier()
    at = first
    while at < last:
        places = at + lanes
        tokens = tl.load(table + start + 2 * places, places < last, 0)
        values = tl.load(table + start + 2 * places + 1, places < last, 0).to(tl.float32, bitcast=True)
        owner = tl.load(owners + (tokens >> 5), places < last, 0, volatile=True).to(tl.int64)
        # A token has at most two biases, so their order cannot change the sum.
        tl.atomic_add(inputs.biases + owner * 32 + (tokens & 31), values, places < last, "relaxed")
        at += sizes.chunk


@triton.jit
def _fill(words, value, sizes: tl.constexpr):
    for first in range(0, sizes.words, sizes.chunk):
        places = first + tl.arange(0, sizes.chunk)
        tl.store(words + places, value, places < sizes.words)
    tl.debug_barrier()


@triton.jit(do_not_specialize=["has_masks", "top"])
def scan(inputs, scale, soft_cap, has_masks, top, statistics, maxima, raw_maxima, sizes: tl.constexpr):
    """Read one chunk of one row, for its statistics and the largest score of each word."""
    index, chunk = tl.program_id(0).to(tl.int64), tl.program_id(1)
    row = open_row(inputs, scale, soft_cap, has_masks, chunk >= 0, sizes)
    groups = chunk * sizes.chunk + tl.arange(0, sizes.chunk)
    tokens, is_present, raw, scores = read_tile(row, groups, groups < 4 * sizes.words, sizes)
    words = chunk * (sizes.chunk // 4) + tl.arange(0, sizes.chunk // 4)
    statistics += index * STATISTICS * sizes.chunks + chunk

    peak = _store_maxima(scores, maxima + index * sizes.words, words, sizes)
    first_at_peak = tl.min(tl.where(scores == peak, tokens, sizes.vocabulary - 1))
    weights = tl.exp((scores - tl.where(peak > -INFINITY, peak, 0)) * (1 / entry(inputs.table, TEMPERATURE)))
    tl.store(statistics + PEAK * sizes.chunks, peak)
    tl.store(statistics + FIRST_AT_PEAK * sizes.chunks, first_at_peak.to(tl.float32))
    tl.store(statistics + LOWEST * sizes.chunks, tl.min(tl.where(scores > -INFINITY, scores, INFINITY)))
    # Times zero, a logit that is not finite makes the total NaN.
    tl.store(statistics + TOTAL * sizes.chunks, tl.sum(weights + raw * 0))
    if top >= 0:
        present = tl.where(is_present, raw, -INFINITY)
        raw_peak = _store_maxima(present, raw_maxima + index * sizes.words, words, sizes)
        tl.store(statistics + RAW_PEAK * sizes.chunks, raw_peak)
        tl.store(statistics + RAW_LOWEST * sizes.chunks, tl.min(tl.where(is_present, raw, INFINITY)))
        tl.store(statistics + RAW_TOTAL * sizes.chunks, tl.sum(tl.exp(present - raw_peak)))


@triton.jit
def _store_maxima(tile, maxima, words, sizes: tl.constexpr):
    """Returns the largest of them."""
    largest = tl.max(tl.reshape(tl.max(tile, 1), (sizes.chunk // 4, 4)), 1)
    tl.store(maxima + words, largest, words < sizes.words)
    return tl.max(largest)
