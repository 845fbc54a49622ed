"""The reduce node of map-reduce: it combines the answers about a text's pieces, in as many rounds as needed."""

import os
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.config.node_options import node_groups, node_options, node_settings
from pipeline.core.options import Options
from pipeline.dag.graph import Graph, Node
from pipeline.engine.params import Prompt
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal, RowError
from pipeline.plan.job import Job
from pipeline.plan.pieces import fitting_prompt
from pipeline.plan.plan import Plan, PlannedStage, PlannedTask, StagePlan, Upstream
from pipeline.plan.tasks import configure_task
from pipeline.prompts.media.columns import FOLDER
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt
from pipeline.tables.columns import cell_names
from pipeline.tables.pieces import PIECE_FIELDS, PIECE_TEXT, piece_cells
from pipeline.tasks.generate import Generate
from pipeline.tasks.task import Sample, Task, TaskConfig
from stages.gather import all_columns_of
from stages.model_stage import FIELDS, Finished, ModelStage
from stages.prefill import Prefill

KEYS = ("prompt", "sampling", "prefix")
ANSWERS = "piece_answers"  # the template variable with the list of answers to combine
ROUNDS = pa.field("num_rounds", pa.int32())
SHAPE = ("json_schema", "json_schema_column", "regex")  # the sampling options that say what form an answer has


@dataclass
class Reduction:
    """The state of one row while its pieces' answers are combined into one."""

    row: pa.RecordBatch
    cells: Cells
    answers: list[str]  # the answers to combine. A running round fills in those for the next round
    round: int = 0
    asked: int = 0  # requests of this round that have not finished
    error: str | None = None
    last: Sample = field(default_factory=dict)


