"""The node that adds the first of its `columns` that is not null, as when a task is skipped for some rows."""

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.plan.job import Job
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.tables.columns import with_columns


class Coalesce(Stage):
    def __init__(self, job: Job, name: str, columns: list[str]) -> None:
        super().__init__(job, name)
        if not columns or not isinstance(columns, list):
            raise Refusal(f"dag.{name}.columns must be a list of columns.")
        self.needs = list(map(str, columns))

    def plan(self, upstream: Upstream) -> StagePlan:
        types = {upstream.schema.field(name).type for name in self.needs}
        if len(types) > 1:
            raise Refusal(f"dag.{self.name}.columns must be of one type.")
        return StagePlan((pa.field(self.name, types.pop()),), answer=self.name)

    def run(self, batches: Batches) -> Batches:
        adds = self.planned.plan.adds
        for batch in batches:
            yield with_columns(batch, adds, {self.name: pc.coalesce(*batch.select(self.needs).columns)})
