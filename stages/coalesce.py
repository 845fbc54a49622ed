import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.plan.job import Job
from pipeline.tables.columns import with_columns


class Coalesce(Stage):
    """Adds the first of `columns` that is not null, as when a step is skipped for some rows."""

    def __init__(self, job: Job, name: str, columns: list[str]) -> None:
        super().__init__(job, name)
        if not columns or not isinstance(columns, list):
            raise Refusal(f"dag.{name}.columns must be a list of columns.")
        self.needs, self.answer = list(map(str, columns)), name

    def plan(self, schema: pa.Schema) -> pa.Schema:
        types = {schema.field(name).type for name in self.needs if name in schema.names}
        if len(types) > 1:
            raise Refusal(f"dag.{self.name}.columns must be of one type.")
        self.adds = [pa.field(self.name, kind) for kind in types]
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        for batch in batches:
            yield with_columns(batch, self.adds, {self.name: pc.coalesce(*batch.select(self.needs).columns)})
