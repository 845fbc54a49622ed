"""Runs a job's stages on a sample of its rows, in waves that grow while there is time."""

import time
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
from rich.console import Console

from pipeline.dag.stage import Operator
from pipeline.estimate.excerpt import Excerpt, run_on
from pipeline.estimate.steps import StepRecorder
from pipeline.plan.job import Job
from pipeline.report.progress import showing_progress

MAX_SHARE = 0.25
MAX_ROWS = 2048
FIRST_ROWS = 16
FIRST_TEXTS = 2  # in place of FIRST_ROWS if texts are split, since each may be hundreds of prompts
GROWTH = 4
SAMPLE_SECONDS = 30.0


class Wave(NamedTuple):
    rows: int
    answers: pa.Table  # what would have been written, and below that the pieces of split texts
    stage_seconds: float  # outside the engines
    decode_steps: Mapping[Hashable, int]  # for each model, the steps with no prefill


def most_rows(excerpt: Excerpt) -> int:
    return min(max(int(excerpt.rows_left * MAX_SHARE), 1), MAX_ROWS)


def run_sample(
    excerpt: Excerpt,
    operators: Sequence[Operator],
    job: Job,
    recorders: Mapping[Hashable, StepRecorder],
    console: Console,
) -> list[Wave]:
    """Run the sample in waves. Each runs to its end, since stopping early would leave out the longest answers."""
    least = FIRST_TEXTS if any(stage.plan.split for stage in job.plan.stages.values()) else FIRST_ROWS
    left, waves, size = excerpt.sample(most_rows(excerpt)), list[Wave](), least
    deadline = time.perf_counter() + SAMPLE_SECONDS
    while len(left) and size >= least:
        rows, left = pa.concat_batches(left[:size].to_batches()), left[size:]
        start = time.perf_counter()
        with showing_progress(console, job.metrics, job.metrics.counts["rows"] + len(rows)):
            waves.append(_run_wave(rows, operators, job, recorders))
        now = time.perf_counter()
        size = int(len(rows) * min(GROWTH, (deadline - now) / (now - start)))
    return waves


def _run_wave(
    rows: pa.RecordBatch, operators: Sequence[Operator], job: Job, recorders: Mapping[Hashable, StepRecorder]
) -> Wave:
    def outside_engines() -> float:
        return time.perf_counter() - sum(recorder.seconds for recorder in recorders.values())

    start, firsts = outside_engines(), {key: len(recorder.steps) for key, recorder in recorders.items()}
    batches = run_on(rows, operators, job, pieces := list[pa.Table]())
    seconds = outside_engines() - start
    answers = pa.concat_tables([pa.Table.from_batches(batches), *pieces], promote_options="default")
    failed = answers["row_index"].filter(answers["error"].is_valid()).unique()
    job.metrics.add(rows=len(rows), rows_failed=len(failed))
    steps = {key: sum(not step.prompt_tokens for step in recorders[key].steps[firsts[key] :]) for key in recorders}
    return Wave(len(rows), answers, seconds, steps)
