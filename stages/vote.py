"""The node that takes a majority vote among each row's samples."""

from collections import Counter, defaultdict

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.openai.requests import cannot_follow_lines
from pipeline.plan.job import Job
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.tables.columns import AnswerColumn, with_columns
from pipeline.tables.repeats import repeated
from pipeline.tasks.evaluation import AnswerPattern, label


class Vote(Stage):
    """Gives each sample its row's most common answer, and the share of the row's samples that gave it.

    With `pattern`, an answer is that regex's last match, or the match's first group. A tie goes to the earlier sample.
    """

    def __init__(self, job: Job, name: str, column: str | None = None, pattern: str | None = None) -> None:
        super().__init__(job, name)
        self.adds = [pa.field(name, pa.string()), pa.field(f"{name}_share", pa.float32())]
        self._path = column
        self._pattern = AnswerPattern(pattern, f"dag.{name}.pattern")

    def plan(self, upstream: Upstream) -> StagePlan:
        if any(task.config.input_kind == "request lines" for task in upstream.tasks().values()):
            raise cannot_follow_lines(self.name)
        if upstream.samples == 1:
            raise Refusal(f"The node {self.name!r} needs several samples to count. Set sampling.n.")
        self._answer_column(upstream)
        return StagePlan(tuple(self.adds), answer=self.name)

    def run(self, batches: Batches) -> Batches:
        upstream = self.planned.upstream
        column = self._answer_column(upstream)
        # Columns added before a row became several samples are the same in all, and may be large. One copy is kept.
        names = {field.name for stage in upstream.sources() if stage.samples == 1 for field in stage.plan.adds}
        shared_names = sorted(names - {"row_index", "sample_index", "error", column.name})
        shared: dict[int, pa.RecordBatch] = {}
        waiting: dict[int, list[pa.RecordBatch]] = defaultdict(list)
        for batch in batches:
            complete, own = [], batch.drop_columns(shared_names)
            for at, row in enumerate(batch["row_index"].to_pylist()):
                if row not in shared:
                    shared[row] = batch.select(shared_names).slice(at, 1)
                waiting[row].append(own.slice(at, 1))
                if len(waiting[row]) == upstream.samples:
                    complete.append((row, shared.pop(row), waiting.pop(row)))
            if not complete:
                yield batch[:0]
                continue
            complete.sort(key=lambda entry: entry[0])
            voted = self._with_votes(pa.concat_batches([part for *_, parts in complete for part in parts]), column)
            schema = pa.schema([*batch.schema, *self.adds])
            for start, common in repeated(pa.concat_batches([cells for _, cells, _ in complete]), upstream.samples):
                part = voted.slice(start, len(common))
                columns = [common[name] if name in shared_names else part[name] for name in schema.names]
                yield pa.RecordBatch.from_arrays(columns, schema=schema)

    def _answer_column(self, upstream: Upstream) -> AnswerColumn:
        option = f"dag.{self.name}.column"
        return AnswerColumn(self._path or upstream.default_answer(option), upstream.schema, option)

    def _with_votes(self, batch: pa.RecordBatch, column: AnswerColumn) -> pa.RecordBatch:
        """`batch` has all the samples of its rows. A sample with an error has no vote."""
        batch = batch.sort_by([("row_index", "ascending"), ("sample_index", "ascending")])
        pairs = zip(column.of(batch), batch["error"].is_valid().to_pylist(), strict=True)
        answers = [None if has_failed else self._pattern.find(value) for value, has_failed in pairs]
        votes, shares, samples = [], [], self.planned.samples
        for start in range(0, len(batch), samples):
            given = [answer for answer in answers[start : start + samples] if label(answer) is not None]
            winner, count = next(iter(Counter(map(label, given)).most_common(1)), (None, 0))
            votes += [next((answer for answer in given if label(answer) == winner), None)] * samples
            shares += [count / samples if count else None] * samples
        return with_columns(batch, self.adds, {self.adds[0].name: votes, self.adds[1].name: shares})
