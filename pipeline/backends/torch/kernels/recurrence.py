"""One token of a recurrent layer in Triton. States are read and written where they lie in the pool.

A program takes one part of a state through every span of a chain. No other chain uses the slots that it writes, and no
other program that part, so programs never race. Barriers order the reads and writes of a program's own threads.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.recurrence import L2_EPSILON, Convolution, Scan
from pipeline.backends.torch import chains
from pipeline.backends.torch.kernels.gates import clipped, silu
from pipeline.backends.torch.kernels.norms import unit_rms
from pipeline.backends.torch.kernels.rows import row_tile, strided_rows

MAX_CHANNELS = 512  # of a program
STATE_NUMBERS = 4096  # of a program, which is 32 for each thread
UNIT_EPSILON = tl.constexpr(L2_EPSILON)
TOKEN, SOURCE, TARGET, NEXT, IS_FIRST, FIELDS = map(tl.constexpr, (*map(int, chains.Field), len(chains.Field)))


class Columns(NamedTuple):
    """Some columns of a step's activations."""

    first: Tensor
    stride: int

    @staticmethod
    def of(x: Tensor) -> "Columns":
        return Columns(x := strided_rows(x), x.stride(0))


class ScanInputs(NamedTuple):
    queries: Columns
    keys: Columns
    written: Columns  # the values, which is a name that Triton keeps for itself
    steps: Columns
    strengths: Columns | None  # for the delta rule
    skip: Tensor | None  # for Mamba-2
    rates: Tensor
    step_bias: Tensor


class ScanShape(NamedTuple):
    heads: int
    value_size: int
    key_size: int
    heads_of_key: int
    height: int  # a program has this many rows of one head's state
    width: int


def convolve(
    history: Tensor, x: Tensor, convolution: Convolution, table: Tensor, gates: tuple[Tensor, Tensor] | None
) -> Tensor:
    """As `Recurrence.convolve`. Here and below, only the rows of the tokens in `table` are written."""
    (taps, channels), y = convolution.taps.shape, x.new_empty(x.shape)
    width = min(triton.next_power_of_2(channels), MAX_CHANNELS)
    before, after = map(Columns.of, gates) if gates else (None, None)
    grid, constants = (len(table), triton.cdiv(channels, width)), (taps, triton.next_power_of_2(taps), channels, width)
    _convolve[grid](table, history, Columns.of(x), before, after, *convolution, y, *constants)
    return y


