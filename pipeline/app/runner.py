"""Runs one job, from checked options to a finished folder."""

import logging
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from rich.console import Console

from pipeline.backends.hardware import detect
from pipeline.cluster.executor import RayExecutor
from pipeline.config.compose import default_model
from pipeline.core import machine
from pipeline.core.compatibility import LATEST_VERSION
from pipeline.core.options import ExecutorOptions, Options
from pipeline.dag.build import plan_stages
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.graph import Graph
from pipeline.dag.stage import Stage
from pipeline.errors import BrokenRun, Interrupted, Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.plan.job import Job
from pipeline.plan.model_host import ModelHost
from pipeline.prompts.speech import SpeechPrompts
from pipeline.prompts.thinking_notes import forecast
from pipeline.report.log import collected_warnings, logged
from pipeline.report.metrics import Metrics
from pipeline.report.preview import show_graph, show_preview
from pipeline.report.progress import showing_progress
from pipeline.report.terminal import show_result
from pipeline.results.folder import ResultFolder
from pipeline.results.identity import candidate_folders, folder_for


@dataclass(frozen=True)
class Result:
    path: str | None  # None after a dry run
    metrics: dict[str, Any]
    format: str

    @cached_property
    def table(self) -> pa.Table:
        if self.path is None:
            raise Refusal("A dry run has no table.")
        return ResultFolder(self.path).read_table(self.format)


def run_job(options: Options, console: Console, started_at: float, kept: ModelHost | None = None) -> Result:
    with collected_warnings() as warnings:  # from the start, since planning gives many
        return _run(options, console, started_at, kept, warnings)


def _run(options: Options, console: Console, started_at: float, kept: ModelHost | None, warnings: list[str]) -> Result:
    if options.output.overwrite and options.output.retry_failed:
        raise Refusal("output.overwrite=true runs every row again, so output.retry_failed has no effect. Give one.")
    if kept:
        kept.check_serves(options)
        if options.executor.backend == "ray":
            raise Refusal("An open engine runs in this process. For executor=ray, use pipeline.run.")
    graph = Graph(options.dag)
    job, stages = _plan(graph, options, started_at, kept)
    models = {step.options.model.path for step in job.steps if not step.follows}
    if options.model.path not in models and options.model.path != default_model():
        raise Refusal("model is set, and every step of this DAG names its own. Set one's, as in dag.NODE.model=NAME.")
    executor = _executor(job, stages)
    _introduce(job, console)
    if options.dry_run:
        show_graph(console, {name: node.inputs for name, node in graph.nodes.items()})
        return _preview(job, stages, console)

    with closing(job.record) as record:
        metrics, url = record.claim(), record.folder.url
        if metrics:
            console.print(f"This job is already complete in {url}. To run it again, add output.overwrite=true.")
        else:
            done = job.record.earlier.rows_resumed
            console.print(f"Resuming in {url}, where {done:,} rows are done" if done else f"Writing to {url}")
            opening = f"Started on {job.backends[0].device}, with {done:,} of {job.dataset.rows:,} rows done."
            with logged(opening, warnings, record.add_to_log):
                metrics = _execute(job, stages, executor, console)
    show_result(console, record.folder, job.options.output, job.steps[0].prompts.columns, job.answer or "", metrics)
    return Result(url, metrics, options.output.table_format)


def _plan(graph: Graph, options: Options, started_at: float, kept: ModelHost | None) -> tuple[Job, list[Stage]]:
    """With an earlier release's behaviour, if that release began this job's folder."""
    dataset = Dataset(options.dataset)
    # A dry run has no identity, since that hashes the weights.
    begun = [] if options.dry_run else candidate_folders(options.output, dataset.name)
    begun = [stored for stored in begun if stored.identity.facts.get("dataset content") == dataset.fingerprint]
    versions = {stored.behaviour_version for stored in begun}
    for version in sorted(versions, reverse=True) if versions != {LATEST_VERSION} else ():
        with suppress(Refusal):  # another version may not refuse it
            job = Job(options, dataset.as_of(version), Metrics(started_at), kept)
            stages = plan_stages(graph, job)
            identity, url = job.identity, folder_for(job.identity, options.output, dataset.name)
            for stored in begun:
                is_same = not identity.differences(stored.identity) or identity.only_allows_more_tokens(stored.identity)
                if (stored.url, stored.behaviour_version) == (url, version) and is_same:
                    return job, stages
    job = Job(options, dataset, Metrics(started_at), kept)
    return job, plan_stages(graph, job)


def _introduce(job: Job, console: Console) -> None:
    hardware, steps = job.options.hardware, job.steps
    if hardware.backend == "auto":
        console.print("hardware=auto chose {}, since {}.".format(*detect(hardware.device)))
    models = " and ".join(dict.fromkeys(step.checkpoint.name for step in steps))
    console.print(f"{job.dataset.rows:,} rows of {job.dataset.name}; {models} on {job.backends[0].device}")
    if any(step.checkpoint.family and step.options.media.enabled and not step.loader for step in steps):
        console.print("Note: no column is media, so the model sees only text. See dataset.media and dataset.format.")
    for note in dict.fromkeys([*job.notes, *job.dataset.behaviour.notes()]):
        logging.getLogger("prefold").warning(f"Note: {note}")
    for warning in dict.fromkeys(job.warnings):
        logging.getLogger("prefold").warning(f"Warning: {warning}")


def _executor(job: Job, stages: list[Stage]) -> LocalExecutor | RayExecutor:
    options = job.options.executor
    if options.backend == "ray":
        return RayExecutor(stages, job)
    for key in (key for key, value in vars(options).items() if value != getattr(ExecutorOptions(), key)):
        raise Refusal(f"executor.{key} needs executor=ray.")
    return LocalExecutor(stages, job.metrics.stage_seconds)


def _execute(job: Job, stages: list[Stage], executor: LocalExecutor | RayExecutor, console: Console) -> dict[str, Any]:
    earlier = job.record.earlier
    job.metrics.rows = job.metrics.rows_resumed = earlier.rows_resumed
    job.metrics.rows_failed = earlier.rows_failed
    try:
        with (
            closing(job),
            machine.kept_awake(),
            showing_progress(console, job.metrics, job.dataset.rows),
            executor.running() as finished,
        ):
            for _ in finished:
                pass
        metrics = job.metrics.summary(job.backends[0])
        for stage in stages:
            metrics |= stage.summary()
        job.record.finish(metrics, job.lines() if job.lines else None)
    except (Interrupted, BrokenRun) as stop:
        stop.has_overwritten = job.options.output.overwrite and job.record.started
        raise
    return metrics


def _preview(job: Job, stages: list[Stage], console: Console) -> Result:
    """Of the first step, since a later one's prompts may hold its answers."""
    first = next(stage for stage in stages if stage.runs_model or stage.writes_result)
    planning = [stage for stage in stages if stage in first.before]
    step = first.step if first.runs_model else job.steps[0]
    if len(job.steps) > 1:
        console.print(f"These are the prompts of the first of {len(job.steps)} model steps.")
    for asking in job.steps:
        if asking.reply and not isinstance(asking.prompts, SpeechPrompts):  # it writes or chooses an answer
            console.print((f"In {asking.name}: " if len(job.steps) > 1 else "") + forecast(asking.chat))
    with LocalExecutor(planning, job.metrics.stage_seconds).running() as batches:
        show_preview(console, batches, step.prefix, step.checkpoint.tokenizer.backend_tokenizer, job.metrics)
    return Result(None, job.metrics.summary(job.backends[0]), job.options.output.table_format)
