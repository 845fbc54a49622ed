"""Estimates a planned job: runs the sample, surveys the prompts, and adds up each model's forecast."""

import logging
import math
from collections.abc import Hashable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
from rich.console import Console

from pipeline.core.options import CacheOptions, Options
from pipeline.dag.stage import Operator
from pipeline.engine.speculative.setup import find_head
from pipeline.errors import Refusal
from pipeline.estimate.excerpt import Excerpt, read_excerpt
from pipeline.estimate.forecast import Forecast, forecast
from pipeline.estimate.prompts import is_first
from pipeline.estimate.sample import Wave, most_rows, run_sample
from pipeline.estimate.scaling import scalings_of
from pipeline.estimate.steps import StepRecorder
from pipeline.models.loading import footprint
from pipeline.plan.job import Job
from pipeline.plan.model_pool import Keeper, PooledModel
from pipeline.report.estimate import Estimate
from pipeline.report.progress import showing_progress
from pipeline.report.terminal import excerpt as shortened

TIMING_ERROR = 0.2  # allowed for the fit, and for a machine's speed from one run to the next
STANDARD_ERRORS = 2
WINDOW_COPIES = 3  # one is being sorted while one runs and one is written
STORAGE_STAGES = ("stages.publish.Publish", "stages.restore.Restore")


def options_to_estimate(options: Options, kept: Keeper | None) -> Options:
    """The job's options without its store, which the sample would write to. What cannot be estimated is refused."""
    if options.dry_run:
        raise Refusal("dry_run=true loads no model, and estimate=true runs one on a sample. Give one.")
    if options.executor.backend == "ray":
        raise Refusal(
            "estimate=true times this machine, and cannot foresee a cluster. "
            "Estimate with executor=local on a machine like a worker's, and divide by the number of workers."
        )
    if any(node.get("_target_") in STORAGE_STAGES for node in options.dag.values()):
        raise Refusal(
            "estimate=true writes nothing, and dag=prefill and dag=decode work through cache.storage. "
            "For the two together, estimate dag=generate."
        )
    if not (cache := options.cache).storage:
        return options
    if isinstance(kept, PooledModel):
        raise Refusal("estimate=true writes nothing, and this engine writes to cache.storage. Use pipeline.run.")
    logging.getLogger("prefold").warning(
        "Note: the estimate leaves out cache.storage. The job will take less if that holds its prompts."
    )
    policy = cache.write_policy if cache.host_size else CacheOptions().write_policy
    return replace(options, cache=replace(cache, storage=None, storage_size=None, write_policy=policy))


def estimate_job(job: Job, operators: Sequence[Operator], console: Console) -> tuple[Estimate, dict[str, Any]]:
    """The estimate, and the metrics of its sample."""
    excerpt = read_excerpt(operators[0].stage)
    if not excerpt.rows_left:
        return Estimate(job.dataset.rows), job.summary()
    console.print(f"Estimating from a sample of at most {most_rows(excerpt):,} of the rows.")
    with closing(job.models):
        with showing_progress(console, job.metrics, most_rows(excerpt)):
            job.load_models()
        recorders = {key: StepRecorder(model.engine) for key, model in job.models.items()}
        waves = run_sample(excerpt, operators, job, recorders, console)
        sample = job.summary()
        return _from_sample(job, operators, excerpt, waves, recorders, sample), sample


