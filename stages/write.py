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
from pipeline.openai.bodies import Bodies
from pipeline.openai.responses import Kind, Responses
from pipeline.plan.job import Job
from pipeline.results.writer import ResultWriter
from pipeline.tables.columns import ResultLayout
from stages.decode import Decode
from stages.embed import Embed
from stages.evaluate import Evaluate
from stages.respond import AS_ROWS, Respond

FIRST_ROWS = 100


class Write(Stage):
    """Journals finished rows, and puts each finished window back in input order as one part of the result table."""

    needs = ("row", "row_index", "sample_index", "error", "window", "window_rows", "resumed")
    writes_result = True

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        if job.options.evaluate == EvaluateOptions() or any(is_a(each, Evaluate) for each in graph.before(node)):
            return [node]
        evaluate = Node(f"{node.name}.evaluate", Evaluate, node.inputs, {})
        return [evaluate, replace(node, inputs=(evaluate.name,))]

    def plan(self, schema: pa.Schema) -> pa.Schema:
        schema = super().plan(schema)
        self._layout = self.job.layout = ResultLayout(schema, self.job.options.output, self.samples)
        self._first_rows_failed = 0
        self.job.answer = self.answering[-1].answer if self.answering else None
        responding = [stage.step for stage in self.before if isinstance(stage, Respond)]
        if any(step.takes_requests and step not in responding for step in self.job.steps):
            raise Refusal(f"The dataset is request lines, and this DAG would ignore what they ask. {AS_ROWS}")
        if self.job.options.output.format == "openai":
            self._plan_lines()
        return schema

    def run(self, batches: Batches) -> Batches:
        job, record = self.job, self.job.record
        has_failed = np.zeros(job.dataset.rows, bool)  # a row's samples may come in several batches
        with closing(ResultWriter(record, self._layout, self.samples)) as writer:
            for batch in batches:
                new = batch.filter(pc.invert(batch["resumed"]))
                self._count(new, has_failed)
                writer.add(batch)
                self._give_up_if_hopeless(new)
                yield batch
        if writer.rows_in_parts != job.dataset.rows:
            raise BrokenRun(f"{job.metrics.rows} of {job.dataset.rows} rows came through whole. A stage lost some.")
        if not job.dataset.rows:
            record.add_part(0, self._layout.schema.empty_table(), 0)

    def _plan_lines(self) -> None:
        job, layout = self.job, self._layout
        stage = next((each for each in self.before if isinstance(each, Decode | Embed)), None)
        if not stage or len(job.steps) > 1 or job.answer not in (field.name for field in stage.adds):
            raise Refusal(
                "output.format=openai holds one model step's completions or embeddings, and has no place for this "
                "DAG's answers. Use dag=generate or dag=embed, or another output.format."
            )
        step = stage.step
        kind: Kind = "chat" if step.options.prompt.chat else "text"
        kind = "response" if isinstance(stage, Respond) else "embedding" if isinstance(stage, Embed) else kind
        responses = Responses(kind, Bodies(step.checkpoint), layout.answer_schema, layout.prefix, step.prefix)
        job.lines = lambda: responses.lines(job.record.folder.batches(layout.format, responses.columns), job.dataset)

    def _count(self, batch: pa.RecordBatch, has_failed: NDArray[np.bool_]) -> None:
        failed = np.unique(batch["row_index"].filter(batch["error"].is_valid()).to_numpy())
        rows = np.count_nonzero(batch["sample_index"].to_numpy() == 0)
        self.job.metrics.add(rows=int(rows), rows_failed=int(np.count_nonzero(~has_failed[failed])))
        has_failed[failed] = True

    def _give_up_if_hopeless(self, batch: pa.RecordBatch) -> None:
        job = self.job
        failed = batch["error"].filter(pc.less(batch["row_index"], FIRST_ROWS)).drop_null()
        self._first_rows_failed += len(failed)
        if self._first_rows_failed == FIRST_ROWS * self.samples and job.dataset.rows > FIRST_ROWS:
            job.record.give_up(all_failed=job.metrics.rows == job.metrics.rows_failed)
            raise BrokenRun(f"The first {FIRST_ROWS} rows all failed. One of them says: {failed[0]}")
