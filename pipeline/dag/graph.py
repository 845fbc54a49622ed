"""A DAG's nodes as its config gives them: checked, imported, and sorted in topological order."""

import pkgutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from pipeline.errors import Refusal, first_line, suggestion
from pipeline.plan.plan import with_ancestors


@dataclass(frozen=True)
class Node:
    name: str
    target: Any  # a stage's class, or a function
    inputs: tuple[str, ...]
    settings: dict[str, Any]


class Graph:
    def __init__(self, config: Mapping[str, Mapping[str, Any]]) -> None:
        self.nodes = {name: _read_node(name, node) for name, node in config.items()}
        inputs = {name: node.inputs for name, node in self.nodes.items()}
        for name, sources in inputs.items():
            if (source := next((source for source in sources if source not in inputs), None)) is not None:
                raise Refusal(f"The node {name!r} reads {source!r}, which is not a node.{suggestion(source, inputs)}")
        try:
            self.nodes = {name: self.nodes[name] for name in TopologicalSorter(inputs).static_order()}
        except CycleError as error:
            raise Refusal(f"The DAG has a cycle: {' -> '.join(error.args[1])}.") from None
        if len(starts := [name for name, sources in inputs.items() if not sources]) > 1:
            raise Refusal(
                f"Only the node that loads may have no inputs, and {' and '.join(map(repr, starts))} have none."
            )

    def before(self, node: Node) -> Iterator[Node]:
        """Every node upstream, nearest first, so that a search can stop early."""
        return (self.nodes[name] for name in with_ancestors(node.inputs, lambda name: self.nodes[name].inputs))


def is_a(node: Node, kind: type) -> bool:
    return isinstance(node.target, type) and issubclass(node.target, kind)


def _read_node(name: str, config: Mapping[str, Any]) -> Node:
    settings = dict(config)
    inputs, path = settings.pop("inputs", []), settings.pop("_target_", None)
    if not isinstance(inputs, list) or not all(isinstance(source, str) for source in inputs):
        raise Refusal(f"dag.{name}.inputs must be a list of node names.")
    if path is None:
        raise Refusal(f"dag.{name} has no _target_, so it is not a node. Check its name against the DAG's.")
    if "." in name:
        raise Refusal(f"The name of the node {name!r} has a dot. Choose one without.")
    try:
        target = pkgutil.resolve_name(str(path))
    except Exception as error:  # a user's module may raise anything
        raise Refusal(f"dag.{name}._target_: cannot import {path}: {first_line(error)}") from None
    return Node(name, target, tuple(dict.fromkeys(inputs)), settings)
