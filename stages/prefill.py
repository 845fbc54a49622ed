import pkgutil
import time
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pipeline.dag.graph import Graph, Node
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.media.item import from_cell
from pipeline.plan.job import Job
from pipeline.tables.columns import scratch, with_columns

ROWS_AT_ONCE = 256
MEDIA_ROWS_AT_ONCE = 16  # a long recording is hundreds of requests


class Prefill(Stage):
    """Hands prompts to the engine, and passes on a handle to each."""

    buffer = 0  # one loop with decode, so that a step can mix both kinds of work
    runs_model = True

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """A prompt of which nothing else is asked is scored."""
        readers = graph.readers(node)
        if not any(getattr(each.target, "takes_handles", False) for each in readers):
            submit = replace(node, name=f"{node.name}.submit")
            return [submit, Node(node.name, pkgutil.resolve_name("stages.score.Score"), (submit.name,), {})]
        if len(readers) > 1 or len(readers[0].inputs) > 1:
            raise Refusal(f"The node {node.name!r} must have one reader, which reads nothing else. Branch before it.")
        return [node]

    def plan(self, schema: pa.Schema) -> pa.Schema:
        self.needs = self.step.column("input_ids"), "error"
        self.adds = self.step.fields([scratch("handle", pa.int64())])
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        start_up, step = time.perf_counter(), self.step
        self.job.load_models()  # the stages before this one are already at work
        self.job.metrics.stage_seconds[self.name] -= time.perf_counter() - start_up
        rows_at_once = MEDIA_ROWS_AT_ONCE if step.has_media else ROWS_AT_ONCE
        for window in batches:
            for start in range(0, len(window), rows_at_once):
                batch = window.slice(start, rows_at_once)
                media = batch[step.column("media")].to_pylist() if step.has_media else [[]] * len(batch)
                folders = batch[step.column("adapter")].to_pylist() if step.adapters else [None] * len(batch)
                rows = zip(batch[self.needs[0]], media, folders, batch["error"].to_pylist(), strict=True)
                handles = [
                    self._submit(ids, items, folder) if ids.is_valid and not error else None
                    for ids, items, folder, error in rows
                ]
                yield with_columns(batch, self.adds, step.values({"handle": handles}))

    def _submit(self, ids: pa.Scalar, media: list[dict[str, Any]], folder: str | None) -> int:
        adapter = self.step.adapters.open(folder) if folder and self.step.adapters else None
        return self.step.host.engine.submit(ids.values.to_numpy().tolist(), from_cell(media), adapter)
