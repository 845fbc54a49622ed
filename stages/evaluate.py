"""The node that compares each answer with `evaluate.gold`. The write node adds it to a DAG that has none."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from types import MappingProxyType
from typing import Any

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, RowError
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.prompts.columns.names import find_column, not_a_column
from pipeline.results.identity import GOLD_READING
from pipeline.tables.columns import AnswerColumn, cells, chunk_cells, with_columns
from pipeline.tasks.choices import Choices
from pipeline.tasks.evaluation import NUMERIC_ANSWERS, AnswerPattern, is_correct, label, scores
from pipeline.tasks.right_choices import READINGS, infer_reading, is_right_choice, right_choice
from pipeline.tasks.task import TaskConfig

SHOWN_VALUES, SHOWN_CHARACTERS = 5, 40
RIGHT_CHOICE = pa.field("right_choice", pa.string())
INFERRED_ROWS = 10_000  # the rows from which `evaluate.gold_as=auto` is inferred


class Evaluate(Stage):
    adds = (pa.field("correct", pa.bool_()),)
    is_repeatable = True

    def plan(self, upstream: Upstream) -> StagePlan:
        if upstream.split:
            raise Refusal(
                f"evaluate.gold has one right answer for each row, and {upstream.split.name!r} cuts the rows into "
                "pieces. Gather them, and evaluate an answer that is made from them."
            )
        gold, answer = self._gold_column(), self._answer_column(upstream)
        if not self.job.options.evaluate.answer and answer.name.endswith(NUMERIC_ANSWERS):
            raise Refusal(f"evaluate.gold cannot be compared with {answer.name}. Name a column in evaluate.answer.")
        if self._pattern and pa.types.is_nested(answer.type):
            raise Refusal(f"evaluate.pattern searches text, and {answer.path} is not. Name a field in evaluate.answer.")
        early = (value for value in self._right_answers() for _ in range(upstream.samples))
        first = next((value for value in islice(early, 100) if label(value)), "{")
        if pa.types.is_struct(answer.type) and not str(label(first)).startswith("{"):
            raise Refusal(
                f"{gold!r} holds single values, and the answer has several fields. "
                f"Name one, as in evaluate.answer={answer.path}.{answer.type.field(0).name}."
            )
        labels, reading = self._labels(upstream), self.job.options.evaluate.gold_as
        if labels and not self._pattern and (labels.choices_column or reading != "auto"):
            return self._plan_reading(labels)
        if reading != "auto":
            raise Refusal("evaluate.gold_as needs an answer that is one of the choices, and no evaluate.pattern.")
        if not labels or not labels.choices:
            return StagePlan(self.adds)
        known = {None, *map(label, self._answers(labels.choices))}
        unknown = (value for value in self._right_answers() if label(value) not in known)
        return StagePlan(self.adds, warnings=self._warn_of_unknown(unknown, "classify.choices"))

    def cells_read(self, upstream: Upstream) -> Sequence[str]:
        return [self._gold_column()]

    def run(self, batches: Batches) -> Batches:
        plan, upstream = self.planned.plan, self.planned.upstream
        gold, column, labels = self._gold_column(), self._answer_column(upstream), self._labels(upstream)
        for batch in batches:
            golds = [row.get(gold) for row in chunk_cells(batch["row"], batch["row_json"].to_pylist(), [gold])]
            answers, failed = self._answers(column.of(batch)), batch["error"].is_valid().to_pylist()
            values: dict[str, list[Any]] = {"correct": list(map(is_correct, answers, golds, failed))}
            if labels and (reading := plan.identity.get(GOLD_READING)):
                rows = cells(batch, [labels.choices_column] if labels.choices_column else [])
                right = [
                    right_choice(gold, _choices(labels, row), reading) for gold, row in zip(golds, rows, strict=True)
                ]
                values = {
                    "correct": list(map(is_right_choice, answers, right, golds, failed)),
                    RIGHT_CHOICE.name: right,
                }
            yield with_columns(batch, plan.adds, values)

    def summary(self) -> dict[str, Any]:
        """The scores, taken from the finished table since that also holds the rows of earlier runs."""
        right_answers = (value for value in self._right_answers() for _ in range(self.planned.samples))
        samples = zip(self._stored(), right_answers, strict=True)
        return scores(
            ((answer, meant or gold, right, failed) for (answer, meant, right, failed), gold in samples),
            self.planned.samples,
        )

    def _plan_reading(self, labels: TaskConfig) -> StagePlan:
        """The plan for gold answers that must first be matched to a choice, as `evaluate.gold_as` says."""
        reading: str = self.job.options.evaluate.gold_as
        note, warnings = None, tuple[str, ...]()
        if labels.choices or labels.choices_column in self.job.dataset.schema.names:
            if reading == "auto":
                reading, note = infer_reading(islice(self._with_choices(labels), INFERRED_ROWS), self._gold_column())
            unknown = (gold for gold, choices in self._with_choices(labels) if not right_choice(gold, choices, reading))
            warnings = self._warn_of_unknown(unknown, f"the row's choices, if it is {READINGS[reading]}")
        elif reading == "auto":
            raise Refusal(
                f"A node makes {labels.choices_column!r}, so say what the right answers are in {GOLD_READING}."
            )
        identity, notes = MappingProxyType({GOLD_READING: reading}), (note,) if note else ()
        return StagePlan((*self.adds, RIGHT_CHOICE), identity=identity, notes=notes, warnings=warnings)

    def _labels(self, upstream: Upstream) -> TaskConfig | None:
        """The config of the task that picked the answer from its choices, or None if the answer is not a choice."""
        name = self._answer_column(upstream).name
        return next((stage.plan.labels for stage in upstream.stages() if stage.plan.answer == name), None)

    @property
    def _pattern(self) -> AnswerPattern | None:
        pattern = self.job.options.evaluate.pattern
        return AnswerPattern(pattern, "evaluate.pattern") if pattern else None

    def _answers(self, values: Sequence[object]) -> Sequence[object]:
        return list(map(self._pattern.find, values)) if self._pattern else values

    def _gold_column(self) -> str:
        option, names = self.job.options.evaluate.gold, self.job.dataset.schema.names
        if not option:
            raise Refusal("Name the column of right answers with evaluate.gold.")
        if (column := find_column(option, names)) is None:
            raise not_a_column("evaluate.gold", option, names)
        return column

    def _answer_column(self, upstream: Upstream) -> AnswerColumn:
        path = self.job.options.evaluate.answer or upstream.default_answer("evaluate.answer")
        if path.partition(".")[0] not in upstream.schema.names:  # the user may know it by its name in the table
            path = path.removeprefix(self.job.options.output.prefix or "")
        return AnswerColumn(path, upstream.schema, "evaluate.answer")

    def _warn_of_unknown(self, unknown: Iterable[object], choices: str) -> tuple[str, ...]:
        """A warning if there are right answers that are none of the choices."""
        rows, examples = 0, dict[str, None]()
        for gold in map(label, unknown):
            rows += 1
            if len(examples) < SHOWN_VALUES:
                examples[repr(str(gold)[:SHOWN_CHARACTERS])] = None
        warning = (
            f"in {rows:,} of {self.job.dataset.rows:,} rows, {self._gold_column()!r} is none of {choices}, "
            f"so they count as wrong whatever the model answers. It has values such as {', '.join(examples)}. "
            "Spell the choices as the column does, or add those that are missing. "
            f"If it has positions or letters, set {GOLD_READING}."
        )
        return (warning,) if rows else ()

    def _stored(self) -> Iterator[tuple[object, str | None, bool | None, bool]]:
        """Yield each stored sample's answer, its right choice if any, whether it is correct and whether it failed."""
        layout, column = self.job.output.layout, self._answer_column(self.planned.upstream)
        adds = self.planned.plan.adds
        names = [
            layout.prefix + name for name in dict.fromkeys([column.name, "error", *(field.name for field in adds)])
        ]
        for stored in self.job.record.folder.batches(layout.format, names):
            batch = stored.rename_columns([name.removeprefix(layout.prefix) for name in stored.schema.names])
            meant = batch[RIGHT_CHOICE.name].to_pylist() if RIGHT_CHOICE in adds else [None] * len(batch)
            failed = batch["error"].is_valid().to_pylist()
            yield from zip(self._answers(column.of(batch)), meant, batch["correct"].to_pylist(), failed, strict=True)

    def _right_answers(self) -> Iterator[object]:
        gold = self._gold_column()
        return (row.get(gold) for row in self._rows([gold]))

    def _with_choices(self, labels: TaskConfig) -> Iterator[tuple[object, Choices]]:
        """The right answer and the choices of each row that has both."""
        gold = self._gold_column()
        for row in self._rows([gold, *filter(None, [labels.choices_column])]):
            if label(row.get(gold)) and (choices := _choices(labels, row)):
                yield row[gold], choices

    def _rows(self, names: list[str]) -> Iterator[dict[str, Any]]:
        for chunk in self.job.dataset.chunks():
            yield from chunk_cells(chunk.rows, chunk.originals, names)


def _choices(labels: TaskConfig, row: dict[str, Any]) -> Choices:
    """The row's choices. They are empty if its cell is invalid, in which case the row has already failed."""
    try:
        return labels.choices_of(row)
    except RowError:
        return Choices()
