"""An MoE layer after its routing, in Triton: sort the pairs of a row and an expert, multiply, and add up each row.

Nothing waits for the host, and there are no atomics, so a run repeats to the bit.
"""

from functools import partial
from typing import NamedTuple, cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.device.operations import Experts
from pipeline.backends.specs import Activation
from pipeline.backends.torch.kernels.gates import Gate, gate
from pipeline.backends.torch.kernels.grouped import Fused, TritonStack
from pipeline.backends.torch.kernels.rows import row_tile
from pipeline.backends.torch.matrices import ExpertWeights, QuantisedWeights
from pipeline.backends.torch.products import Spans

SORTED_AT_ONCE, SORT_WARPS = 2048, 16
SUMMED_COLUMNS = 1024


class SortedPairs(NamedTuple):
    """The pairs in the order of their experts, and within an expert in that of their rows."""

    rows: Tensor
    experts: Tensor
    weights: Tensor
    places: Tensor  # where each pair is in that order


def mix_experts(x: Tensor, experts: Experts, picked: Tensor, weights: Tensor) -> Tensor:
    """As `DeviceOperations.mix_experts`. With plain weights it is four launches."""
    groups = experts.router.count + 1 if experts.is_share else experts.router.count  # one more for the picks of none
    pairs, spans = _sorted(picked, weights, groups)
    weighs_inputs, real_pairs = experts.router.routing.weighs_inputs, None
    if experts.is_share:  # the picks of no expert were sorted last, and no product covers them
        spans, real_pairs = Spans(spans.starts[:-1], spans.ends[:-1]), spans.starts[-1:]
    first_biases, second_biases = experts.biases or (None, None)
    first = Fused(pairs.rows, pairs.weights if weighs_inputs else None, first_biases)
    project = partial(_project, pairs.experts, spans, experts.real_picks)
    inner = project(x, cast(ExpertWeights, experts.gate_up), first, experts.activation)
    y = project(inner, cast(ExpertWeights, experts.down), Fused(biases=second_biases))

    (count, per_row), total = picked.shape, x.new_empty(len(x), y.shape[1])
    height, width, warps = row_tile(min(size := y.shape[1], SUMMED_COLUMNS))
    grid, factors = (triton.cdiv(count, height), triton.cdiv(size, width)), None if weighs_inputs else weights
    _add_up[grid](y, pairs.places, real_pairs, factors, total, count, per_row, size, height, width, num_warps=warps)
    return total


def _project(
    groups: Tensor,
    spans: Spans,
    covered: float,
    x: Tensor,
    weights: ExpertWeights,
    fused: Fused,
    activation: Activation | None = None,
) -> Tensor:
    """One plain stack does it all in one launch. Quantised or mixed ones take a launch for each part."""
    only = weights.stacks[0].weights if len(weights.stacks) == 1 else None
    if isinstance(only, TritonStack):
        return only.multiply_spans(x, spans, fused, Gate.of(activation) if activation else None, covered)
    x = x if fused.sources is None else x.index_select(0, fused.sources)
    x = x if fused.factors is None else (x * fused.factors[:, None]).to(x.dtype)
    if isinstance(only, QuantisedWeights):
        y = only.multiply_spans(x, spans, covered)
    else:
        y = weights.multiply_groups(x, groups)
    y = y if fused.biases is None else y.add_(fused.biases.index_select(0, groups))
    half = y.shape[1] // 2
    return gate(y[:, :half], activation, y[:, half:]) if activation else y


def _sorted(picked: Tensor, weights: Tensor, experts: int) -> tuple[SortedPairs, Spans]:
    def integers(count: int) -> Tensor:
        return picked.new_empty(count, dtype=torch.int32)

    count, spans = picked.numel(), Spans(integers(experts), integers(experts))
    pairs = SortedPairs(integers(count), integers(count), weights.new_empty(count), integers(count))
    _sort[(experts,)](picked, weights, pairs, spans, count, picked.shape[1], SORTED_AT_ONCE, num_warps=SORT_WARPS)
    return pairs, spans


@triton.jit(do_not_specialize=["count"])
def _sort(picked, weights, pairs, spans, count, per_row: tl.constexpr, width: tl.constexpr):
    """A counting sort. An expert's program counts the pairs of earlier experts, and then places its own."""
    expert, offsets = tl.program_id(0), tl.arange(0, width)
    first, earlier = 0, tl.full((width,), 0, tl.int32)
    while first < count:
        earlier += (tl.load(picked + first + offsets, first + offsets < count, expert) < expert).to(tl.int32)
        first += width
    first, end = 0, tl.sum(earlier)
    tl.store(spans.starts + expert, end)
    while first < count:
        numbers = first + offsets
        is_mine = tl.load(picked + numbers, numbers < count, -1) == expert
        places = end + tl.cumsum(is_mine.to(tl.int32), 0) - 1
        tl.store(pairs.rows + places, numbers // per_row, is_mine)
        tl.store(pairs.experts + places, expert, is_mine)
        tl.store(pairs.weights + places, tl.load(weights + numbers, is_mine), is_mine)
        tl.store(pairs.places + numbers, places, is_mine)
        end += tl.sum(is_mine.to(tl.int32))
        first += width
    tl.store(spans.ends + expert, end)


@triton.jit(do_not_specialize=["count"])
def _add_up(
    y,
    places,
    real_pairs,
    weights,
    total,
    count,
    per_row: tl.constexpr,
    size: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
):
    """A row's results are added in the order in which its experts were picked."""
    rows = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    columns = tl.program_id(1) * width + tl.arange(0, width)[None, :]
    inside = (rows < count)[:, None] & (columns < size)
    sums = tl.full((height, width), 0, tl.float32)
    for rank in tl.static_range(per_row):
        place = tl.load(places + rows * per_row + rank, rows < count, 0).to(tl.int64)
        is_real = inside
        if real_pairs is not None:
            is_real = inside & (place < tl.load(real_pairs))[:, None]
        results = tl.load(y + place[:, None] * size + columns, is_real, 0).to(tl.float32)
        if weights is not None:
            results *= tl.load(weights + rows * per_row + rank, rows < count, 0)[:, None]
        sums += results
    tl.store(total + rows[:, None] * size + columns, sums, inside)
