"""The base class of every stage, ours and users'. docs/graphs.md describes its public part."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from pipeline.dag.graph import Graph, Node
from pipeline.plan.job import Job
from pipeline.plan.plan import PlannedStage, StagePlan, Upstream

Batches = Iterator[pa.RecordBatch]


class Target:
    """A class that a node's `_target_` may name. All are stages but `Prefill`, which is fused into one."""

    def __init__(self, job: Job, name: str) -> None:
        self.job = job
        self.name = name

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """The nodes that this one stands for. The last keeps its name."""
        return [node]

    def summary(self) -> dict[str, Any]:
        """What the node adds to `metrics.json`, once the table is whole."""
        return {}


class Stage(Target, ABC):
    """Maps a stream of record batches to another. Several inputs arrive as one, joined by row and sample.

    A stage may reorder rows but never drops one. A row whose `error` is set passes through unchanged.
    """

    needs: Sequence[str] = ()
    adds: Sequence[pa.Field] = ()

    buffer = 4  # batches that may wait for the next stage. With 0 this stage runs in the next one's thread, on demand
    runs_model = False
    writes_result = False
    is_repeatable = False  # an update reruns it on every row. It is cheap, and needs only the result's columns

    def plan(self, upstream: Upstream) -> StagePlan:
        """Check what will arrive, before anything runs, and describe what this node contributes. It changes nothing."""
        return StagePlan(tuple(self.adds))

    def cells_read(self, upstream: Upstream) -> Sequence[str] | None:
        """The columns that its output depends on, or None for the whole row. A task's are in `Task.cells`."""
        return None if "row" in self.needs else ()

    @cached_property  # and not `property`, which would stop a user's subclass from having an attribute of this name
    def planned(self) -> PlannedStage:
        """This stage's entry in the finished plan."""
        return self.job.plan.stages[self.name]

    @abstractmethod
    def run(self, batches: Batches) -> Batches: ...


class Operator(NamedTuple):
    """A stage wired to its inputs. An executor runs a list of these, in topological order."""

    stage: Stage
    inputs: tuple[str, ...] = ()  # the names of other stages
    samples: int = 1  # how many it yields for each input row

    @property
    def name(self) -> str:
        return self.stage.name
