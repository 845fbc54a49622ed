"""Everything that the report knows of one job's answers, gathered in one pass over its table."""

import json
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from pipeline.report.answers.confusion import MAX_LABELS, Confusion
from pipeline.report.answers.coverage import Coverage, has_confidence
from pipeline.report.answers.examples import Examples
from pipeline.report.answers.reader import AnswerReader, Sample
from pipeline.report.answers.tally import NO_ANSWER, Tally
from pipeline.results.folder import ResultFolder
from pipeline.tasks.evaluation import label, wilson_interval

MAX_FIELDS = 30
MAX_PAIRS = 2 * MAX_LABELS**2


@dataclass
class Field:
    """One field of JSON answers."""

    given: Tally = field(default_factory=Tally)
    judged: int = 0
    right: int = 0


class Analysis:
    """Counts are of samples, as in the metrics. Memory grows only with `row_scores`, by a few bytes a row."""

    def __init__(self, folder: ResultFolder, job: dict[str, Any]) -> None:
        self.reader = AnswerReader(folder, job)
        self.rows = self.samples = self.judged = self.right = self.failed = self.cut = self.truncated = 0
        self.given, self.gold = Tally(), Tally()
        self.steps = defaultdict[str, Tally](Tally)
        self.fields = defaultdict[str, Field](Field)
        self.lengths = Counter[int]()
        self.coverage = Coverage()
        self.first = Examples(lambda _: 0)
        self.failures = Examples(lambda _: 0)
        self.wrong = Examples(lambda sample: -(sample.confidence or 0))
        self.least_certain = Examples(lambda sample: sample.confidence or 0)
        self._pairs: Counter[tuple[str, str]] | None = Counter()  # of right and given answers, unless too many
        self._by_row = np.zeros((2, 0), np.float32)  # its samples that were judged, and that are right

    def read(self) -> "Analysis":
        for batch in self.reader.batches():
            samples = self.reader.samples(batch)
            self._count_answers(samples)
            self._count_outcomes(batch, samples)
            self._keep_examples(batch, samples)
            self.coverage.add(samples)
        return self

    @property
    def accuracy(self) -> float | None:
        return self.right / self.judged if self.judged else None

    @property
    def rows_judged(self) -> int:
        return int(np.count_nonzero(self._by_row[0]))

    def interval(self, right: int, judged: int) -> tuple[float, float]:
        """The 95% interval of an accuracy. It goes by rows, since a row's samples are not independent."""
        return wilson_interval(right / judged, judged * self.rows / self.samples)

    @property
    def baseline(self) -> tuple[str, float] | None:
        """The commonest right answer, and the accuracy of always giving it."""
        for key, count in self.gold.counts.most_common(2):
            if key != NO_ANSWER:
                return self.gold.name(key), count / self.gold.total
        return None

    @property
    def row_scores(self) -> NDArray[np.float32]:
        """For each row of the dataset, the share of its samples that are right. NaN if it has not been judged."""
        judged, right = self._by_row
        return np.divide(right, judged, out=np.full_like(right, np.nan), where=judged > 0)

    @cached_property
    def confusion(self) -> Confusion | None:
        """None unless the right answers are labels: a list of choices, or few values that come again and again."""
        choices, distinct = self.reader.choices, len(self.gold.counts)
        are_labels = (choices or 2 * distinct <= self.rows) and not self.reader.has_choices_by_row
        if not (self._pairs and are_labels and self.gold.is_exact and self.baseline):
            return None
        for choice in choices:
            self.gold.add(choice, 0)
        return Confusion(self._pairs, self.gold) if len(self.gold.counts) <= MAX_LABELS else None

    def _count_answers(self, samples: list[Sample]) -> None:
        by_row = self.reader.has_choices_by_row
        for sample in samples:
            given = NO_ANSWER if sample.error else self.given.add(sample.answer)
            if self.reader.knows_gold(sample):
                right = self.gold.add(sample.gold_cell if by_row else sample.gold)
                if self._pairs is not None:
                    self._pairs[right, _as_judged(given, right, bool(sample.correct))] += 1
            if self.reader.columns.is_json:
                self._count_fields(sample)
        if self._pairs and len(self._pairs) > MAX_PAIRS:
            self._pairs = None

    def _count_fields(self, sample: Sample) -> None:
        answer, gold = {} if sample.error else _fields_of(sample.answer), _fields_of(sample.gold)
        for name in answer | gold:
            if name in self.fields or len(self.fields) < MAX_FIELDS:
                counts = self.fields[name]
                if not sample.error:
                    counts.given.add(answer.get(name))
                if gold:
                    counts.judged += 1
                    counts.right += not sample.error and label(answer.get(name)) == label(gold.get(name))

    def _count_outcomes(self, batch: pa.RecordBatch, samples: list[Sample]) -> None:
        reader = self.reader
        self.samples += len(samples)
        self.rows += reader.added(batch, "sample_index").count(0)
        self.failed += sum(sample.error is not None for sample in samples)
        self.truncated += reader.added(batch, "prompt_truncated").count(True)
        reasons = zip(*(batch[name].to_pylist() for name in reader.columns.finish_reasons), strict=True)
        self.cut += sum("length" in own for own in reasons)
        self.lengths.update(length for length in reader.added(batch, "num_generated_tokens") if length is not None)
        for name in reader.columns.steps:
            for choice, count in Counter(batch[name].drop_null().to_pylist()).items():
                self.steps[name].add(choice, count)

        judged = [sample.row for sample in samples if sample.correct is not None]
        right = [sample.row for sample in samples if sample.correct]
        self.judged, self.right = self.judged + len(judged), self.right + len(right)
        if (missing := max(judged, default=-1) + 1 - self._by_row.shape[1]) > 0:
            self._by_row = np.pad(self._by_row, ((0, 0), (0, max(missing, self._by_row.shape[1] // 4))))
        for counts, rows in zip(self._by_row, (judged, right), strict=True):
            np.add.at(counts, np.array(rows, np.int64), 1)

    def _keep_examples(self, batch: pa.RecordBatch, samples: list[Sample]) -> None:
        inputs, placed = self.reader.columns.inputs, list(enumerate(samples))
        answered = [(place, sample) for place, sample in placed if not sample.error]
        self.first.add(batch, inputs, answered if self.first.has_room else ())
        self.failures.add(batch, inputs, ((place, sample) for place, sample in placed if sample.error))
        self.wrong.add(batch, inputs, ((place, sample) for place, sample in answered if sample.correct is False))
        self.least_certain.add(batch, inputs, ((place, sample) for place, sample in answered if has_confidence(sample)))


def _as_judged(given: str, right: str, is_correct: bool) -> str:
    """The key to count an answer under. The stored `correct` wins, since an earlier release matched more strictly."""
    if is_correct:
        return right
    return f"{given} " if given == right != NO_ANSWER else given  # no label ends in a space


def _fields_of(value: object) -> dict[str, Any]:
    """The fields of a struct or of a JSON object. Their names match without regard to case, as for accuracy."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    return {str(name).casefold(): item for name, item in value.items()} if isinstance(value, dict) else {}
