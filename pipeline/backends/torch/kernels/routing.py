"""MoE routing in one Triton kernel. Of equal experts it picks the first, and a row of NaN still picks real ones."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from pipeline.backends.moe_routing import Router

TILE_NUMBERS, MAX_HEIGHT = 1024, 32


class Rule(NamedTuple):
    """What the kernel is compiled for: the numbers of a `MoeRouting`, and the sizes of a tile."""

    per_token: int
    shared: int
    normalised: bool
    sigmoid: bool
    scale: float
    epsilon: float
    groups: int
    kept_groups: int
    group_leaders: int
    members: int  # of a group
    height: int
    padded_groups: int
    padded_members: int


class TritonRouter(Router):
    def route(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        routing, (count, routed) = self.routing, logits.shape
        members = routed // routing.groups
        padded = triton.next_power_of_2(routing.groups), triton.next_power_of_2(members)
        height = min(max(1, TILE_NUMBERS // (padded[0] * padded[1])), MAX_HEIGHT)
        weighing = routing.normalised, routing.sigmoid, routing.scale, routing.epsilon
        groups = routing.groups, routing.kept_groups, routing.group_leaders, members
        rule = Rule(routing.per_token, routing.shared, *weighing, *groups, height, *padded)
        picked = logits.new_empty((count, routing.per_token + routing.shared), dtype=torch.int32)
        weights, vectors = logits.new_empty(picked.shape), (self._logit_bias, self._bias, self._expert_scales)
        _route[(triton.cdiv(count, height),)](logits.contiguous(), *vectors, picked, weights, count, rule)
        return picked, weights


@triton.jit(do_not_specialize=["count"])
def _route(all_logits, logit_bias, bias, expert_scales, picked, all_weights, count, rule: tl.constexpr):
    routed: tl.constexpr = rule.groups * rule.members
    rows = tl.program_id(0) * rule.height + tl.arange(0, rule.height)[:, None]
    lanes = tl.arange(0, rule.padded_groups * rule.padded_members)[None, :]
    groups, members = lanes // rule.padded_members, lanes % rule.padded_members
    experts, is_expert = groups * rule.members + members, (groups < rule.groups) & (members < rule.members)

    logits = tl.load(all_logits + rows * routed + experts, (rows < count) & is_expert, 0)
    if logit_bias is not None:
        logits += tl.load(logit_bias + experts, is_expert, 0)
    logits = tl.where(is_expert, logits, -float("inf"))
    if rule.sigmoid:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits, 1)[:, None])
        scores /= tl.sum(scores, 1)[:, None]
    merit = logits
    if bias is not None:
        merit = scores + tl.load(bias + experts, is_expert, 0)
    is_open = tl.broadcast_to(is_expert, merit.shape)
    if rule.groups > 1:
        merit = _in_best_groups(merit, is_open, rule)
    ranks = _ranks(merit, is_open, rule.per_token)

    weights = tl.where(ranks >= 0, scores, 0)
    if rule.normalised:
        weights /= tl.sum(weights, 1)[:, None] + rule.epsilon
    weights *= rule.scale
    if expert_scales is not None:
        weights *= tl.load(expert_scales + experts, is_expert, 0)
    firsts = rows * (rule.per_token + rule.shared)
    tl.store(picked + firsts + ranks, experts, (rows < count) & (ranks >= 0))
    tl.store(all_weights + firsts + ranks, weights, (rows < count) & (ranks >= 0))
    for shared in range(rule.shared):
        tl.store(picked + firsts + rule.per_token + shared, routed + shared, rows < count)
        tl.store(all_weights + firsts + rule.per_token + shared, 1.0, rows < count)


@triton.jit
def _in_best_groups(merit, is_open, rule: tl.constexpr):
    by_group = tl.reshape(merit, (rule.height * rule.padded_groups, rule.padded_members))
    leads = _ranks(by_group, tl.reshape(is_open, by_group.shape), rule.group_leaders) >= 0
    scores = tl.reshape(tl.sum(tl.where(leads, by_group, 0), 1), (rule.height, rule.padded_groups))
    is_group = tl.broadcast_to(tl.arange(0, rule.padded_groups)[None, :] < rule.groups, scores.shape)
    is_kept = tl.reshape(_ranks(scores, is_group, rule.kept_groups), (rule.height * rule.padded_groups, 1)) >= 0
    return tl.reshape(tl.where(is_kept, by_group, -float("inf")), merit.shape)


@triton.jit
def _ranks(merit, is_open, count: tl.constexpr):
    """The rank of each row's `count` best open columns, and -1 at the others."""
    columns = tl.arange(0, merit.shape[1])[None, :]
    merit = tl.where(is_open & (merit == merit), merit, -float("inf"))
    ranks = tl.full(merit.shape, -1, tl.int32)
    for rank in range(count):
        is_best = is_open & (ranks < 0) & (merit == tl.max(merit, 1)[:, None])
        is_first = columns == tl.min(tl.where(is_best, columns, merit.shape[1]), 1)[:, None]
        ranks = tl.where(is_first, rank, ranks)
        merit = tl.where(is_first, -float("inf"), merit)
    return ranks
