"""The node that compares each answer with `evaluate.gold`. The write node adds it to a DAG that has none."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, suggestion
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.prompts.columns.names import find_column
from pipeline.tables.columns import AnswerColumn, chunk_cells, with_columns
from pipeline.tasks.evaluation import AnswerPattern, is_correct, label, scores

SHOWN_VALUES, SHOWN_CHARACTERS = 5, 40


class Evaluate(Stage):
    adds = (pa.field("correct", pa.bool_()),)
    is_repeatable = True

    def plan(self, upstream: Upstream) -> StagePlan:
        gold, answer = self._gold_column(), self._answer_column(upstream)
        if not self.job.options.evaluate.answer and answer.name.endswith(("embedding", "perplexity")):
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
        warnings: list[str] = []
        for task in upstream.tasks().values():
            if task.config.choices and task.config.column("choice") == answer.name:
                warnings += self._warn_of_unknown_labels(self._answers(task.config.choices))
        return StagePlan(self.adds, warnings=tuple(warnings))

    def cells_read(self, upstream: Upstream) -> Sequence[str]:
        return [self._gold_column()]

    def run(self, batches: Batches) -> Batches:
        gold, column = self._gold_column(), self._answer_column(self.planned.upstream)
        for batch in batches:
            rows = chunk_cells(batch["row"], batch["row_json"].to_pylist(), [gold])
            samples = zip(self._answers(column.of(batch)), rows, batch["error"].to_pylist(), strict=True)
            correct = [is_correct(answer, row.get(gold), bool(error)) for answer, row, error in samples]
            yield with_columns(batch, self.adds, {"correct": correct})

    def summary(self) -> dict[str, Any]:
        """The scores, taken from the finished table since that also holds the rows of earlier runs."""
        right_answers = (value for value in self._right_answers() for _ in range(self.planned.samples))
        samples = zip(self._stored(), right_answers, strict=True)
        return scores(
            ((answer, gold, right, failed) for (answer, right, failed), gold in samples), self.planned.samples
        )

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
            raise Refusal(
                f"evaluate.gold={option} is not a column.{suggestion(option, names)} "
                f"The columns are: {', '.join(names)}."
            )
        return column

    def _answer_column(self, upstream: Upstream) -> AnswerColumn:
        path = self.job.options.evaluate.answer or upstream.default_answer("evaluate.answer")
        if path.partition(".")[0] not in upstream.schema.names:  # the user may know it by its name in the table
            path = path.removeprefix(self.job.options.output.prefix or "")
        return AnswerColumn(path, upstream.schema, "evaluate.answer")

    def _warn_of_unknown_labels(self, choices: Sequence[object]) -> Iterator[str]:
        """A warning if some rows' right answer is none of the choices."""
        known, rows = {None, *map(label, choices)}, 0
        examples: dict[str, None] = {}
        for gold in map(label, self._right_answers()):
            if gold not in known:
                rows += 1
                if len(examples) < SHOWN_VALUES:
                    examples[repr(str(gold)[:SHOWN_CHARACTERS])] = None
        if rows:
            yield (
                f"in {rows:,} of {self.job.dataset.rows:,} rows, {self._gold_column()!r} is none of classify.choices, "
                f"so they count as wrong whatever the model answers. It has values such as {', '.join(examples)}. "
                "Spell the choices as the column does, or add those that are missing."
            )

    def _stored(self) -> Iterator[tuple[object, bool | None, bool]]:
        """For each sample in the finished table: its answer, whether that is correct, and whether it failed."""
        layout, column = self.job.output.layout, self._answer_column(self.planned.upstream)
        names = [layout.prefix + name for name in dict.fromkeys([column.name, "correct", "error"])]
        for stored in self.job.record.folder.batches(layout.format, names):
            batch = stored.rename_columns([name.removeprefix(layout.prefix) for name in stored.schema.names])
            failed = batch["error"].is_valid().to_pylist()
            yield from zip(self._answers(column.of(batch)), batch["correct"].to_pylist(), failed, strict=True)

    def _right_answers(self) -> Iterator[object]:
        gold = self._gold_column()
        for chunk in self.job.dataset.chunks():
            yield from (row.get(gold) for row in chunk_cells(chunk.rows, chunk.originals, [gold]))
