from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, suggestion
from pipeline.prompts.column_names import find_column
from pipeline.tables.columns import AnswerColumn, chunk_cells, with_columns
from pipeline.tasks.gold import is_correct, label, scores

SHOWN_VALUES, SHOWN_CHARACTERS = 5, 40


class Evaluate(Stage):
    """Compares each answer with `evaluate.gold`. The write node brings it in."""

    adds = (pa.field("correct", pa.bool_()),)

    def plan(self, schema: pa.Schema) -> pa.Schema:
        options, names = self.job.options.evaluate, self.job.dataset.schema.names
        if not options.gold:
            raise Refusal("Name the column of right answers with evaluate.gold.")
        if (gold := find_column(options.gold, names)) is None:
            raise Refusal(
                f"evaluate.gold={options.gold} is not a column.{suggestion(options.gold, names)} "
                f"The columns are: {', '.join(names)}."
            )
        self._gold = gold
        self._answer = AnswerColumn(self._answer_path(schema), schema, "evaluate.answer")
        if not options.answer and self._answer.name.endswith(("embedding", "perplexity")):
            raise Refusal(
                f"evaluate.gold cannot be compared with {self._answer.name}. Name a column in evaluate.answer."
            )
        first = next((each for each in islice(self._right_answers(), 100) if label(each)), "{")
        if pa.types.is_struct(kind := self._answer.type) and not str(label(first)).startswith("{"):
            raise Refusal(
                f"{gold!r} holds single values, and the answer has several fields. "
                f"Name one, as in evaluate.answer={self._answer.path}.{kind.field(0).name}."
            )
        for step in self.job.steps:
            if step.choices and step.column("choice") == self._answer.name:
                self._check_among(step.choices)
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        for batch in batches:
            rows = chunk_cells(batch["row"], batch["row_json"].to_pylist(), [self._gold])
            samples = zip(self._answer.of(batch), rows, batch["error"].to_pylist(), strict=True)
            correct = [is_correct(answer, row.get(self._gold), bool(error)) for answer, row, error in samples]
            yield with_columns(batch, self.adds, {"correct": correct})

    def summary(self) -> dict[str, Any]:
        """From the finished table, since it also holds the rows of earlier runs."""
        samples = zip(self._stored(), self._right_answers(), strict=True)
        return scores((answer, gold, correct, failed) for (answer, correct, failed), gold in samples)

    def _check_among(self, choices: Sequence[str]) -> None:
        """A row whose right answer is no choice is wrong whatever the model says."""
        known, rows = {None, *map(label, choices)}, 0
        examples: dict[str, None] = {}
        for gold in map(label, islice(self._right_answers(), 0, None, self.samples)):
            if gold not in known:
                rows += 1
                if len(examples) < SHOWN_VALUES:
                    examples[repr(str(gold)[:SHOWN_CHARACTERS])] = None
        if rows:
            self.job.warnings.append(
                f"in {rows:,} of {self.job.dataset.rows:,} rows, {self._gold!r} is none of classify.choices, so they "
                f"count as wrong whatever the model answers. It has values such as {', '.join(examples)}. "
                "Spell the choices as the column does, or add those that are missing."
            )

    def _answer_path(self, schema: pa.Schema) -> str:
        """The user may know a column by its name in the table."""
        path = self.job.options.evaluate.answer or self.usual_answer("evaluate.answer")
        return (
            path if path.partition(".")[0] in schema.names else path.removeprefix(self.job.options.output.prefix or "")
        )

    def _stored(self) -> Iterator[tuple[object, bool | None, bool]]:
        layout, names = self.job.layout, list(dict.fromkeys([self._answer.name, "correct", "error"]))
        for stored in self.job.record.folder.batches(layout.format, [layout.prefix + name for name in names]):
            batch = stored.rename_columns([name.removeprefix(layout.prefix) for name in stored.schema.names])
            failed = batch["error"].is_valid().to_pylist()
            yield from zip(self._answer.of(batch), batch["correct"].to_pylist(), failed, strict=True)

    def _right_answers(self) -> Iterator[object]:
        for chunk in self.job.dataset.chunks():
            for row in chunk_cells(chunk.rows, chunk.originals, [self._gold]):
                yield from [row.get(self._gold)] * self.samples
