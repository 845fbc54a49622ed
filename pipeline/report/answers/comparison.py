"""Finds the most accurate of several jobs, and tests whether its margin could be chance."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

SIGNIFICANCE = 0.05
DRAWS = 100_000

Scores = NDArray[np.float32]  # for each row of a dataset, with NaN where a job has none


class Margin(NamedTuple):
    """The leader against another job, on the rows that both have answered."""

    other: int
    rows: int
    better: int  # the rows where the leader did better
    worse: int
    lead: float  # in accuracy
    p: float  # allowing for the number of jobs

    @property
    def is_real(self) -> bool:
        return self.lead > 0 and self.p < SIGNIFICANCE


def compare(jobs: Sequence[Scores]) -> tuple[int, list[Margin]]:
    """The leader, and its margin over each other job, from the narrowest.

    The leader is picked after seeing the scores, so any pair of jobs might have been the one tested. So each p is
    multiplied by the number of pairs (Bonferroni).
    """
    leader = 0
    for index in range(1, len(jobs)):
        if _differences(jobs[index], jobs[leader]).sum() > 1e-6:
            leader = index
    margins = []
    for other in (index for index in range(len(jobs)) if index != leader):
        differences = _differences(jobs[leader], jobs[other])
        better, worse = int((differences > 0).sum()), int((differences < 0).sum())
        lead = round(float(differences.sum()), 3) / max(len(differences), 1)
        p = min(paired_p(differences) * math.comb(len(jobs), 2), 1.0)
        margins.append(Margin(other, len(differences), better, worse, lead, p))
    return leader, sorted(margins, key=lambda margin: (margin.is_real, margin.lead))


def paired_p(differences: NDArray[np.float64]) -> float:
    """The chance of a sum as far from zero, if each difference were as likely to have the other sign.

    Where every row is right or wrong, this is McNemar's exact test. Rows of several samples differ by fractions, and
    their signs are then drawn at random.
    """
    differences = differences[differences != 0]
    sizes, counts = np.unique(np.abs(differences), return_counts=True)
    if len(sizes) <= 1:
        positive = int((differences > 0).sum())
        return min(2 * _binomial_tail(min(positive, len(differences) - positive), len(differences)), 1.0)
    random, sums = np.random.default_rng(0), np.zeros(DRAWS)
    for size, count in zip(sizes, counts, strict=True):
        sums += size * (2 * random.binomial(count, 0.5, DRAWS) - count)
    as_far = np.abs(sums) >= abs(differences.sum()) - sizes[0] / 100  # the shares are rounded
    return (int(as_far.sum()) + 1) / (DRAWS + 1)


def _binomial_tail(heads: int, tosses: int) -> float:
    """The chance of at most so many heads with a fair coin."""
    steps = np.arange(heads)
    log_ways = np.concatenate([[0.0], np.cumsum(np.log((tosses - steps) / (steps + 1)))])
    return float(np.exp(log_ways - tosses * math.log(2)).sum())


def _differences(first: Scores, second: Scores) -> NDArray[np.float64]:
    shared = min(len(first), len(second))
    differences = (first[:shared].astype(np.float64) - second[:shared]).round(6)
    return differences[~np.isnan(differences)]