def _from_sample(
    job: Job,
    operators: Sequence[Operator],
    excerpt: Excerpt,
    waves: list[Wave],
    recorders: Mapping[Hashable, StepRecorder],
    sample: Mapping[str, Any],
) -> Estimate:
    sampled_rows = sum(wave.rows for wave in waves)
    answers, in_memory = pa.concat_tables(wave.answers for wave in waves), psutil.Process().memory_info().rss
    if sample["rows_failed"] == sampled_rows:
        raise Refusal(f"Every row of the sample failed, so nothing can be estimated. {_an_error(answers)}")

    scalings, tokenised_rows = scalings_of(job, operators, excerpt, waves)
    forecasts = [forecast(recorders[key], scalings[key], job.options) for key in job.models]
    total = Forecast(*np.sum(forecasts, axis=0).tolist())
    # The first wave also compiles templates and grammars, which the job does only once.
    stage_seconds = min(wave.stage_seconds / wave.rows for wave in waves)
    once = sum(wave.stage_seconds for wave in waves) - stage_seconds * sampled_rows
    seconds = total.seconds + excerpt.read_seconds + stage_seconds * excerpt.rows_left + once
    spread = 1 + math.hypot(TIMING_ERROR, STANDARD_ERRORS * _sampling_error(job, answers, total))

    row_bytes = answers.nbytes / sampled_rows
    in_memory += row_bytes * min(excerpt.rows_left, excerpt.window_rows) * WINDOW_COPIES + total.cache_growth
    on_device = [model for model in job.models.values() if model.backend.has_own_memory]
    return Estimate(
        rows=job.dataset.rows,
        rows_left=excerpt.rows_left,
        rows_sampled=sampled_rows,
        rows_tokenised=tokenised_rows,
        startup_seconds=sample["startup_seconds"] - excerpt.read_seconds,
        run_seconds=seconds,
        run_seconds_low=seconds / spread,
        run_seconds_high=seconds * spread,
        prefill_tokens=round(total.prefill_tokens),
        generated_tokens=round(sample["generated_tokens"] * excerpt.rows_left / sampled_rows),
        steps=round(total.steps),
        peak_memory_bytes=max(round(in_memory), sample["peak_memory_bytes"]),
        device_memory_bytes=sum(map(_device_bytes, on_device)),
        notes=_notes(job, answers, recorders, is_extrapolated=tokenised_rows < excerpt.rows_left),
    )


def _sampling_error(job: Job, answers: pa.Table, total: Forecast) -> float:
    """The relative standard error of the job's tokens. It comes from those that only the sample could count."""
    rows = np.unique(answers["row_index"].to_numpy(), return_inverse=True)[1]
    tokens = np.zeros(rows.max() + 1)
    for stage in job.plan.stages.values():
        if task := stage.plan.task:
            names = ["num_generated_tokens"] if is_first(stage) else ["num_generated_tokens", "num_input_tokens"]
            for name in set(map(task.config.column, names)).intersection(answers.column_names):
                tokens += np.bincount(rows, answers[name].fill_null(0).to_numpy())
    if not tokens.any():
        return 0.0
    is_one_task = len(job.plan.tasks) == 1
    share = total.decode_tokens / max(total.decode_tokens + total.prefill_tokens, 1) if is_one_task else 1
    variation = tokens.std(ddof=1) / tokens.mean() if len(tokens) > 1 else 1
    return float(share * variation / math.sqrt(len(tokens)))


def _device_bytes(model: PooledModel) -> int:
    """The device memory for the weights and the pools, which are allocated whole. It is for one rank."""
    engine, cache = model.engine.local, model.engine.cache
    weights = footprint.loaded_bytes(
        model.checkpoint,
        model.backend,
        model.options.model.precision,
        bool(engine.embedder),
        model.options.hardware.expert_parallel,
    )
    if head := find_head(model.options, model.checkpoint):
        weights += footprint.draft_head_bytes(head.fetch(), model.checkpoint, model.options.model.precision)
    states = cache.states.pool.pages * sum(engine.model.state_bytes) if cache.states else 0
    return weights + cache.capacity_tokens * engine.model.token_bytes + states


def _an_error(answers: pa.Table) -> str:
    return f"One says: {shortened(answers['error'].drop_null()[0].as_py())}"


def _notes(job: Job, answers: pa.Table, recorders: Mapping[Hashable, StepRecorder], is_extrapolated: bool) -> list[str]:
    """Notes on the ways in which the estimate may be wrong."""
    notes = []
    if failed := job.metrics.counts["rows_failed"]:
        notes.append(f"{failed:,} of the sampled rows failed. {_an_error(answers)}")
    for name, task in job.plan.tasks.items():
        ids = task.config.column("input_ids")
        if ids in answers.column_names and answers[ids].null_count == len(answers):
            notes.append(f"No sampled row reached {name}, so the rows that do will add to the time.")
    if is_extrapolated:
        notes.append("If rows that lie far apart share a document or are equal, the job will take less.")
    if not job.options.prefix_match.enabled:
        notes.append("Unsorted rows may find their prefix evicted, and then the job will take longer.")
    if any(recorder.engine.local.speculator for recorder in recorders.values()):
        notes.append("Speculation helps the sample's small batches more than the job's, so this estimate is rough.")
    return notes
