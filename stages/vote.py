import json
import re
from collections import Counter, defaultdict
from operator import itemgetter

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.plan.job import Job
from pipeline.tables.columns import AnswerColumn, with_columns
from pipeline.tables.repeats import repeated
from pipeline.tasks.gold import label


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
        # What was made before the samples parted is the same for them all, and may be large.
        shared = {field.name for stage in self.before if stage.samples == 1 for field in stage.adds}
        self._shared = sorted(
            shared.intersection(schema.names) - {"row_index", "sample_index", "error", self._column.name}
        )
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        shared: dict[int, pa.RecordBatch] = {}
        waiting: dict[int, list[pa.RecordBatch]] = defaultdict(list)
        for batch in batches:
            whole, own = [], batch.drop_columns(self._shared)
            for at, row in enumerate(batch["row_index"].to_pylist()):
                if row not in shared:
                    shared[row] = batch.select(self._shared).slice(at, 1)
                waiting[row].append(own.slice(at, 1))
                if len(waiting[row]) == self.samples:
                    whole.append((row, shared.pop(row), waiting.pop(row)))
            yield from self._voted(sorted(whole, key=itemgetter(0)), batch.schema) if whole else [batch[:0]]

    def _voted(self, whole: list[tuple[int, pa.RecordBatch, list[pa.RecordBatch]]], arriving: pa.Schema) -> Batches:
        """`whole` has each row's index, its shared columns, and its samples' own."""
        counted = self._counted(pa.concat_batches([sample for _, _, samples in whole for sample in samples]))
        schema = pa.schema([*arriving, *self.adds])
        for start, shared in repeated(pa.concat_batches([row for _, row, _ in whole]), self.samples):
            own = counted.slice(start, len(shared))
            columns = [shared[name] if name in self._shared else own[name] for name in schema.names]
            yield pa.RecordBatch.from_arrays(columns, schema=schema)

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
