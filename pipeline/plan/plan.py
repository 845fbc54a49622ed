"""A job's plan: what each stage and task will do. Planning builds it from return values, and nothing changes it."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from operator import attrgetter
from types import MappingProxyType
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from pipeline.core.options import Options, SplitOptions
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.openai.responses import ResponseWriter
from pipeline.prompts.builder import Prompts
from pipeline.prompts.chat.formatter import Chat
from pipeline.tables.columns import ResultLayout
from pipeline.tasks.task import Task, TaskConfig, TaskSpec

T = TypeVar("T")
_inputs_of = attrgetter("upstream.inputs")


class Output(NamedTuple):
    """What the job leaves in its result folder."""

    layout: ResultLayout
    answer: str | None  # the column to show when the job ends
    responses: ResponseWriter | None  # for `output.format=openai`


class StagePlan(NamedTuple):
    """What one stage contributes to the plan. `Stage.plan` returns it."""

    adds: tuple[pa.Field, ...] = ()
    answer: str | None = None  # the added column that a vote or an evaluation uses by default
    labels: TaskConfig | None = None  # the config of the task whose choices that answer is picked from
    option_groups: tuple[str, ...] = ()  # the groups or single options that the stage itself reads
    config: TaskConfig | None = None  # the config of the task whose prompts the stage builds
    task: Task | None = None  # the task that the stage runs
    fused: tuple[str, ...] = ()  # the earlier nodes whose work it does too
    split: SplitOptions | None = None  # if it turns each row into pieces, which go on as rows
    gathers: bool = False  # it joins pieces into rows, and `adds` extend the columns from before the split
    output: Output | None = None
    check: "Callable[[Plan], None] | None" = None  # a check that needs the finished plan
    identity: Mapping[str, Any] = MappingProxyType({})  # whatever shapes the table, beyond the options
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # notes that say the result is probably wrong


@dataclass(frozen=True, eq=False)
class PlannedStage:
    name: str
    upstream: "Upstream" = field(repr=False)
    plan: StagePlan
    schema: pa.Schema  # of the batches that leave it
    samples: int  # how many it yields for each input row, or for each piece
    reads: Sequence[str] | None = ()  # the cells that it reads, besides its task's. None is the whole row
    reads_position: bool = False  # what it adds may depend on `row_index`
    is_repeatable: bool = False  # an update can run it on stored answers, at little cost

    @property
    def node_names(self) -> tuple[str, ...]:
        return *self.plan.fused, self.name

    @property
    def split(self) -> "PlannedStage | None":
        """The stage whose pieces leave this one, or None if whole rows do."""
        return self if self.plan.split else None if self.plan.gathers else self.upstream.split


@dataclass(frozen=True, eq=False)
class Upstream:
    """What arrives at a stage, and the stages that it comes through."""

    inputs: tuple[PlannedStage, ...]
    schema: pa.Schema
    samples: int  # for each input row, or for each piece
    split: PlannedStage | None = None  # the stage whose pieces arrive, if they are not whole rows

    def stages(self) -> Iterator[PlannedStage]:
        return with_ancestors(self.inputs, _inputs_of)

    def sources(self) -> Iterator[PlannedStage]:
        """The stages whose columns arrive here. That excludes the stages between an earlier split and its gather."""
        return (stage for stage in self.stages() if stage.split in (None, self.split))

    def tasks(self) -> dict[str, Task]:
        """The tasks that have run, by the name of the node that runs each."""
        return {stage.name: stage.plan.task for stage in self.stages() if stage.plan.task}

    def task_config(self, node: str) -> TaskConfig:
        """The config from the nearest tokenize node. `node` is the asking node's name, for the refusal."""
        inputs = self.inputs
        while len(inputs) == 1:
            if config := inputs[0].plan.config:
                return config
            inputs = inputs[0].upstream.inputs
        raise Refusal(f"The node {node!r} must come after a tokenize node, with no fan-in between them.")

    def last_answers(self) -> list[StagePlan]:
        """The plans of the stages that have an answer which no later answer supersedes, sorted by stage name."""
        answering = {stage for stage in self.stages() if stage.plan.answer}
        superseded = with_ancestors((source for stage in answering for source in stage.upstream.inputs), _inputs_of)
        return [stage.plan for stage in sorted(answering.difference(superseded), key=lambda stage: stage.name)]

    def default_answer(self, option: str) -> str:
        """The column to use if `option` names none. There must be just one last answer, which no row skips."""
        if len(answers := self.last_answers()) != 1:
            raise Refusal(f"Name the column to use in {option}, since the DAG ends in {len(answers)} answers.")
        if answers[0].task and answers[0].task.config.is_conditional:
            raise Refusal(f"Name the column to use in {option}, since some rows skip {answers[0].answer}.")
        return str(answers[0].answer)


