"""Measures the steps that an engine runs, and fits what a step costs to what it holds."""

import time
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.core.step import Step
from pipeline.engine.job_engine import JobEngine
from pipeline.engine.params import GenerateParams, Params, Prompt

WIDE_TOKENS = 10  # that each copy of a row generates, to time wide steps
FORKING_STEPS = 2  # before the copies all decode


class Work(NamedTuple):
    """What one step holds, or the sum of many. A step's time is taken to be linear in these."""

    steps: float = 0
    tokens: float = 0
    outputs: float = 0  # positions whose logits or states are read
    attended: float = 0  # positions that its tokens attend to
    cache_reads: float = 0  # the same, where tokens that share a position count it once


class TimedStep(NamedTuple):
    work: Work
    prompt_tokens: int
    seconds: float

    @property
    def decode_tokens(self) -> float:
        return self.work.tokens - self.prompt_tokens


class StepRecorder:
    """An engine's observer, which keeps the work and the time of each step. Encoding media is not part of that time."""

    def __init__(self, engine: JobEngine) -> None:
        self.engine, engine.observer = engine, self
        self.steps: list[TimedStep] = []
        self.seconds = 0.0  # in the engine and here
        self.encoding_seconds = 0.0
        self._generating: list[tuple[Prompt, GenerateParams]] = []

    def added(self, prompt: Prompt, params: Params) -> None:
        if isinstance(params, GenerateParams):
            self._generating.append((prompt, params))

    def stepped(self, step: Step, started_at: float) -> None:
        engine = self.engine.local
        encoding = (engine.embedder.seconds if engine.embedder else 0) - self.encoding_seconds
        seconds = time.perf_counter() - started_at - encoding
        self.encoding_seconds += encoding
        if self.steps and (engine.overlap_scheduling or not step.tokens):  # it waited for the step before
            self.steps[-1], seconds = self.steps[-1]._replace(seconds=self.steps[-1].seconds + seconds), 0
        if count := len(step.tokens):
            outputs, cache_reads = step.distinct_outputs, step.distinct_pages * step.page_size
            work = Work(1, count, outputs, sum(step.positions) + count, cache_reads)
            self.steps.append(TimedStep(work, step.prompt_tokens, seconds))
        self.seconds += time.perf_counter() - started_at

    def time_wide_steps(self, width: int) -> list[TimedStep]:
        """Decode a few tokens for `width` copies of the latest rows, since a sample's own batches are thin."""
        rows = list({prompt.identity(): (prompt, params) for prompt, params in self._generating[-width:]}.values())
        for at, (prompt, params) in enumerate(rows):
            copies, tokens = len(range(at, width, len(rows))), min(params.sampling.max_tokens, WIDE_TOKENS)
            sampling = replace(params.sampling, n=copies, max_tokens=tokens)
            self.engine.add_request(prompt, params._replace(sampling=sampling))
        first = len(self.steps)
        while self.engine.busy:
            self.engine.step()
        wide, self.steps = self.steps[first + FORKING_STEPS :], self.steps[:first]
        return wide


class StepCost(NamedTuple):
    rates: NDArray[np.float64]  # seconds for a unit of each kind of work
    warm_up_seconds: float

    def seconds(self, work: Work) -> float:
        return float(self.rates @ work)


def fit_cost(steps: list[TimedStep]) -> StepCost:
    """The first step also warms the device up, so it is left out unless it holds most of the prefill."""
    first, later = steps[0], steps[1:]
    if sum(step.prompt_tokens for step in later) < max(first.prompt_tokens / 2, 1):
        return StepCost(_non_negative_fit(steps), 0.0)
    rates = _non_negative_fit(later)
    return StepCost(rates, max(first.seconds - float(rates @ first.work), 0.0))


def _non_negative_fit(steps: list[TimedStep]) -> NDArray[np.float64]:
    """Least squares with no negative rate. There are so few rates that every choice of those at zero can be tried."""
    work, seconds = np.array([step.work for step in steps], float), np.array([step.seconds for step in steps])
    # Of the fits that too few steps cannot tell apart, this picks the one that spreads the time evenly.
    units = np.maximum(work.mean(axis=0), 1)
    fits = (
        np.linalg.lstsq(work / units * used, seconds)[0] * used / units for used in product((1, 0), repeat=len(units))
    )
    floor = 1e-12 * float(seconds @ seconds)
    allowed = (rates for rates in fits if (rates >= 0).all())
    best: NDArray[np.float64] = min(
        allowed, key=lambda rates: max(float(np.square(work @ rates - seconds).sum()), floor)
    )
    return best
