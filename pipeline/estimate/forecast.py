"""Scales one model's work on the sample up to the whole job, and prices it."""

import math
from typing import NamedTuple

import numpy as np

from pipeline.core.options import Options
from pipeline.engine.engine import Engine
from pipeline.engine.parts import EngineCache
from pipeline.estimate.prompts import PromptCounts
from pipeline.estimate.scaling import Scaling
from pipeline.estimate.steps import StepRecorder, Work, fit_cost

THIN = 1.5  # if the job's decode batches are this many times the sample's size, wider steps are timed too


class Forecast(NamedTuple):
    """One model's share of the whole job."""

    prefill_tokens: float = 0
    decode_tokens: float = 0
    steps: float = 0
    seconds: float = 0
    cache_growth: float = 0  # bytes of the host's memory, beyond what the sample touched


def forecast(recorder: StepRecorder, scaling: Scaling, options: Options) -> Forecast:
    """Forecast one model's work. Prompt work is counted exactly, and the rest is scaled by the number of answers."""
    steps, engine, sampled, whole = recorder.steps, recorder.engine.local, scaling.sampled, scaling.whole
    if not steps:
        return Forecast()
    measured = np.sum([step.work for step in steps], axis=0).tolist()
    work = Work(*map(scaling.scaled, measured, _work_of(sampled), _work_of(whole)))
    decode_tokens = sum(step.decode_tokens for step in steps) * scaling.answers

    cache, sequences = engine.cache, max(whole.requests, 1) * scaling.samples
    scheduler, ranks = options.scheduler, options.hardware.expert_parallel  # each has a cache, and a step's budget
    sample_slots = ranks * len(cache.pool.ref_counts) * cache.pool.page_size
    slots = max(scaling.scaled(sample_slots, sampled.tokens, whole.tokens), work.tokens)
    length = whole.length / max(whole.requests, 1) + decode_tokens / sequences
    running = min(ranks * min(scheduler.max_running, _room(cache, slots / sequences, length)), sequences)
    # A full step is limited by its tokens, or by its rows if more are waiting.
    by_rows = (sequences + decode_tokens) / running if running < sequences else 0
    full_steps = max(work.tokens / (ranks * scheduler.chunk_tokens), by_rows)
    work = work._replace(steps=_steps(full_steps, scaling.longest_answer))

    if not cache.reuse:  # a finished row's pages go to the next one
        slots = work.tokens * running / sequences
    growth = _cache_growth(engine, min(slots, ranks * cache.capacity_tokens) - sample_slots, scaling.answers)
    encoding = recorder.encoding_seconds * whole.media_tokens / max(sampled.media_tokens, 1)
    width = decode_tokens / work.steps
    is_thin = width > THIN * max(step.decode_tokens for step in steps)
    cost = fit_cost([*steps, *recorder.time_wide_steps(math.ceil(width))] if is_thin else steps)
    seconds = cost.warm_up_seconds + cost.seconds(work) + encoding
    return Forecast(work.tokens - decode_tokens, decode_tokens, work.steps, seconds, growth)


def _room(cache: EngineCache, own_tokens: float, length: float) -> float:
    """How many sequences the cache holds at once. What is not a sequence's own is a prefix that they share."""
    by_tokens = (cache.capacity_tokens - max(length - own_tokens, 0)) // own_tokens
    return max(min(by_tokens, cache.states.pool.pages if cache.states else math.inf), 1)


def _cache_growth(engine: Engine, slots: float, answers: float) -> float:
    """The host memory for these extra KV slots and recurrent states. A pool takes memory only as it is touched."""
    growth = max(slots, 0) * sum(engine.model.row_bytes)
    if states := engine.cache.states:
        used = len(states.pool.ref_counts)
        growth += max(min(used * answers, states.pool.pages) - used, 0) * sum(engine.model.state_bytes)
    return 0 if engine.model.backend.has_own_memory else growth


def _work_of(prompts: PromptCounts) -> Work:
    return Work(tokens=prompts.tokens, outputs=prompts.outputs, attended=prompts.attended, cache_reads=prompts.tokens)


def _steps(full_steps: float, longest_answer: int) -> float:
    """Estimate the number of steps. The last ones are not full, so it lies between the larger value and the sum."""
    shorter, longer = sorted([full_steps, longest_answer])
    return max(longer + shorter / 2, 1)
