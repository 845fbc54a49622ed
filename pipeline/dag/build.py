"""Turns a graph's nodes into stages, and checks the columns that flow between them."""

import inspect

import pyarrow as pa

from pipeline.dag.function import FunctionStage
from pipeline.dag.graph import Graph, Node, is_a
from pipeline.dag.stage import Stage
from pipeline.errors import Refusal
from pipeline.plan.job import Job
from pipeline.tasks.processors import source_hash


def plan_stages(graph: Graph, job: Job, is_whole: bool = True) -> list[Stage]:
    """Each comes after its inputs. A graph that is not whole lacks its end."""
    stages: dict[str, Stage] = {}
    for given in graph.nodes.values():
        for node in given.target.expand(given, graph, job) if is_a(given, Stage) else [given]:
            stages[node.name] = _create(node, job)
            stages[node.name].inputs = [stages[name] for name in node.inputs]
            job.facts |= _source_of(node)
    ordered = list(stages.values())
    if is_whole:
        _check_ending(ordered)

    schemas: dict[Stage, pa.Schema] = {}
    makers: dict[Stage, dict[str, Stage]] = {}
    for stage in ordered:
        arriving = _joined_makers(stage, makers)
        schemas[stage] = stage.plan(_joined_schema(stage, schemas))
        makers[stage] = arriving | {field.name: stage for field in stage.adds}
    job.check_steps()
    return ordered


def _create(node: Node, job: Job) -> Stage:
    if inspect.isfunction(node.target):
        return FunctionStage(job, node.name, node.target, node.settings)
    if not is_a(node, Stage) or inspect.isabstract(node.target):
        raise Refusal(
            f"dag.{node.name}._target_ must name a Python function, "
            "or a subclass of pipeline.dag.stage.Stage that defines `run`."
        )
    try:
        inspect.signature(node.target).bind(job, node.name, **node.settings)
    except TypeError as error:
        raise Refusal(f"dag.{node.name}: {node.target.__name__} {error}.") from None
    stage: Stage = node.target(job, node.name, **node.settings)
    return stage


def _source_of(node: Node) -> dict[str, str]:
    """A user's code shapes the table as a template does."""
    digest = node.target.__module__.partition(".")[0] != "stages" and source_hash(node.target)
    return {f"the code of dag.{node.name}": digest} if digest else {}


def _check_ending(stages: list[Stage]) -> None:
    writers = [stage for stage in stages if stage.writes_result]
    if len(writers) != 1:
        raise Refusal("The DAG must end in its only write node, or its answers would be lost.")
    for stage in stages:
        if stage is not writers[0] and stage not in writers[0].before:
            raise Refusal(
                f"Nothing leads from {stage.name!r} to {writers[0].name!r}, so its answers would be lost. "
                "Add it to the inputs of a later node."
            )


def _joined_makers(stage: Stage, makers: dict[Stage, dict[str, Stage]]) -> dict[str, Stage]:
    """The stage that made each column which arrives at this one."""
    if len(stage.inputs) == 1:
        return makers[stage.inputs[0]]
    joined: dict[str, Stage] = {}
    for source in stage.inputs:
        for column, maker in makers[source].items():
            if (other := joined.setdefault(column, maker)) is not maker:
                raise Refusal(
                    f"The nodes {other.name!r} and {maker.name!r} both add the column {column!r}, and their "
                    f"branches meet at {stage.name!r}. A model step takes a `prefix` for its columns."
                )
    return joined


def _joined_schema(stage: Stage, schemas: dict[Stage, pa.Schema]) -> pa.Schema:
    if len(counts := {source.samples for source in stage.inputs} - {1}) > 1:
        raise Refusal(f"The inputs of {stage.name!r} have {min(counts)} and {max(counts)} samples, which do not pair.")
    if len(stage.inputs) == 1:
        return schemas[stage.inputs[0]]
    return pa.schema({field.name: field for source in stage.inputs for field in schemas[source]}.values())
