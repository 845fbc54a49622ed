"""The node that reads the dataset, which every DAG starts with."""

import os

import numpy as np
import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.inputs.keys import key_hashes
from pipeline.plan.job import Job
from pipeline.results.window_cutter import WindowCutter
from pipeline.tables.columns import input_fields, scratch_field

# Resumed rows get this error so that every stage skips them. `write` then puts their stored answers back.
RESUMED = "answered by an earlier run"


class Load(Stage):
    """Streams the rows that are not yet in the table, numbers them and divides them into windows."""

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        pa.array([0])  # pyarrow imports pandas on first use, which should not count as this stage's work
        self.adds = [
            *input_fields(job.dataset.schema),
            scratch_field("folder", pa.binary()),  # where relative media paths start; a name need not be UTF-8
            scratch_field("window", pa.int32()),
            scratch_field("window_rows", pa.int64()),  # null but on a window's last row
            scratch_field("resumed", pa.bool_()),
            scratch_field("noise_id", pa.uint64()),  # the row's place, or a hash of its `dataset.key`
            pa.field("row_index", pa.int64()),
            pa.field("sample_index", pa.int32()),
            pa.field("error", pa.string()),
        ]

    def run(self, batches: Batches) -> Batches:
        job, end, key = self.job, 0, self.job.dataset.key
        resume, update = (job.record.resume_state, job.record.update) if job.reads_folder else (None, None)
        rows = int(np.count_nonzero(update.is_missing)) if update else job.dataset.rows
        windows = WindowCutter(resume.spans if resume else [], job.options.prefix_match.window_size, rows)
        has_paths = any(task.config.loader or task.config.adapters for task in job.plan.tasks.values())
        for chunk in job.dataset.chunks():
            indices = np.arange(end, end := end + len(chunk.rows))
            if update and not update.is_missing[indices].any():
                yield pa.RecordBatch.from_pylist([], pa.schema(self.adds))  # lets the executor cancel
                continue
            noise_ids = key_hashes(chunk, key, int(indices[0])) if key else indices.astype(np.uint64)
            if update:
                missing = np.flatnonzero(update.is_missing[indices])
                chunk, indices, noise_ids = chunk.take(missing.tolist()), indices[missing], noise_ids[missing]
            numbers, sizes = zip(*windows.place(len(indices), job.row_bytes(chunk)), strict=True)
            resumed = resume.is_resumed(indices) if resume else np.zeros(len(indices), bool)
            errors = [error and f"{self.name}: {error}" for error in chunk.errors]
            errors = [RESUMED if done else error for done, error in zip(resumed.tolist(), errors, strict=True)]
            folders = pa.repeat(os.fsencode(job.dataset.folder_of(chunk) if has_paths else ""), len(indices))
            originals, sample_indices = chunk.originals or [None] * len(indices), np.zeros(len(indices), np.int32)
            scratch = [chunk.rows, originals, folders, numbers, sizes, resumed, noise_ids]
            batch = pa.record_batch([*scratch, indices, sample_indices, errors], schema=pa.schema(self.adds))
            yield batch.filter(batch["window"].is_valid()) if None in numbers else batch
