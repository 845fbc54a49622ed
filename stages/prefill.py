"""The node that computes prompts. It is not a stage, since one step of the engine mixes prefill and decode."""

import pkgutil
from dataclasses import replace

from pipeline.dag.graph import Graph, Node
from pipeline.dag.stage import Target
from pipeline.errors import Refusal
from pipeline.plan.job import Job


class Prefill(Target):
    """Planning fuses it into the model stage that reads it. Its name labels the prompts' time in `stage_seconds`."""

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """Remove the node, since its model stage absorbs it. If no model stage reads it, it becomes a score node."""
        if hasattr(cls, "run"):
            raise Refusal(
                f"dag.{node.name}: {cls.__name__} defines `run`, which would never be called, since a prefill node "
                "runs inside the model stage that reads it. Put that code in a stage of its own, before this node."
            )
        readers = [reader for reader in graph.nodes.values() if node.name in reader.inputs]
        if not any(getattr(reader.target, "runs_model", False) for reader in readers):
            score, prefill = pkgutil.resolve_name("stages.score.Score"), replace(node, name=f"{node.name}.submit")
            return [Node(node.name, score, node.inputs, {"prefill": prefill})]
        if len(readers) > 1 or len(readers[0].inputs) > 1:
            raise Refusal(f"The node {node.name!r} must have one reader, which reads nothing else. Branch before it.")
        return []
