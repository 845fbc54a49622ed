"""Plans a job: turns its graph's nodes into stages, asks each what it contributes, and gathers the frozen plan."""

import inspect
from collections.abc import Container
from dataclasses import replace
from functools import reduce
from types import MappingProxyType
from typing import Any

import pyarrow as pa

from pipeline.dag.function import FunctionStage
from pipeline.dag.graph import Graph, Node, is_a
from pipeline.dag.stage import Operator, Stage, Target
from pipeline.engine.cache_setup import check_no_cache
from pipeline.errors import Refusal
from pipeline.plan.fingerprint import non_default_options
from pipeline.plan.job import Job
from pipeline.plan.plan import Plan, PlannedStage, Upstream, with_ancestors
from pipeline.plan.tasks import plan_tasks
from pipeline.prompts.media.columns import MediaColumns

# The groups of options that a DAG may have no use for.
TASK_GROUPS = ("prompt", "media", "sampling", "classify", "cascade", "embed", "rerank", "split", "speculation")


def plan_job(graph: Graph, job: Job, part: Container[str] | None = None) -> tuple[Plan, list[Operator]]:
    """The plan, and the stages that carry it out. A cluster's worker plans only the stages in its `part`."""
    nodes: list[Node] = []
    for node in graph.nodes.values():
        nodes += node.target.expand(node, graph, job) if is_a(node, Target) else [node]
    nodes, is_whole = [node for node in nodes if part is None or node.name in part], part is None
    stages = {node.name: _create(node, job) for node in nodes}
    if is_whole:
        _check_ending(nodes, stages)

    planned: dict[str, PlannedStage] = {}
    for node in nodes:
        planned[node.name] = _plan_stage(stages[node.name], _upstream(node, planned))
    parts = [stage.plan for stage in planned.values()]
    tasks = plan_tasks(parts)
    # Every model is asked, so that the job gets a note on each new default that a model does not use.
    backend, *_ = [model.backend_with(job.dataset.behaviour) for model in job.models.values()]
    plan = Plan(
        options=job.options,
        dataset=job.dataset,
        stages=MappingProxyType(planned),
        tasks=MappingProxyType(tasks),
        output=next((part.output for part in parts if part.output), None),
        backend=backend.name,
        device=backend.device,
        arithmetic=backend.arithmetic,
        dtype=backend.dtype,
        cache_dtype=backend.cache_dtype,
        targets=MappingProxyType({name: node.target for name, node in graph.nodes.items()}),
    )
    if is_whole:
        for check in filter(None, (stage.check for stage in parts)):
            check(plan)
        _check_all_is_used(plan)
    if job.options.output.update and plan.noise_follows_rows and not job.dataset.key:
        raise Refusal(
            "This job samples, and a row's random numbers follow its place, which an update may change. "
            "For output.update=true, name a column of unique ids in dataset.key."
        )
    return plan, [Operator(stages[node.name], node.inputs, planned[node.name].samples) for node in nodes]


def instantiate(node: Node, job: Job) -> Any:
    """An instance of the node's class. Keys that its constructor does not take are refused."""
    try:
        inspect.signature(node.target).bind(job, node.name, **node.settings)
    except TypeError as error:
        raise Refusal(f"dag.{node.name}: {node.target.__name__} {error}.") from None
    return node.target(job, node.name, **node.settings)


def _create(node: Node, job: Job) -> Stage:
    if inspect.isfunction(node.target):
        return FunctionStage(job, node.name, node.target, node.settings)
    if not is_a(node, Stage) or inspect.isabstract(node.target):
        raise Refusal(
            f"dag.{node.name}._target_ must name a Python function, "
            "or a subclass of pipeline.dag.stage.Stage that defines `run`."
        )
    stage: Stage = instantiate(node, job)
    return stage


def _check_ending(nodes: list[Node], stages: dict[str, Stage]) -> None:
    writers = [name for name, stage in stages.items() if stage.writes_result]
    if len(writers) != 1:
        raise Refusal("The DAG must end in its only write node, or its answers would be lost.")
    inputs = {node.name: node.inputs for node in nodes}
    reaching = set(with_ancestors(writers, lambda name: inputs[name]))
    if lost := [name for name in stages if name not in reaching]:
        raise Refusal(
            f"Nothing leads from {lost[0]!r} to {writers[0]!r}, so its answers would be lost. "
            "Add it to the inputs of a later node."
        )


