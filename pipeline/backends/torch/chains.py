"""Plans a step's recurrent spans for the kernels that take one token, and update states in place.

Spans that use one slot, which one of them writes, form a chain and run in order. Chains run at once. A decoding row is
nearly always a chain by itself. A chain with a longer span is left to `plan_waves`.
"""

from collections.abc import Sequence
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.step import NO_STATE, RecurrentSpan


class Field(IntEnum):
    """The columns of the kernels' table, which has a row for each span."""

    TOKEN = 0
    SOURCE = 1
    TARGET = 2
    NEXT = 3  # the row of the chain's next span, or -1
    IS_FIRST = 4


class Chains(NamedTuple):
    table: NDArray[np.int32]
    other_tokens: NDArray[np.int64]  # those that are not in the table
    other_spans: list[RecurrentSpan]  # as if those tokens were the whole step


def plan_chains(spans: Sequence[RecurrentSpan]) -> Chains:
    firsts, ends, sources, targets = np.fromiter(chain.from_iterable(spans), np.int64).reshape(-1, 4).T
    leaders, lengths = _leaders(sources, targets), ends - firsts
    is_other = np.isin(leaders, leaders[lengths > 1])

    own = np.flatnonzero(~is_other)
    order = np.argsort(leaders[own], kind="stable")
    continues = leaders[own[order[1:]]] == leaders[own[order[:-1]]]
    following = np.full(len(own), -1)
    following[order[:-1][continues]] = order[1:][continues]
    table = np.stack([firsts[own], sources[own], targets[own], following, leaders[own] == own], 1).astype(np.int32)

    tokens, lengths = np.flatnonzero(is_other.repeat(lengths)), lengths[is_other]
    ends = lengths.cumsum()
    others = np.stack([ends - lengths, ends, sources[is_other], targets[is_other]], 1).tolist()
    return Chains(table, tokens, [RecurrentSpan(*span) for span in others])


def _leaders(sources: NDArray[np.int64], targets: NDArray[np.int64]) -> NDArray[np.int64]:
    """The first span of each span's chain."""
    slots = np.stack([np.where(sources == targets, NO_STATE, sources), targets], 1)
    users = np.bincount(slots.ravel() - NO_STATE)
    is_contested = np.zeros(len(users), bool)
    is_contested[targets - NO_STATE] = targets != NO_STATE
    is_contested &= users > 1
    spans, sides = np.nonzero(is_contested[slots - NO_STATE])

    leaders, first_users = np.arange(len(sources)), dict[int, int]()

    def leader(span: int) -> int:
        while leaders[span] != span:
            span = leaders[span]
        return span

    for span, slot in zip(spans.tolist(), slots[spans, sides].tolist(), strict=True):
        earlier, later = sorted([leader(span), leader(first_users.setdefault(slot, span))])
        leaders[later] = earlier
    while ((further := leaders[leaders]) != leaders).any():
        leaders = further
    return leaders
