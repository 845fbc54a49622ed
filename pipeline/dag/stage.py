from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, reduce
from typing import Any

import pyarrow as pa

from pipeline.dag.graph import Graph, Node
from pipeline.errors import Refusal
from pipeline.plan.job import Job
from pipeline.plan.task import Task

Batches = Iterator[pa.RecordBatch]


class Stage(ABC):
    """Maps a stream of record batches to another. Several inputs arrive as one, joined by row and sample.

    A stage may reorder rows but never drops one. It passes by rows whose `error` is set.
    """

    needs: Sequence[str] = ()
    adds: Sequence[pa.Field] = ()
    inputs: Sequence["Stage"] = ()  # set before `plan`

    answer: str | None = None  # the column of `adds` that a vote, or the right answers, would be about
    samples_of_each = 1  # how many samples leave for each that arrives
    # Batches that may wait for the next stage. With 0 this stage runs in the next one's thread, on demand.
    buffer = 4
    # A dry run stops before the first such stage.
    runs_model = False
    writes_result = False

    def __init__(self, job: Job, name: str) -> None:
        self.job = job
        self.name = name

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """The nodes that this one stands for. The last keeps its name."""
        return [node]

    @property
    def samples(self) -> int:
        """How many leave for each input row."""
        return self._samples_arriving * self.samples_of_each

    @cached_property
    def _samples_arriving(self) -> int:
        """Planning asks each stage after its inputs, so this looks only one stage back."""
        return max((source.samples for source in self.inputs), default=1)

    @cached_property
    def before(self) -> frozenset["Stage"]:
        """Every stage upstream."""
        return frozenset(upstream(self.inputs))

    @cached_property
    def step(self) -> Task:
        """That of the nearest tokenize node upstream."""
        stage = self
        while "step" not in vars(stage):
            if len(stage.inputs) != 1:
                raise Refusal(f"The node {self.name!r} must come after a tokenize node, with no fan-in between them.")
            stage = stage.inputs[0]
        return stage.step

    @property
    def answering(self) -> list["Stage"]:
        """The nearest stages upstream that have an answer."""
        earlier = {stage for stage in self.before if stage.answer}
        hidden = upstream(source for stage in earlier for source in stage.inputs)
        return sorted(earlier.difference(hidden), key=lambda stage: stage.name)

    def usual_answer(self, option: str) -> str:
        """Refuses, naming `option`, unless there is just one, which every sound row has."""
        names = [each.answer for each in self.answering if each.answer]
        if len(names) != 1 or (self.answering[0].runs_model and self.answering[0].step.is_conditional):
            reason = f"some rows skip {names[0]}" if len(names) == 1 else f"the DAG ends in {len(names)} answers"
            raise Refusal(f"Name the column to use in {option}, since {reason}.")
        return names[0]

    def plan(self, schema: pa.Schema) -> pa.Schema:
        """Check the columns that will arrive, before anything runs, and return those that will leave."""
        self.check_needs(schema)
        for field in self.adds:
            if schema.get_all_field_indices(field.name):
                raise Refusal(
                    f"The node {self.name!r} adds the column {field.name!r}, which is already there. "
                    "A model step takes a `prefix` for its columns."
                )
        return reduce(pa.Schema.append, self.adds, schema)

    def check_needs(self, schema: pa.Schema) -> None:
        for column in self.needs:
            if not schema.get_all_field_indices(column):
                raise Refusal(f"The node {self.name!r} needs the column {column!r}, which no node before it makes.")

    @abstractmethod
    def run(self, batches: Batches) -> Batches: ...

    def summary(self) -> dict[str, Any]:
        """What it adds to `metrics.json`, once the table is whole."""
        return {}


def upstream(stages: Iterable[Stage]) -> Iterator[Stage]:
    """These stages and all that lead to them, once each and nearest first."""
    waiting = deque(stages)
    seen = set()
    while waiting:
        stage = waiting.popleft()
        if stage not in seen:
            seen.add(stage)
            waiting += stage.inputs
            yield stage
