"""Checks a graph before a model loads."""

from collections.abc import Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import pyarrow as pa

from pipeline.dag.stage import Stage
from pipeline.errors import Refusal, suggestion


def order_nodes(inputs: Mapping[str, Sequence[str]]) -> list[str]:
    """The nodes from source to sink, given each one's inputs."""
    for name, sources in inputs.items():
        for source in sources:
            if source not in inputs:
                raise Refusal(f"The node {name!r} reads {source!r}, which is not a node.{suggestion(source, inputs)}")
    try:
        order = list(TopologicalSorter(inputs).static_order())
    except CycleError as error:
        raise Refusal(f"The DAG has a cycle: {' -> '.join(error.args[1])}.") from None
    for before, name in pairwise(order):
        if list(inputs[name]) != [before]:
            raise Refusal(f"The DAG branches at {name!r}. Each node must read exactly the one before it.")
    return order


def check_stages(stages: Sequence[Stage]) -> None:
    schema = pa.schema([])
    for stage in stages:
        schema = stage.plan(schema)
    if [stage for stage in stages if stage.writes_result] != list(stages[-1:]) or not stages:
        raise Refusal("The DAG must end in its only write node, or its answers would be lost.")
