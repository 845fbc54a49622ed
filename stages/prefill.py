import time

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.tables.columns import scratch, with_columns

ROWS_AT_ONCE = 256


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
        for window in batches:
            for start in range(0, len(window), ROWS_AT_ONCE):
                batch = window.slice(start, ROWS_AT_ONCE)
                rows = zip(batch["input_ids"], batch["error"].to_pylist(), strict=True)
                handles = [None if error else engine.submit(ids.values.to_numpy().tolist()) for ids, error in rows]
                yield with_columns(batch, self.adds, {"handle": handles})
