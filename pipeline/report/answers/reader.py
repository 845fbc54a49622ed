"""Reads a result's answers, with their right answers and their confidence, a batch at a time."""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.errors import BrokenRun, first_line
from pipeline.prompts.columns.names import find_column
from pipeline.results.folder import ResultFolder
from pipeline.results.rows_so_far import rows_so_far, table_format, table_prefix
from pipeline.tables.columns import python_values
from pipeline.tasks.evaluation import NUMERIC_ANSWERS, AnswerPattern

BATCH_ROWS = 4096
MAX_INPUTS = 3
LENGTH_COLUMNS = ("num_generated_tokens", "prompt_truncated")
NOT_ANSWERS = (*NUMERIC_ANSWERS, "num_input_tokens")  # nothing to count or to read


class Columns(NamedTuple):
    """The parts that a table's columns play. One that the table lacks is None."""

    answer: str | None
    fields: list[str]  # the path to the answer inside its column
    is_json: bool
    gold: str | None
    confidence: str | None
    inputs: list[str]  # the input columns that the prompts read
    steps: list[str]  # the choices of other model steps, and the place of a choice in its row's own list
    finish_reasons: list[str]


class Sample(NamedTuple):
    """One row of the result table."""

    row: int
    answer: Any  # as it is compared
    written: Any  # before `evaluate.pattern` was applied
    gold: Any
    gold_cell: Any  # which differs if it gives the right choice by its position or letter
    correct: bool | None
    error: str | None
    confidence: float | None