def _upstream(node: Node, planned: dict[str, PlannedStage]) -> Upstream:
    """What arrives at a node. Branches that meet there must pair their samples, and may not add the same column."""
    inputs = tuple(planned[name] for name in node.inputs)
    if len(inputs) == 1:
        return Upstream(inputs, inputs[0].schema, inputs[0].samples, inputs[0].split)
    split = next((source.split for source in inputs if source.split), None)
    if split and (apart := [source.name for source in inputs if source.split is not split]):
        raise Refusal(
            f"The node {node.name!r} joins the pieces of {split.name!r} with {apart[0]!r}, which does not give them. "
            "Gather the pieces first, or join before they are split."
        )
    counts = {source.samples for source in inputs} - {1}
    fields = {field.name: field for source in inputs for field in source.schema}
    upstream = Upstream(inputs, pa.schema(fields.values()), max(counts, default=1), split)
    added_by: dict[str, str] = {}
    for stage in upstream.sources():
        for field in stage.plan.adds:
            if (other := added_by.setdefault(field.name, stage.name)) != stage.name:
                raise Refusal(
                    f"The nodes {other!r} and {stage.name!r} both add the column {field.name!r}, and their "
                    f"branches meet at {node.name!r}. A model step takes a `prefix` for its columns."
                )
    if len(counts) > 1:
        raise Refusal(f"The inputs of {node.name!r} have {min(counts)} and {max(counts)} samples, which do not pair.")
    return upstream


def _plan_stage(stage: Stage, upstream: Upstream) -> PlannedStage:
    for column in stage.needs:
        if not upstream.schema.get_all_field_indices(column):
            raise Refusal(f"The node {stage.name!r} needs the column {column!r}, which no node before it makes.")
    plan = stage.plan(upstream)
    rows = upstream.split.upstream if upstream.split and plan.gathers else upstream
    for field in plan.adds:
        if rows.schema.get_all_field_indices(field.name):
            raise Refusal(
                f"The node {stage.name!r} adds the column {field.name!r}, which is already there. "
                "A model step takes a `prefix` for its columns."
            )
    samples = 1 if plan.split else rows.samples * (plan.task.spec.samples if plan.task else 1)
    planned = PlannedStage(stage.name, upstream, plan, reduce(pa.Schema.append, plan.adds, rows.schema), samples)
    if type(stage).__module__.partition(".")[0] in ("pipeline", "stages"):
        reads = stage.cells_read(upstream)
        return replace(planned, reads=None if reads is None else tuple(reads), is_repeatable=stage.is_repeatable)
    # A user's class is handed every cell, whatever it says that it needs.
    return replace(planned, reads=None, reads_position="row_index" in stage.needs and not stage.writes_result)


def _check_all_is_used(plan: Plan) -> None:
    """Refuse options and media that no task would use, so that none is silently ignored."""
    options, dataset, configs = plan.options, plan.dataset, [task.config for task in plan.tasks.values()]
    if not any(config.options.media.enabled for config in configs):
        media = MediaColumns(options, dataset.schema.names, dataset.folder, dataset.is_media)
        media.check(configs[0].checkpoint, (file.path for file in dataset.files))
    for key in ("adapter", "adapter_column"):
        value = getattr(options.model, key)
        if value and all(getattr(config.options.model, key) != value for config in configs):
            raise Refusal(f"model.{key} is set, and no step of this DAG uses it. Leave it out.")
    if all(config.checkpoint.architecture.is_bidirectional for config in configs):
        check_no_cache(options.cache, plan.dtype, configs[0].checkpoint.name)
    if unread := _unread_options(plan):
        key = unread[0]
        raise Refusal(f"{key} is set, and no step of this DAG reads it. Leave it out, or undo a preset with ~{key}.")


def _unread_options(plan: Plan) -> list[str]:
    """The job's options that no task reads, and then each node's own that its task does not read."""
    of_job = non_default_options(plan.options, TASK_GROUPS)
    of_stages = [group for stage in plan.stages.values() for group in stage.plan.option_groups]
    read, unread_of_nodes = {key for key in of_job if key in of_stages or key.partition(".")[0] in of_stages}, []
    for name, task in plan.tasks.items():
        for key, value in non_default_options(task.config.options, TASK_GROUPS).items():
            is_inherited = of_job.get(key) == value
            if is_inherited and task.reads(key):
                read.add(key)
            elif not is_inherited and not task.reads(key):
                unread_of_nodes.append(f"dag.{name}.{key}")
    return [key for key in of_job if key not in read] + unread_of_nodes
