import json
import re
from collections import Counter, defaultdict

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.answers.gold import label
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.job import Job
from pipeline.tables.columns import AnswerColumn, with_columns


class Vote(Stage):
    """Gives each sample its row's most common answer, and the share of the row's samples that gave it.

    With `pattern`, an answer is that regex's last match, or the match's first group. A tie goes to the earlier sample.
    """

    def __init__(self, job: Job, name: str, column: str | None = None, pattern: str | None = None) -> None:
        super().__init__(job, name)
        self.adds = [pa.field(name, pa.string()), pa.field(f"{name}_share", pa.float32())]
        self._path = column
        try:
            self._pattern = None if pattern is None else re.compile(str(pattern))
        except re.error as error:
            raise Refusal(f"dag.{name}.pattern is not a regex: {error}.") from None

    def plan(self, schema: pa.Schema) -> pa.Schema:
        if self.samples == 1:
            raise Refusal(f"The node {self.name!r} needs several samples to count. Set sampling.n.")
        option = f"dag.{self.name}.column"
        self._column = AnswerColumn(self._path or self.usual_answer(option), schema, option)
        self.answer = self.name
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        waiting: dict[int, list[pa.RecordBatch]] = defaultdict(list)
        for batch in batches:
            whole = []
            for at, row in enumerate(batch["row_index"].to_pylist()):
                waiting[row].append(batch.slice(at, 1))
                if len(waiting[row]) == self.samples:
                    whole += waiting.pop(row)
            yield self._counted(pa.concat_batches(whole)) if whole else batch[:0]

    def _counted(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        batch = batch.sort_by([("row_index", "ascending"), ("sample_index", "ascending")])
        sound = pc.is_null(batch["error"]).to_pylist()
        answers = [self._answer(each) if ok else None for each, ok in zip(self._column.of(batch), sound, strict=True)]
        votes, shares = [], []
        for start in range(0, len(batch), self.samples):
            given = [each for each in answers[start : start + self.samples] if label(each) is not None]
            winner, count = next(iter(Counter(map(label, given)).most_common(1)), (None, 0))
            votes += [next((each for each in given if label(each) == winner), None)] * self.samples
            shares += [count / self.samples if count else None] * self.samples
        return with_columns(batch, self.adds, {self.adds[0].name: votes, self.adds[1].name: shares})

    def _answer(self, value: object) -> str | None:
        if value is None:
            return None
        text = json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list | bool) else str(value).strip()
        if not self._pattern:
            return text
        matches = list(self._pattern.finditer(text))
        return matches[-1][min(self._pattern.groups, 1)] if matches else None