class AnswerReader:
    """Works from the folder alone, since a job's dataset and model may be gone. `job` is its job.json."""

    def __init__(self, folder: ResultFolder, job: dict[str, Any]) -> None:
        self._folder, self._job = folder, job
        self.prefix = table_prefix(job)
        self.evaluate: dict[str, Any] = job["config"]["evaluate"]
        self.has_fixed_length: bool = job["config"]["sampling"]["ignore_eos"]  # every answer is cut, on purpose
        pattern = self.evaluate.get("pattern")
        self._pattern = AnswerPattern(pattern, "evaluate.pattern") if pattern else None
        self.columns = Columns(None, [], False, None, None, [], [], [])  # known from the first batch on

    @property
    def choices(self) -> list[Any]:
        """The labels that the answer was picked from, if it was."""
        name, facts = (self.columns.answer or "").removeprefix(self.prefix), self._job["identity"]
        lists = {key: facts[key] for key in facts if key.partition(" of ")[0] == "classify.choices"}
        if not lists or not name.endswith("choice"):
            return []
        first = next(iter(lists.values()))  # for a step with no prefix, and for a cascade
        return self._compared(lists.get(f"classify.choices of {name.removesuffix('_choice')}", first))

    @property
    def has_choices_by_row(self) -> bool:
        """Whether each row has its own choices. The baseline is then the commonest position or letter."""
        return f"{self.columns.answer}_index" in self.columns.steps

    def batches(self) -> Iterator[pa.RecordBatch]:
        """The rows so far, in input order."""
        if self._job["status"] != "complete":
            for table in rows_so_far(self._folder):
                self.columns = self._find_columns(table.schema)
                yield from table.to_batches(BATCH_ROWS)
            return
        format = table_format(self._job)
        if sum(self._folder.numbered(f"data.{format}").values()) != self._job["data_bytes"]:
            raise BrokenRun("A part of its table is missing or has been changed. Run the job again to repair it.")
        try:
            if first := next(self._folder.batches(format), None):
                self.columns = self._find_columns(first.schema)
                yield from self._folder.batches(format, self._needed(first.schema))
        except pa.ArrowException as error:
            raise BrokenRun(f"Its table is damaged ({first_line(error)}). Run the job again to repair it.") from None

    def samples(self, batch: pa.RecordBatch) -> list[Sample]:
        columns, nulls = self.columns, [None] * len(batch)
        written = python_values(self._answers(batch)) if columns.answer else nulls
        golds = python_values(batch[columns.gold]) if columns.gold else nulls
        values = (
            self.added(batch, "row_index"),
            self._compared(written),
            written,
            [meant or gold for meant, gold in zip(self.added(batch, "right_choice"), golds, strict=True)],
            golds,
            self.added(batch, "correct") if self.evaluate["gold"] else nulls,
            self.added(batch, "error"),
            _confidences(batch[columns.confidence], columns.confidence) if columns.confidence else nulls,
        )
        return list(map(Sample._make, zip(*values, strict=True)))

    def knows_gold(self, sample: Sample) -> bool:
        """Whether a sample counts in the accuracy, and has its right answer. An old journal lacks those."""
        return bool(self.columns.gold and sample.correct is not None and (sample.gold is not None or sample.error))

    def added(self, batch: pa.RecordBatch, name: str) -> list[Any]:
        """The values of a column that the job adds, or nulls if it has none of that name."""
        names = self._added_names(batch.schema)
        return python_values(batch[self.prefix + name]) if self.prefix + name in names else [None] * len(batch)

    def _answers(self, batch: pa.RecordBatch) -> pa.Array:
        column = batch[self.columns.answer]
        return pc.struct_field(column, self.columns.fields) if self.columns.fields else column

    def _compared(self, values: list[Any]) -> list[Any]:
        return list(map(self._pattern.find, values)) if self._pattern else values

    def _added_names(self, schema: pa.Schema) -> list[str]:
        """The input's columns come first, and may have any names."""
        return list(schema.names[schema.names.index(f"{self.prefix}row_index") :])

    def _find_columns(self, schema: pa.Schema) -> Columns:
        added = self._added_names(schema)
        inputs = [name for name in schema.names if name not in added]
        answer, *fields = (self.evaluate["answer"] or self._job.get("answer") or self._last_answer(added)).split(".")
        answer = self.prefix + answer if self.prefix + answer in added else answer
        has_answer = answer in added and not answer.endswith(NOT_ANSWERS)
        gold = find_column(self.evaluate["gold"], inputs) if self.evaluate["gold"] else None
        right_choice = f"{self.prefix}right_choice"
        if not gold and right_choice in added:  # output.keep has left the column out
            gold = right_choice
        choices = [name for name in added if name.endswith(("choice", "choice_index"))]
        stem = re.sub("(generated_text|parsed)$", "", answer)
        measures = [f"{answer}_probability", f"{answer}_share", f"{answer}_logprobs", f"{stem}logprobs"]
        return Columns(
            answer=answer if has_answer else None,
            fields=fields,
            is_json=f"{stem}parsed" in added and not fields and not self._pattern,
            gold=gold,
            confidence=next((name for name in measures if has_answer and name in added), None),
            inputs=self._prompt_columns([name for name in inputs if name != gold]),
            steps=[name for name in choices if name not in (answer, right_choice)],
            finish_reasons=[name for name in added if name.endswith("finish_reason")],
        )

    def _last_answer(self, added: list[str]) -> str:
        """The answer's column, for a job.json of the first release, which does not name it."""
        nodes = self._job["config"]["dag"]
        own_column = {name for name, node in nodes.items() if node["_target_"].endswith((".Vote", ".Coalesce"))}
        for name in (name.removeprefix(self.prefix) for name in reversed(added)):
            if name in own_column or name.endswith(("choice", "parsed", "generated_text")):
                return name
        return ""

    def _prompt_columns(self, inputs: list[str]) -> list[str]:
        facts = self._job["identity"]
        named = {value for key, value in facts.items() if key.startswith("prompt column")}
        templates = " ".join(str(value) for key, value in facts.items() if key.startswith("prompt.template"))
        code = " ".join(re.findall(r"\{[{%](.*?)[}%]\}", templates, re.DOTALL))
        read = [name for name in inputs if name in named or re.search(rf"(?i)(?<!\w){re.escape(name)}(?!\w)", code)]
        return (read or inputs)[:MAX_INPUTS]

    def _needed(self, schema: pa.Schema) -> list[str]:
        columns = self.columns
        own = ["row_index", "sample_index", "error", "correct", "right_choice", *LENGTH_COLUMNS]
        names = {columns.answer, columns.gold, columns.confidence, *(self.prefix + name for name in own)}
        names.update(columns.inputs, columns.steps, columns.finish_reasons)
        return [name for name in schema.names if name in names]


def _confidences(column: pa.Array, name: str) -> list[float | None]:
    values = column.to_pylist()
    if name.endswith("choice_logprobs"):  # the best choice's share, in a table with no choice_probability
        return [_best_share(scores) if scores else None for scores in values]
    if name.endswith("logprobs"):  # the mean over its tokens, so that a long answer is not doubtful for its length
        return [math.exp(sum(filter(None, scores)) / len(scores)) if scores else None for scores in values]
    return list(values)


def _best_share(scores: list[float]) -> float:
    best = max(scores)
    return 1 / sum(math.exp(score - best) for score in scores)
