"""The node that writes the result table, which every DAG ends with."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from pipeline.core.options import EvaluateOptions
from pipeline.dag.graph import Graph, Node, is_a
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import BrokenRun, Refusal
from pipeline.openai.responses import ResponseWriter
from pipeline.plan.job import Job
from pipeline.plan.plan import Output, StagePlan, Upstream
from pipeline.results.update.state import Update
from pipeline.results.update.writer import UpdateWriter
from pipeline.results.writer import ResultWriter
from pipeline.tables.columns import ResultLayout
from pipeline.tables.pieces import NESTED, PiecesLayout
from stages.evaluate import Evaluate
from stages.gather import GatherForTable, gets_pieces

FIRST_ROWS = 100  # if these all fail, the job gives up


class Write(Stage):
    """Journals finished rows, and puts each finished window back in input order as one part of the result table."""

    needs = ("row", "row_index", "sample_index", "error", "window", "window_rows", "resumed")
    writes_result = True

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """Insert an evaluate node and a gather node before this one, if the job needs them and the DAG lacks them."""
        missing: dict[str, type[Stage]] = {}
        if job.options.evaluate != EvaluateOptions() and not any(is_a(other, Evaluate) for other in graph.before(node)):
            missing["evaluate"] = Evaluate
        if gets_pieces(node, graph):
            missing["gather"] = GatherForTable
        added, inputs = [], node.inputs
        for name, stage in missing.items():
            added.append(Node(f"{node.name}.{name}", stage, inputs, {}))
            inputs = (added[-1].name,)
        return [*added, replace(node, inputs=inputs)]

    def plan(self, upstream: Upstream) -> StagePlan:
        options, answers = self.job.options.output, upstream.last_answers()
        split = upstream.inputs[0].upstream.split if NESTED in upstream.schema.names else None
        if split and split.plan.split:
            layout: ResultLayout = PiecesLayout(upstream.schema, options, split.plan.split.column)
        else:
            layout = ResultLayout(upstream.schema, options, upstream.samples)
        responses = None
        if options.format == "openai":
            task = answers[-1].task if answers and len(upstream.tasks()) == 1 else None
            if split or not task or not task.spec.openai_body:
                raise Refusal(
                    "output.format=openai holds one model step's completions or embeddings, and has no place for this "
                    "DAG's answers. Use dag=generate or dag=embed, or another output.format."
                )
            responses = ResponseWriter(task, layout)
        return StagePlan(output=Output(layout, answers[-1].answer if answers else None, responses))

    def cells_read(self, upstream: Upstream) -> Sequence[str]:
        return ()  # it only copies them

    def run(self, batches: Batches) -> Batches:
        update = self.job.record.update
        return self._write_update(batches, update) if update else self._write_table(batches)

    def _write_update(self, batches: Batches, update: Update) -> Batches:
        """Store the rows that an update has computed. `rewrite_table` makes the table afterwards."""
        has_failed = np.zeros(self.job.dataset.rows, bool)
        with closing(UpdateWriter(update, self.job.output.layout)) as writer:
            for batch in batches:
                self._count(batch, has_failed)
                writer.add(batch)
                yield batch
        if lost := np.count_nonzero(writer.is_missing):
            raise BrokenRun(f"{lost} rows did not come through whole. A stage lost some.")

    def _write_table(self, batches: Batches) -> Batches:
        job, record, layout = self.job, self.job.record, self.job.output.layout
        has_failed = np.zeros(job.dataset.rows, bool)  # a row's samples may come in several batches
        counts, early_failures = job.metrics.counts, 0
        with closing(ResultWriter(record, layout)) as writer:
            for batch in batches:
                new = batch.filter(pc.invert(batch["resumed"]))
                self._count(new, has_failed)
                writer.add(batch)
                errors = new["error"].filter(pc.less(new["row_index"], FIRST_ROWS)).drop_null()
                early_failures += len(errors)
                if early_failures == FIRST_ROWS * layout.samples and job.dataset.rows > FIRST_ROWS:
                    record.give_up(all_failed=counts["rows"] == counts["rows_failed"])
                    raise BrokenRun(f"The first {FIRST_ROWS} rows all failed. One of them says: {errors[0]}")
                yield batch
        if writer.rows_in_parts != job.dataset.rows:
            raise BrokenRun(f"{counts['rows']} of {job.dataset.rows} rows came through whole. A stage lost some.")
        if not job.dataset.rows:
            record.add_part(0, layout.schema.empty_table(), 0)

    def _count(self, batch: pa.RecordBatch, has_failed: NDArray[np.bool_]) -> None:
        failed = np.unique(batch["row_index"].filter(batch["error"].is_valid()).to_numpy())
        rows = np.count_nonzero(batch["sample_index"].to_numpy() == 0)
        self.job.metrics.add(rows=int(rows), rows_failed=int(np.count_nonzero(~has_failed[failed])))
        has_failed[failed] = True
