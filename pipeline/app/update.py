"""The end of an update: makes the new table from the dataset's rows and the stored answers."""

import logging
import time
from collections.abc import Iterator

import numpy as np
import pyarrow as pa

from pipeline.dag.stage import Operator, Stage
from pipeline.errors import BrokenRun
from pipeline.plan.job import Job
from pipeline.results.folder import UPDATE_JOURNAL
from pipeline.results.update.state import Update
from pipeline.results.window_cutter import WindowCutter
from pipeline.tables.columns import input_fields
from pipeline.tables.repeats import repeated


def rewrite_table(job: Job, update: Update, operators: list[Operator]) -> None:
    """Write the updated table. Every row must already have an answer."""
    metrics, start = job.metrics, time.perf_counter()
    if metrics.ready_at is None:
        metrics.mark_ready([], [])
    stages = {operator.name: operator.stage for operator in operators}
    _rewrite(job, update, stages[job.plan.repeated.name] if job.plan.repeated else None)
    if metrics.ended_at:  # a cluster's run has stopped the clock
        metrics.ended_at += time.perf_counter() - start
    if update.spare_rows:
        logging.getLogger("prefold").warning(
            f"Warning: the dataset lacks most of the rows that had an answer ({update.spare_rows:,}). In case that is "
            f"a mistake, their answers stay in {job.record.folder.url}/{UPDATE_JOURNAL}, for the next update. "
            "If it is not, you can delete that folder."
        )


def _rewrite(job: Job, update: Update, last_stage: Stage | None) -> None:
    """Write the parts. `last_stage` runs on every row again, since the cells that it reads may have changed."""
    record, layout, end = job.record, job.output.layout, 0
    update.copy_table(job.options.prefix_match.window_size)
    record.clear_for_update()
    index = update.store.index()
    for number, rows in enumerate(_windows(job)):
        start, end = end, end + len(rows)
        answers = update.store.answers(update.hashes[start:end], index)
        if answers is None:
            raise BrokenRun(
                f"Some answers in {record.folder.url} were removed or damaged meanwhile. Run the job again."
            )
        places = np.repeat(np.arange(start, end), layout.samples)
        answers = answers.set_column(0, layout.answer_schema.field("row_index"), pa.array(places))
        samples = [batch for piece in rows.to_batches() for _, batch in repeated(piece, layout.samples)]
        if last_stage:
            answers = _run_again(last_stage, samples, answers)
        record.add_part(number, layout.arrange(pa.chunked_array([batch["row"] for batch in samples]), answers), end)
    if not end:
        record.add_part(0, layout.schema.empty_table(), 0)


def _windows(job: Job) -> Iterator[pa.Table]:
    """The dataset's rows, as many at a time as make a part."""
    cutter = WindowCutter([], job.options.prefix_match.window_size, job.dataset.rows)
    schema, held = pa.schema(input_fields(job.dataset.schema)), list[pa.RecordBatch]()
    for chunk in job.dataset.chunks():
        batch, start = pa.record_batch([chunk.rows, chunk.originals or [None] * len(chunk.rows)], schema=schema), 0
        for end, (_, window_rows) in enumerate(cutter.place(len(batch), job.row_bytes(chunk)), 1):
            if window_rows:
                yield pa.Table.from_batches([*held, batch[start:end]])
                held, start = [], end
        if start < len(batch):
            held.append(batch[start:])


def _run_again(stage: Stage, samples: list[pa.RecordBatch], answers: pa.Table) -> pa.Table:
    table = pa.Table.from_batches(samples)
    for field in answers.schema:
        if field not in stage.planned.plan.adds:
            table = table.append_column(field, answers[field.name])
    return pa.Table.from_batches(stage.run(iter(table.to_batches()))).select(answers.schema.names)