@dataclass(frozen=True, eq=False)
class PlannedTask:
    """A task with its prompt builder. That is made last, since a prompt leaves room for the turns that follow it."""

    config: TaskConfig
    spec: TaskSpec
    chat: Chat
    prompts: Prompts
    prompt_tokens: int  # the most that leave room for its answer, and for the turns that follow it

    @property
    def opening(self) -> Hashable:
        """Equal for tasks whose prompts for a row are the same as far as the template's first value."""
        prompt, start = self.config.options.prompt, (self.prompts.source or "").partition("}}")[0]
        return self.config.model_key, prompt.chat, prompt.system, self.prompts.column, "".join(start.split())

    def reads(self, option: str) -> bool:
        """Whether an option, or a group of options, has any effect on this task."""
        groups = {"prompt", "media", *self.spec.option_groups}
        if option == "prompt.tool_choice" and self.config.options.prompt.tool_choice != "none":
            return "sampling" in groups  # only a task that generates can be made to call a tool
        if option in ("prompt.max_length", "classify.text_pair"):
            return bool(self.config.text) and (option in groups or option.startswith("prompt."))
        is_in_template = option.startswith("classify.choices") and bool(self.prompts.constants)
        return is_in_template or option in groups or option.partition(".")[0] in groups


@dataclass(frozen=True, eq=False)
class Plan:
    options: Options
    dataset: Dataset
    stages: Mapping[str, PlannedStage]  # in topological order
    tasks: Mapping[str, PlannedTask]
    output: Output | None  # None on a cluster's worker, which plans no write stage
    backend: str  # the first model's, as are the next four
    device: str
    arithmetic: str
    dtype: str
    cache_dtype: str
    targets: Mapping[str, Any]  # the class or function of each node of the DAG

    @property
    def first_task(self) -> PlannedTask:
        return next(iter(self.tasks.values()))

    def is_read_again(self, task: Task) -> bool:
        """Whether a later task gives the same model, for every row, a prompt that starts like this task's."""
        opening = self.tasks[task.config.name].opening
        for stage in self.stages.values():
            if (later := stage.plan.task) and not (later.config.is_conditional or later.spec.reads_every_position):
                config = later.config
                is_alike = config.follows is task if config.follows else self.tasks[config.name].opening == opening
                if is_alike and task in stage.upstream.tasks().values():
                    return True
        return False

    @property
    def noise_follows_rows(self) -> bool:
        """Whether a task samples, with noise from each row's place or key. A request line's is from its custom_id."""
        tasks = (task for task in self.tasks.values() if task.config.input_kind != "request lines")
        samplings = (task.config.options.sampling for task in tasks if task.reads("sampling.temperature"))
        return any(sampling.temperature or sampling.temperature_column for sampling in samplings)

    @property
    def repeated(self) -> PlannedStage | None:
        """The stage that an update runs again on every row, if any. The cells that it reads are not hashed.

        It must come directly before the write stage, so that no other stage depends on it.
        """
        last = next((stage.upstream.inputs for stage in self.stages.values() if stage.plan.output), ())
        return last[0] if len(last) == 1 and last[0].is_repeatable else None


def with_ancestors(start: Iterable[T], inputs_of: Callable[[T], Iterable[T]]) -> Iterator[T]:
    """These vertices of a graph and all that lead to them, once each and nearest first."""
    waiting, seen = deque(start), set()
    while waiting:
        vertex = waiting.popleft()
        if vertex not in seen:
            seen.add(vertex)
            waiting += inputs_of(vertex)
            yield vertex
