"""Scales one model's work on the sample up to the whole job, and prices it."""

import math
from typing import NamedTuple

import numpy as np

from pipeline.core.options import SchedulerOptions
from pipeline.estimate.prompts import PromptCounts
from pipeline.estimate.scaling import Scaling
from pipeline.estimate.steps import StepRecorder, Work, fit_cost

THIN = 1.5  # the sample's batches are too thin to go by if the job's are this many times as wide


class Forecast(NamedTuple):
    """One model's share of the whole job."""

    prefill_tokens: float = 0
    decode_tokens: float = 0
    steps: float = 0
    seconds: float = 0
    cache_bytes: float = 0  # of the pools, as much as the job will touch
    sample_cache_bytes: float = 0


def forecast(recorder: StepRecorder, scaling: Scaling, options: SchedulerOptions) -> Forecast:
    """The prompts' work is counted. Whatever else the sample did grows with the number of answers."""
    steps, cache, (sampled, whole) = recorder.steps, recorder.engine.cache, scaling[:2]
    if not steps:
        return Forecast()

    def scaled(measured: float, in_sample: float, in_job: float) -> float:
        return max(in_job + (measured - in_sample) * scaling.answers, measured)

    measured = np.sum([step.work for step in steps], axis=0).tolist()
    work = Work(*map(scaled, measured, _work_of(sampled), _work_of(whole)))
    decode_tokens = sum(step.decode_tokens for step in steps) * scaling.answers

    sequences = max(whole.requests, 1) * scaling.samples
    sample_slots = len(cache.pool.ref_counts) * cache.pool.page_size
    slots = max(scaled(sample_slots, sampled.tokens, whole.tokens), work.tokens)
    state_slots = cache.states.pool.pages if cache.states else math.inf
    running = max(min(options.max_running, sequences, sequences * cache.capacity_tokens / slots, state_slots), 1)
    # A full step is limited by its tokens, or by its rows if more are waiting.
    full_steps = max(work.tokens / options.chunk_tokens, decode_tokens / running if running < sequences else 0)
    work = work._replace(steps=_steps(full_steps, scaling.longest_answer))

    # Without reuse, a finished row's pages go to the next one.
    slots = min(slots if cache.reuse else work.tokens * running / sequences, cache.capacity_tokens)
    token_bytes, state_bytes = sum(recorder.engine.model.row_bytes), sum(recorder.engine.model.state_bytes)
    sample_states = len(cache.states.pool.ref_counts) if cache.states else 0
    sample_bytes = sample_slots * token_bytes + sample_states * state_bytes
    cache_bytes = slots * token_bytes + min(sample_states * scaling.answers, state_slots) * state_bytes

    encoding = recorder.encoding_seconds * whole.media_tokens / max(sampled.media_tokens, 1)
    width = decode_tokens / work.steps
    is_thin = width > THIN * max(step.decode_tokens for step in steps)
    cost = fit_cost([*steps, *recorder.time_wide_steps(math.ceil(width))] if is_thin else steps)
    seconds = cost.warm_up_seconds + cost.seconds(work) + encoding
    return Forecast(work.tokens - decode_tokens, decode_tokens, work.steps, seconds, cache_bytes, sample_bytes)


def _work_of(prompts: PromptCounts) -> Work:
    return Work(tokens=prompts.tokens, outputs=prompts.outputs, attended=prompts.attended, cache_reads=prompts.tokens)


def _steps(full_steps: float, longest_answer: int) -> float:
    """The last answers end in steps that are not full. So the count lies between the larger of these and their sum."""
    shorter, longer = sorted([full_steps, longest_answer])
    return max(longer + shorter / 2, 1)
