"""Compares the whole job with its sample: how many more prompt tokens and answers each model has."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.dag.stage import Operator
from pipeline.estimate.excerpt import Excerpt
from pipeline.estimate.prompts import Block, PromptCounts, count, extrapolate, is_first, prompts_of, survey
from pipeline.estimate.sample import Wave
from pipeline.plan.job import Job
from pipeline.plan.plan import PlannedStage


class Scaling(NamedTuple):
    """How the job compares with the sample, for one model."""

    sampled: PromptCounts
    whole: PromptCounts
    answers: float  # the job's answers divided by the sample's
    samples: int  # the most that one prompt gets
    longest_answer: int  # in steps

    def scaled(self, measured: float, of_sampled: float, of_whole: float) -> float:
        """Scale work that was measured on the sample up to the whole job.

        `of_sampled` and `of_whole` are the amounts that the prompts account for. The rest grows with the answers.
        """
        return max(of_whole + (measured - of_sampled) * self.answers, measured)


def scalings_of(
    job: Job, operators: Sequence[Operator], excerpt: Excerpt, waves: list[Wave]
) -> tuple[dict[Hashable, Scaling], int]:
    """How the job compares with the sample for each model, and how many rows were tokenised to find that out."""
    stages = {key: _stages_on(key, job) for key in job.models}
    reuses = {key: model.engine.cache.reuse for key, model in job.models.items()}
    sampled, whole = (dict.fromkeys(job.models, PromptCounts()) for _ in range(2))
    tokenised_rows = excerpt.rows_left
    for key in job.models:
        if first := list(filter(is_first, stages[key])):
            blocks = survey(first, excerpt, operators, job)
            tokenised_rows = min(tokenised_rows, sum(block.rows for block in blocks))
            whole[key] = extrapolate(blocks, excerpt.rows_left, reuses[key])
            # A duplicate of an earlier wave's row is computed again.
            by_wave = [_block(first, wave.answers, job) for wave in waves]
            requests = sum(count([block], reuses[key]).requests for block in by_wave)
            sampled[key] = count(by_wave, reuses[key])._replace(requests=requests)

    answers, sampled_rows = pa.concat_tables(wave.answers for wave in waves), sum(wave.rows for wave in waves)
    in_sample, in_job = (sum(counts.requests for counts in side.values()) for side in (sampled, whole))
    scale, scalings = in_job / in_sample if in_sample else excerpt.rows_left / sampled_rows, {}
    is_odd = np.unique(answers["row_index"].to_numpy(), return_inverse=True)[1] % 2 == 1
    for key in job.models:
        # Only the sample has the prompts that hold an earlier answer. A follow-up turn shares nothing but its history.
        later = [stage for stage in stages[key] if not is_first(stage) and not _follows(stage)]
        halves = [_block(later, answers.filter(half), job) for half in (is_odd, ~is_odd)]
        counts = [
            PromptCounts(*np.add(sampled[key], count(halves, reuses[key])).tolist()),
            PromptCounts(*np.add(whole[key], extrapolate(halves, sampled_rows * scale, reuses[key])).tolist()),
        ]
        samples = max((stage.samples // stage.upstream.samples for stage in stages[key]), default=1)
        scalings[key] = Scaling(counts[0], counts[1], scale, samples, max(wave.decode_steps[key] for wave in waves))
    return scalings, tokenised_rows


def _stages_on(key: Hashable, job: Job) -> list[PlannedStage]:
    """A model's stages, except those that build their own prompts. Their work is scaled with the answers."""
    stages = (stage for stage in job.plan.stages.values() if not stage.plan.config)
    return [stage for stage in stages if stage.plan.task and stage.plan.task.config.model_key == key]


def _follows(stage: PlannedStage) -> bool:
    return bool(stage.plan.task and stage.plan.task.config.follows)


def _block(stages: Sequence[PlannedStage], answers: pa.Table, job: Job) -> Block:
    prompts = [prompt for stage in stages for prompt in prompts_of(stage, answers.to_batches(), job)]
    return Block(len(answers["row_index"].unique()), prompts)
