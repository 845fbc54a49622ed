"""Runs one job, from checked options to a finished folder."""

import inspect
import pkgutil
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import Any

import pyarrow as pa
from rich.console import Console

from pipeline import machine
from pipeline.backends.hardware import detect
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.graph import check_stages, order_nodes
from pipeline.dag.stage import Stage
from pipeline.errors import BrokenRun, Interrupted, Refusal, first_line
from pipeline.job import Job
from pipeline.options import Options
from pipeline.report.metrics import Metrics
from pipeline.report.preview import show_preview
from pipeline.report.progress import showing_progress
from pipeline.report.terminal import show_result
from pipeline.tables.dataset import Dataset
from pipeline.tables.result_folder import ResultFolder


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


def run_job(options: Options, console: Console, started_at: float) -> Result:
    if options.output.overwrite and options.output.retry_failed:
        raise Refusal("output.overwrite=true runs every row again, so output.retry_failed has no effect. Give one.")
    order = order_nodes({name: _inputs(name, node) for name, node in options.dag.items()})
    job = Job(options, Dataset(options.dataset), Metrics(started_at))
    stages = [_create_stage(job, name, options.dag[name]) for name in order]
    check_stages(stages)
    if options.hardware.backend == "auto":
        console.print("hardware=auto chose {}, since {}.".format(*detect(options.hardware.device)))
    console.print(f"{job.dataset.rows:,} rows of {job.dataset.name}; {job.checkpoint.name} on {job.backend.device}")
    if job.checkpoint.family and options.media.enabled and not job.loader:
        console.print("Note: no column is media, so the model sees only text. See dataset.media and dataset.format.")
    if options.dry_run:
        return _preview(job, stages, console)

    with closing(job.record) as record:
        metrics, url = record.claim(), record.folder.url
        if metrics:
            console.print(f"This job is already complete in {url}. To run it again, add output.overwrite=true.")
        else:
            done = job.record.earlier.rows_resumed
            console.print(f"Resuming in {url}, where {done:,} rows are done" if done else f"Writing to {url}")
            metrics = _execute(job, stages, console)
    show_result(console, record.folder, options.output, job.prompts.columns, metrics)
    return Result(url, metrics, options.output.format)


def _execute(job: Job, stages: list[Stage], console: Console) -> dict[str, Any]:
    executor, earlier = LocalExecutor(stages, job.metrics.stage_seconds), job.record.earlier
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
        metrics = job.metrics.summary(job.backend)
        job.record.finish(metrics)
    except (Interrupted, BrokenRun) as stop:
        stop.has_overwritten = job.options.output.overwrite and job.record.started
        raise
    return metrics


def _preview(job: Job, stages: list[Stage], console: Console) -> Result:
    planning = list(takewhile(lambda stage: not (stage.runs_model or stage.writes_result), stages))
    with LocalExecutor(planning, job.metrics.stage_seconds).running() as batches:
        tokenizer = job.checkpoint.tokenizer.backend_tokenizer
        show_preview(console, [stage.name for stage in stages], batches, tokenizer, job.metrics)
    return Result(None, job.metrics.summary(job.backend), job.options.output.format)


def _inputs(name: str, node: dict[str, Any]) -> list[str]:
    inputs = node.get("inputs", [])
    if not isinstance(inputs, list) or not all(isinstance(each, str) for each in inputs):
        raise Refusal(f"dag.{name}.inputs must be a list of node names.")
    return inputs


def _create_stage(job: Job, name: str, node: dict[str, Any]) -> Stage:
    try:
        target = pkgutil.resolve_name(str(node.get("_target_")))
    except (ImportError, AttributeError, ValueError) as error:
        raise Refusal(f"dag.{name}._target_: cannot import {node.get('_target_')}: {first_line(error)}") from None
    if not (isinstance(target, type) and issubclass(target, Stage)) or inspect.isabstract(target):
        raise Refusal(f"dag.{name}._target_ must name a subclass of pipeline.dag.stage.Stage that defines `run`.")
    settings = {key: value for key, value in node.items() if key not in ("_target_", "inputs")}
    try:
        inspect.signature(target).bind(job, name, **settings)
    except TypeError as error:
        raise Refusal(f"dag.{name}: {target.__name__} {error}.") from None
    return target(job, name, **settings)
