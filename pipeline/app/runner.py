"""Runs one job, from checked options to a finished folder."""

import logging
from contextlib import closing, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

from rich.console import Console

from pipeline.app.reading import Planned, read_and_plan
from pipeline.app.result import Result
from pipeline.app.update import rewrite_table
from pipeline.backends.hardware import detect
from pipeline.cluster.executor import RayExecutor
from pipeline.config.compose import default_model
from pipeline.config.validate import check_output
from pipeline.core import machine
from pipeline.core.compatibility import LATEST_VERSION
from pipeline.core.options import ExecutorOptions, Options
from pipeline.dag.build import plan_job
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.graph import Graph
from pipeline.dag.stage import Operator
from pipeline.errors import BrokenRun, Interrupted, PipelineError, Refusal
from pipeline.estimate.job import estimate_job, options_to_estimate
from pipeline.inputs.dataset import Dataset
from pipeline.plan.fingerprint import identity_of
from pipeline.plan.idle_options import notes_on_idle_options
from pipeline.plan.job import Job
from pipeline.plan.model_pool import Keeper
from pipeline.prompts.chat.reasoning_notes import reasoning_forecast, reasoning_warnings
from pipeline.report.answers.warnings import warn_of_one_label
from pipeline.report.counts import counted
from pipeline.report.estimate import show_estimate
from pipeline.report.log import collected_warnings, logged
from pipeline.report.preview import show_graph, show_preview, show_route
from pipeline.report.progress import showing_progress
from pipeline.report.terminal import show_result
from pipeline.results.export import ExportFile
from pipeline.results.folder import ResultFolder
from pipeline.results.identity import DATASET, folder_for, stored_jobs
from pipeline.results.update.changes import Changes

MODEL_UNUSED = "model is set, but every step of this DAG names its own model. To change one, set dag.NODE.model=NAME."


def run_job(
    options: Options, console: Console, started_at: float, kept: Keeper | None = None, shows_result: bool = True
) -> Result:
    """Plan the job, and run whatever of it is left. `kept` may have its model loaded already."""
    check_output(options.output)
    if options.estimate:
        options = options_to_estimate(options, kept)
    if kept:
        kept.check_serves(options)
        if options.executor.backend == "ray":
            raise Refusal("An open engine runs in this process. For executor=ray, use pipeline.run.")
        if options.estimate:
            kept.unload()  # its cache may hold the sample's prompts, which then could not be timed
    with collected_warnings() as warnings:  # planning gives many of them
        graph, export = Graph(options.dag), ExportFile(options.output.export) if options.output.export else None
        job, operators = read_and_plan(options.dataset, partial(_plan, graph, options, started_at, kept))
        models = {task.config.options.model.path for task in job.plan.tasks.values() if not task.config.follows}
        if options.model.path not in models and options.model.path != default_model():
            raise Refusal(MODEL_UNUSED)
        executor = _executor(job, operators)
        _introduce(job, console)
        if options.dry_run:
            show_graph(console, {name: node.inputs for name, node in graph.nodes.items()})
            return _preview(job, operators, console)
        if options.estimate:
            return _estimate(job, operators, console)

        with closing(job.record) as record:
            if export:
                export.check(record.folder, job.dataset.rows * job.output.layout.samples)
                job.dataset.check_apart_from_export(export.folder.path, export.name)
            metrics, url = record.claim(), record.folder.url
            if metrics:
                console.print(f"This job is already complete in {url}. To run it again, add output.overwrite=true.")
                if options.output.update:
                    console.print(f"Nothing to update: {Changes(kept=metrics['rows'])}")
                    metrics["rows_reused"] = metrics["rows"]
                warn_of_one_label(record.folder)
            else:
                done, device = record.earlier.rows_resumed, job.plan.device
                if record.update:
                    console.print(f"Updating {url}: {record.update.changes}")
                else:
                    console.print(f"Resuming in {url}, where {done:,} rows are done" if done else f"Writing to {url}")
                _note_other_arithmetic(job)
                opening = f"Started on {device}, with {done:,} of {job.dataset.rows:,} rows done."
                with logged(opening, warnings, record.add_to_log):
                    metrics = _execute(job, operators, executor, console)
                    warn_of_one_label(record.folder)
    if shows_result:
        prompt_columns = job.plan.first_task.prompts.columns
        show_result(console, record.folder, job.options.output, prompt_columns, job.output.answer or "", metrics)
    if export:
        _export(export, record.folder, console)
    return Result(url, metrics, options.output.table_format)


def _export(file: ExportFile, folder: ResultFolder, console: Console) -> None:
    try:
        file.write(folder)
    except PipelineError as error:
        raise BrokenRun(f"The job is complete in {folder.url}, but it could not be exported. {error}") from None
    console.print(f"Exported: {file.url}")


def _plan(graph: Graph, options: Options, started_at: float, kept: Keeper | None, dataset: Dataset) -> Planned:
    """Plan the job, with an earlier release's behaviour if that release began its folder."""

    def planned(dataset: Dataset) -> Planned:
        job = Job(options, dataset, started_at, kept)
        plan, operators = plan_job(graph, job)
        job.adopt(plan)
        return job, operators

    # A dry run looks for no folder, since the fingerprint hashes the weights.
    found = () if options.dry_run or options.output.overwrite else stored_jobs(options.output.path, dataset.name)
    may_differ = {DATASET} if options.output.update else set()
    begun = [stored for stored in found if may_differ or stored.identity.facts.get(DATASET) == dataset.fingerprint]
    versions = {stored.behaviour_version for stored in begun}
    for version in sorted(versions, reverse=True) if versions != {LATEST_VERSION} else ():
        with suppress(Refusal):  # another version may not refuse it
            job, operators = planned(dataset.as_of(version))
            identity = identity_of(job.plan)
            url = folder_for(identity, options.output, dataset.name)
            for stored in begun:
                is_same = may_differ.issuperset(identity.differences(stored.identity))
                is_same = is_same or identity.only_allows_more_tokens(stored.identity)
                if (stored.url, stored.behaviour_version) == (url, version) and is_same:
                    return job, operators
    return planned(dataset)