class Combine(ModelStage):
    """Asks the question that each piece was asked once more, with the pieces' answers in place of the text.

    Answers that do not fit in one prompt are combined in groups first. Every round leaves fewer, so the rounds end.
    """

    def __init__(self, job: Job, name: str, prefill: Node, **settings: Any) -> None:
        super().__init__(job, name, prefill)
        self._settings = node_settings(name, settings, KEYS, "combine node")

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """It makes its own prompts, round by round, so it has no tokenize node."""
        prefill = Node(f"{node.name}.prefill", Prefill, node.inputs, {})
        return [replace(node, settings=node.settings | {"prefill": prefill})]

    def make_task(self, config: TaskConfig) -> Task:
        return Generate(config)

    def plan(self, upstream: Upstream) -> StagePlan:
        _, asked = self._sources(upstream)
        columns = list(dict.fromkeys([*cell_names(upstream.schema), *(field.name for field in PIECE_FIELDS), ANSWERS]))
        options, model = self._options(asked.config.options), self.job.models[asked.config.model_key]
        prefix = str(self._settings.get("prefix", f"{self.name}_"))
        config = configure_task(self.name, options, self.job.dataset, model, columns, prefix, None, None)
        task = self.make_task(config)
        if task.spec.samples > 1 or asked.spec.samples > 1:
            raise Refusal(f"The node {self.name!r} combines one answer for each piece into one. Leave sampling.n out.")
        return StagePlan(
            config.fields([*task.spec.fields, *FIELDS, ROUNDS]),
            config.column(task.spec.answer_column),
            config=config,
            task=task,
            fused=(self._prefill.name,),
            identity={**config.identity(config.chat.facts), **task.spec.identity},
            notes=task.spec.notes,
            check=self._check_prompt,
        )

    def _sources(self, upstream: Upstream) -> tuple[PlannedStage, Task]:
        """The nearest gather node, and the task whose answers it has gathered."""
        gather = next((stage for stage in upstream.sources() if stage.plan.gathers), None)
        inner = gather.upstream.stages() if gather and not upstream.split else ()
        tasks = (stage.plan.task for stage in inner if gather and stage.split is gather.upstream.split)
        asked = next((task for task in tasks if isinstance(task, Generate)), None)
        if not gather or not asked:
            raise Refusal(f"The node {self.name!r} must come after a split node, a decode node and a gather node.")
        return gather, asked

    def _options(self, asked: Options) -> Options:
        """The options that the pieces were asked with, overridden by this node's own."""
        values = asdict(replace(asked, dag={}))
        groups = node_groups(self.name, self._settings, ("prompt", "sampling"))
        values["media"]["enabled"], values["dataset"]["media"], values["prompt"]["overflow"] = False, None, "error"
        if groups.get("prompt", {}).keys() & {"template", "file"}:
            values["prompt"] |= {"template": None, "file": None, "prefill": None}
        if groups.get("sampling", {}).keys() & SHAPE:
            values["sampling"] |= dict.fromkeys([*SHAPE, "json_whitespace", "stop", "stop_column"])
        return node_options(self.name, values, groups)

    def _check_prompt(self, plan: Plan) -> None:
        column = self._split_column(plan.stages[self.name].upstream)
        if {ANSWERS, PIECE_TEXT.name, column}.isdisjoint(plan.tasks[self.name].prompts.columns):
            raise Refusal(
                f"The prompt of {self.name!r} does not have the answers to combine. Put {{{{ {PIECE_TEXT.name} }}}} in "
                f"dag.{self.name}.prompt.template, or loop over {ANSWERS}."
            )

    def _split_column(self, upstream: Upstream) -> str:
        split = self._sources(upstream)[0].upstream.split
        assert split and split.plan.split
        return split.plan.split.column

    @cached_property
    def _planned_task(self) -> PlannedTask:
        return self.job.plan.tasks[self.name]

    @cached_property
    def _column(self) -> str:
        return self._split_column(self.planned.upstream)

    def _add_requests(self, batch: pa.RecordBatch) -> Finished:
        (gather, asked), finished = self._sources(self.planned.upstream), Finished()
        ours, theirs = self._task.config.options.sampling, asked.config.options.sampling
        is_alike = self._task.spec.fields == asked.spec.fields
        is_alike = is_alike and all(getattr(ours, key) == getattr(theirs, key) for key in SHAPE)
        names = [field.name for field in (*self._task.spec.fields, *FIELDS)]
        for row in (batch[at : at + 1] for at in range(len(batch))):
            pieces = row[all_columns_of(gather.name)].flatten()
            texts = pieces.field(asked.config.column("generated_text"))
            pieces, reduction = pieces.filter(texts.is_valid()), Reduction(row, {}, texts.drop_null().to_pylist())
            reduction.error = row["error"][0].as_py()
            if not reduction.error and len(pieces) == 1 and is_alike:
                reduction.last = {name: pieces.field(asked.config.column(name))[0].as_py() for name in names}
            elif not reduction.error and len(pieces):  # there are none if `when` skipped every piece
                reduction.cells = self._cells(row)
                self._start_round(reduction)
            if not reduction.asked:
                finished.append(self._result(reduction))
        return finished

    def _collect(self) -> Finished:
        finished = []
        for output in self._model.take_finished(self._waiting):
            _, place, (reduction, state) = self._waiting.pop(output.request_id)
            self._take(reduction, place, output, state)
            if not reduction.asked and not reduction.error and len(reduction.answers) > 1:
                self._start_round(reduction)
            if not reduction.asked:
                finished.append(self._result(reduction))
        return finished

    def _cells(self, row: pa.RecordBatch) -> Cells:
        config, prompts = self._task.config, self._planned_task.prompts
        read = {*prompts.columns, *self._task.cells(prompts), *(config.adapters.columns if config.adapters else ())}
        (cells,) = config.rows(row, [name for name in cell_names(row.schema) if name in read and name != self._column])
        return cells | {FOLDER: os.fsdecode(row["folder"][0].as_py())}

    def _start_round(self, reduction: Reduction) -> None:
        task, (sample, noise_id) = self._task, (reduction.row[name][0].as_py() for name in ("sample_index", "noise_id"))
        reduction.round, reduction.last = reduction.round + 1, {}
        try:
            groups = list(self._groups(reduction.cells, reduction.answers))
            reduction.answers = [first for first, _ in groups]
            adapter = task.config.adapters.of(reduction.cells) if task.config.adapters else None
            for place, (_, built) in enumerate(groups):
                if built:
                    noise_key = f"{self.name}/{noise_id}.{sample}/{reduction.round}.{place}"
                    prompt = Prompt(built.ids, (), adapter)
                    (request,), state = task.requests(prompt, reduction.cells, self._planned_task.prompts, noise_key)
                    # To the front of the queue, or a text would wait behind the pieces of many others.
                    request_id = self._model.engine.add_request(*request, True)
                    self._waiting[request_id] = reduction.row, place, (reduction, state)
                    reduction.asked += 1
        except RowError as failure:
            reduction.error = f"{self.name}: {failure}"

    def _groups(self, cells: Cells, answers: list[str]) -> Iterator[tuple[str, TokenizedPrompt | None]]:
        """Divide the answers into groups that each fit in a prompt, and yield each group's first answer and prompt.

        A group of one answer has no prompt, since there is nothing to combine.
        """
        task = self._planned_task
        task.prompts.build(self._with_answers(cells, ["x"]))  # raises any error that is not about length

        def prompt_of(start: int, end: int) -> TokenizedPrompt | None:
            return fitting_prompt(task, self._with_answers(cells, answers[start:end]))

        if whole := prompt_of(0, len(answers)):
            yield answers[0], whole
            return
        start = groups = 0
        while start < len(answers):
            ends = range(start + 2, min(start + task.prompt_tokens, len(answers)) + 1)
            end = start + 1 + bisect_left(ends, True, key=lambda end: not prompt_of(start, end))
            yield answers[start], prompt_of(start, end) if end > start + 1 else None
            start, groups = end, groups + 1
        if groups == len(answers):
            raise RowError(
                f"the answers are too long to combine in a prompt of {task.prompt_tokens} tokens, even two at a time; "
                "lower sampling.max_tokens"
            )

    def _with_answers(self, cells: Cells, answers: list[str]) -> Cells:
        text = "\n\n".join(answer.strip() for answer in answers)
        return {**cells, **piece_cells(self._column, text, 0, len(text), 0, 1), ANSWERS: answers}

    def _take(self, reduction: Reduction, place: int, output: RequestOutput, state: Any) -> None:
        (sample,) = self._task.read(output, state)
        usage = self._task.usage(output, state)
        self.job.metrics.add(**usage, prefill_tokens_optimal=usage["input_tokens"] - usage["cached_tokens"])
        reduction.last, reduction.asked = self._with_timings(sample, output, 0), reduction.asked - 1
        reduction.answers[place] = sample.get("generated_text") or ""
        if error := sample.get("error") or output.samples[0].error:
            reduction.error = min(filter(None, [reduction.error, f"{self.name}.{error} (in round {reduction.round})"]))

    def _result(self, reduction: Reduction) -> tuple[pa.RecordBatch, int, list[Sample]]:
        values = reduction.last | {ROUNDS.name: reduction.round}
        if reduction.error:  # an answer about part of the text must not look like the final answer
            values = {**self._task.failure, **(values if len(reduction.answers) == 1 else {}), "error": reduction.error}
        return reduction.row, reduction.row["sample_index"][0].as_py(), [values]
