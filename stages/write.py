from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from pipeline.dag.stage import Batches, Stage
from pipeline.errors import BrokenRun
from pipeline.tables.columns import ResultLayout
from pipeline.tables.writer import ResultWriter

FIRST_ROWS = 100


class Write(Stage):
    """Journals finished rows, and puts each finished window back in input order as one part of the result table."""

    needs = ("row", "row_index", "sample_index", "error", "window", "window_rows", "resumed")
    writes_result = True

    def plan(self, schema: pa.Schema) -> pa.Schema:
        schema = super().plan(schema)
        self._layout = self.job.layout = ResultLayout(schema, self.job.options.output, self.job.options.sampling.n)
        self._first_rows_failed = 0
        return schema

    def run(self, batches: Batches) -> Batches:
        job, record = self.job, self.job.record
        with closing(ResultWriter(record, self._layout, job.options.sampling.n)) as writer:
            for batch in batches:
                new = batch.filter(pc.invert(batch["resumed"]))
                job.metrics.count(new)
                writer.add(batch)
                self._give_up_if_hopeless(new)
                yield batch
        if writer.rows_in_parts != job.dataset.rows:
            raise BrokenRun(f"{job.metrics.rows} of {job.dataset.rows} rows came through whole. A stage lost some.")
        if not job.dataset.rows:
            record.add_part(0, self._layout.schema.empty_table(), 0)

    def _give_up_if_hopeless(self, batch: pa.RecordBatch) -> None:
        job = self.job
        failed = batch["error"].filter(pc.less(batch["row_index"], FIRST_ROWS)).drop_null()
        self._first_rows_failed += len(failed)
        if self._first_rows_failed == FIRST_ROWS * job.options.sampling.n and job.dataset.rows > FIRST_ROWS:
            job.record.give_up(all_failed=job.metrics.rows == job.metrics.rows_failed)
            raise BrokenRun(f"The first {FIRST_ROWS} rows all failed. One of them says: {failed[0]}")