def _introduce(job: Job, console: Console) -> None:
    """Say what will run where, and give planning's notes and warnings."""
    plan, hardware = job.plan, job.options.hardware
    tasks = [task.config for task in plan.tasks.values()]
    if hardware.backend == "auto":
        console.print("hardware=auto chose {}, since {}.".format(*detect(hardware.device)))
    models = " and ".join(dict.fromkeys(task.checkpoint.name for task in tasks))
    console.print(f"{counted(job.dataset.rows)} of {job.dataset.name}; {models} on {plan.device}")
    if any(task.checkpoint.media and task.options.media.enabled and not task.loader for task in tasks):
        console.print("Note: no column is media, so the model sees only text. See dataset.media and dataset.format.")
    notes = [note for stage in plan.stages.values() for note in stage.plan.notes]
    notes += [note for model in job.models.values() for note in model.notes] + notes_on_idle_options(plan)
    notes += [note for task in reversed(list(plan.tasks.values())) for note in reasoning_warnings(task.chat)]
    for note in dict.fromkeys([*notes, *job.dataset.behaviour.notes()]):
        logging.getLogger("prefold").warning(f"Note: {note}")
    for warning in dict.fromkeys(warning for stage in plan.stages.values() for warning in stage.plan.warnings):
        logging.getLogger("prefold").warning(f"Warning: {warning}")


def _note_other_arithmetic(job: Job) -> None:
    """Note a change of instruction set. The fingerprint omits it, so that another machine can finish a job."""
    first, own = job.record.first_arithmetic, job.plan.arithmetic
    if first and first != own and job.options.executor.backend == "local":
        logging.getLogger("prefold").warning(
            f"Note: this folder was begun on {first}, and goes on with {own}. The two round differently, so an answer "
            "may depend on which computed it. For one rounding throughout, run every row again with "
            "output.overwrite=true."
        )


def _executor(job: Job, operators: list[Operator]) -> LocalExecutor | RayExecutor:
    options = job.options.executor
    if options.backend == "ray":
        return RayExecutor(operators, job)
    if given := [key for key, value in vars(options).items() if value != getattr(ExecutorOptions(), key)]:
        raise Refusal(f"executor.{given[0]} needs executor=ray.")
    return LocalExecutor(operators, job.metrics.stage_seconds)


def _execute(
    job: Job, operators: list[Operator], executor: LocalExecutor | RayExecutor, console: Console
) -> dict[str, Any]:
    """Run the stages, finish the folder, and return the metrics."""
    record, (layout, _, responses) = job.record, job.output
    resumed, failed = record.earlier.rows_resumed, record.earlier.rows_failed
    job.metrics.add(rows=resumed, rows_resumed=resumed, rows_failed=failed)
    try:
        with machine.kept_awake(), showing_progress(console, job.metrics, job.dataset.rows):
            if not record.update or resumed < job.dataset.rows:  # else not even the model is loaded
                with closing(job.models), executor.running() as finished:
                    for _ in finished:
                        pass
            if record.update:
                rewrite_table(job, record.update, operators)
        metrics = job.summary() | ({"rows_reused": resumed} if job.options.output.update else {})
        for operator in operators:
            metrics |= operator.stage.summary()
        lines = None
        if responses:
            lines = responses.lines(record.folder.batches(layout.format, responses.columns), job.dataset)
        record.finish(metrics, lines)
    except (Interrupted, BrokenRun) as stop:
        stop.has_overwritten = job.options.output.overwrite and record.started
        raise
    return metrics


def _estimate(job: Job, operators: list[Operator], console: Console) -> Result:
    """Estimate the rows that are left. The metrics are the sample's, with the whole job's under `estimate`."""
    output = job.options.output
    # Finding the folder hashes the weights and all media, which is worth it only if there may be one.
    job.reads_folder = not output.overwrite and any(stored_jobs(output.path, job.dataset.name))
    if job.reads_folder:
        job.record.inspect()
    estimate, metrics = estimate_job(job, operators, console)
    show_estimate(console, estimate)
    return Result(None, metrics | {"estimate": asdict(estimate)}, output.table_format)


def _preview(job: Job, operators: list[Operator], console: Console) -> Result:
    """A dry run: show the first task's prompts. A later task's prompts may need answers that do not exist yet."""
    plan, tasks = job.plan, job.plan.tasks
    first = plan.stages[next(stage.name for stage, _, _ in operators if stage.runs_model or stage.writes_result)]
    before = {stage.name for stage in first.upstream.stages()}
    config = (first.plan.task or plan.first_task).config
    for model in job.models.values():
        model.check_route(plan)
        show_route(console, model.checkpoint.name, model.route)
    if len(tasks) > 1:
        console.print(f"These are the prompts of the first of {len(tasks)} model steps.")
    for name, task in tasks.items():
        if task.spec.reply_column:  # it writes or chooses a reply, so it might think first
            console.print((f"In {name}: " if len(tasks) > 1 else "") + reasoning_forecast(task.chat))
    executor = LocalExecutor([operator for operator in operators if operator.name in before], job.metrics.stage_seconds)
    with executor.running() as batches:
        show_preview(console, batches, config.prefix, config.checkpoint.tokenizer.backend_tokenizer, job.metrics)
    return Result(None, job.summary(), job.options.output.table_format)
