import time

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.media.item import from_cell
from pipeline.tables.columns import scratch, with_columns

ROWS_AT_ONCE = 256
MEDIA_ROWS_AT_ONCE = 16  # a long recording is hundreds of requests


class Prefill(Stage):
    """Hands prompts to the engine, and passes on a handle to each."""

    needs = ("input_ids", "error")
    adds = (scratch("handle", pa.int64()),)
    buffer = 0  # one loop with decode, so that a step can mix both kinds of work
    runs_model = True

    def run(self, batches: Batches) -> Batches:
        start_up = time.perf_counter()
        engine = self.job.engine()  # the stages before this one are already at work
        self.job.metrics.stage_seconds[self.name] -= time.perf_counter() - start_up
        self.job.metrics.prefill_stage = self.name
        rows_at_once = MEDIA_ROWS_AT_ONCE if self.job.loader else ROWS_AT_ONCE
        for window in batches:
            for start in range(0, len(window), rows_at_once):
                batch = window.slice(start, rows_at_once)
                media = batch["media"].to_pylist() if "media" in batch.schema.names else [[]] * len(batch)
                handles = [
                    None if error else engine.submit(ids.values.to_numpy().tolist(), from_cell(items))
                    for ids, items, error in zip(batch["input_ids"], media, batch["error"].to_pylist(), strict=True)
                ]
                yield with_columns(batch, self.adds, {"handle": handles})