def scan_step(
    states: Tensor,
    qkv: tuple[Tensor, Tensor, Tensor],
    steps: Tensor,
    gate: Tensor,
    scan: Scan,
    table: Tensor,
    strengths: Tensor | None = None,
    skip: Tensor | None = None,
) -> Tensor:
    """`Recurrence.gated_delta` if there are `strengths`, and `Recurrence.mamba2` if there is a `skip`.

    The norm has a launch of its own, since it covers more rows of the states than one program can hold.
    """
    heads, value_size, key_size = states.shape[1:]
    width = triton.next_power_of_2(key_size)
    height = min(triton.next_power_of_2(value_size), max(1, STATE_NUMBERS // width))
    shape = ScanShape(heads, value_size, key_size, heads // scan.key_heads, height, width)
    queries, keys, values = map(Columns.of, qkv)
    own = None if strengths is None else Columns.of(strengths), skip
    inputs = ScanInputs(queries, keys, values, Columns.of(steps), *own, scan.rates, scan.step_bias)
    results = states.new_empty((len(table), heads * value_size), dtype=torch.float32)
    grid = len(table), heads * triton.cdiv(value_size, height)
    _scan[grid](table, states, inputs, results, *map(float, scan.step_limits), shape)

    y, groups = gate.new_empty(gate.shape), heads if skip is None else scan.key_heads
    height, width, warps = row_tile(size := heads * value_size // groups)
    arguments = table, results, Columns.of(gate), scan.norm_weight, y, float(scan.norm_epsilon)
    grid = len(table), triton.cdiv(groups, height)
    _gated_norm[grid](*arguments, skip is not None, groups, size, height, width, num_warps=warps)
    return y


@triton.jit(do_not_specialize_on_alignment=["table"])
def _convolve(
    table,
    history,
    x,
    before,
    after,
    all_taps,
    bias,
    y,
    taps: tl.constexpr,
    padded: tl.constexpr,
    channels: tl.constexpr,
    width: tl.constexpr,
):
    columns, ages = tl.program_id(1) * width + tl.arange(0, width)[None, :], tl.arange(0, padded)[:, None]
    inside, places = columns < channels, ages * channels + columns
    factors, offsets = tl.load(all_taps + places, inside & (ages < taps), 0), tl.load(bias + columns, inside, 0)
    span = _first_span(table)
    while span >= 0:
        token, source, target, following = _entry(table, span)
        newest = _read(x, token, columns, inside)
        if before is not None:
            newest *= _read(before, token, columns, inside)
        is_held = inside & (ages < taps - 1) & (source >= 0)
        window = tl.load(history + source * ((taps - 1) * channels) + places, is_held, 0)
        window = tl.where(ages == taps - 1, newest, window)
        total = tl.sum(window * factors, 0)[None, :] + offsets
        if after is not None:
            total *= _read(after, token, columns, inside)
        else:
            total = silu(total)
        tl.store(y + token * channels + columns, total, inside)
        tl.debug_barrier()
        is_kept = inside & (ages > 0) & (ages < taps) & (target >= 0)
        tl.store(history + target * ((taps - 1) * channels) + (places - channels), window, is_kept)
        tl.debug_barrier()
        span = following


@triton.jit(do_not_specialize_on_alignment=["table"])
def _scan(table, states, inputs, results, least_step, most_step, shape: tl.constexpr):
    parts: tl.constexpr = (shape.value_size + shape.height - 1) // shape.height
    head_rows: tl.constexpr = shape.heads * shape.value_size
    head = tl.program_id(1) // parts
    own_rows = tl.program_id(1) % parts * shape.height + tl.arange(0, shape.height)
    rows, columns = head * shape.value_size + own_rows, tl.arange(0, shape.width)
    is_row, is_column = own_rows < shape.value_size, columns < shape.key_size
    places, inside = rows[:, None] * shape.key_size + columns[None, :], is_row[:, None] & is_column[None, :]
    key_columns = head // shape.heads_of_key * shape.key_size + columns
    span = _first_span(table)
    while span >= 0:
        token, source, target, following = _entry(table, span)
        state = tl.load(states + source * (head_rows * shape.key_size) + places, inside & (source >= 0), 0)
        query = _read(inputs.queries, token, key_columns, is_column)[None, :]
        key = _read(inputs.keys, token, key_columns, is_column)[None, :]
        value = _read(inputs.written, token, rows, is_row)
        step = _read(inputs.steps, token, head, True) + tl.load(inputs.step_bias + head)
        step = clipped(_softplus(step), least_step, most_step)
        state *= tl.exp(step * tl.load(inputs.rates + head))
        if inputs.strengths is not None:
            key = _unit_length(key)
            strength = tl.sigmoid(_read(inputs.strengths, token, head, True))
            state += ((value - tl.sum(state * key, 1)) * strength)[:, None] * key
            result = tl.sum(state * _unit_length(query), 1) * shape.key_size**-0.5
        else:
            state += (value * step)[:, None] * key
            result = tl.sum(state * query, 1) + value * tl.load(inputs.skip + head)
        tl.store(results + span.to(tl.int64) * head_rows + rows, result, is_row)
        tl.debug_barrier()
        tl.store(states + target * (head_rows * shape.key_size) + places, state, inside & (target >= 0))
        tl.debug_barrier()
        span = following


@triton.jit(do_not_specialize_on_alignment=["table"])
def _gated_norm(
    table,
    results,
    gate,
    weight,
    y,
    epsilon,
    gate_first: tl.constexpr,
    groups: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    span = tl.program_id(0).to(tl.int64)
    token = tl.load(table + span * FIELDS + TOKEN).to(tl.int64)
    own_groups, within = tl.program_id(1) * height + tl.arange(0, height)[:, None], tl.arange(0, width)[None, :]
    columns, inside = own_groups * size + within, (own_groups < groups) & (within < size)
    numbers = tl.load(results + span * (groups * size) + columns, inside, 0)
    factors = silu(_read(gate, token, columns, inside))
    numbers = unit_rms(numbers * factors, size, epsilon) if gate_first else unit_rms(numbers, size, epsilon) * factors
    tl.store(y + token * (groups * size) + columns, numbers * tl.load(weight + columns, inside, 0), inside)


@triton.jit
def _first_span(table):
    """This program's own span if it begins a chain. Otherwise -1, since the chain's program runs it."""
    span = tl.program_id(0)
    return tl.where(tl.load(table + span * FIELDS + IS_FIRST) != 0, span, -1)


@triton.jit
def _entry(table, span):
    entry = table + span * FIELDS
    token, source, target = tl.load(entry + TOKEN), tl.load(entry + SOURCE), tl.load(entry + TARGET)
    return token.to(tl.int64), source.to(tl.int64), target.to(tl.int64), tl.load(entry + NEXT)


@triton.jit
def _read(x, token, columns, mask):
    return tl.load(x.first + token * x.stride + columns, mask, 0).to(tl.float32)


@triton.jit
def _unit_length(row):
    return row * tl.rsqrt(tl.sum(row * row, 1)[:, None] + UNIT_EPSILON)


@triton.jit
def _softplus(x):
    """Steps are often tiny. The quotient undoes the rounding of 1 + small, which would spoil them."""
    small = tl.exp(-tl.abs(x))
    rounded = 1 + small
    return tl.where(x < 0, 0, x) + tl.where(rounded == 1, small, tl.log(rounded) * (small / (rounded - 1)))
