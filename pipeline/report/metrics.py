import time
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from pipeline import machine
from pipeline.backends.protocol import Backend
from pipeline.engine.engine import Engine


@dataclass
class Metrics:
    """The running totals that become `metrics.json`. Each has one writer, so none needs a lock."""

    started_at: float
    ready_at: float | None = None
    engine: Engine | None = None

    rows: int = 0
    rows_failed: int = 0
    rows_resumed: int = 0  # among `rows`. Tokens are counted only for the others
    input_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    media_items: int = 0
    prefill_tokens_optimal: int = 0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    prefill_stage: str | None = None

    def model_is_ready(self, engine: Engine) -> None:
        self.ready_at, self.engine = time.perf_counter(), engine

    def credit_prefill(self, stepped_by: str) -> None:
        """One stage drives every step, prompts included. Give the prompts' share to the stage that submitted them."""
        if self.engine and self.prefill_stage:
            embedder = self.engine.scheduler.embedder
            seconds = self.engine.prefill_seconds + (embedder.seconds if embedder else 0)
            self.stage_seconds[stepped_by] -= seconds
            self.stage_seconds[self.prefill_stage] += seconds

    def count(self, finished: pa.RecordBatch) -> None:
        def total(batch: pa.RecordBatch, column: str) -> int:
            return (pc.sum(batch[column]).as_py() or 0) if column in batch.schema.names else 0

        first_samples = finished.filter(pc.equal(finished["sample_index"], 0))
        self.rows += len(first_samples)
        self.rows_failed += len(pc.unique(finished["row_index"].filter(pc.is_valid(finished["error"]))))
        self.input_tokens += total(first_samples, "num_input_tokens")
        self.cached_tokens += total(first_samples, "num_cached_tokens")
        self.generated_tokens += total(finished, "num_generated_tokens")

    def summary(self, backend: Backend) -> dict[str, Any]:
        now, engine = time.perf_counter(), self.engine
        ready_at, embedder = self.ready_at or now, engine.scheduler.embedder if engine else None
        return {
            "rows": self.rows,
            "rows_failed": self.rows_failed,
            "rows_resumed": self.rows_resumed,
            "input_tokens": self.input_tokens,
            "generated_tokens": self.generated_tokens,
            "prefill_tokens": engine.prefill_tokens if engine else 0,
            "prefill_tokens_optimal": self.prefill_tokens_optimal,
            "cached_tokens_device": self.cached_tokens,
            "cached_tokens_host": 0,
            "cached_tokens_storage": 0,
            "media_items": self.media_items,
            "media_encoded": embedder.encoded if embedder else 0,
            "preemptions": engine.scheduler.preemptions if engine else 0,
            "steps": engine.steps if engine else 0,
            "startup_seconds": ready_at - self.started_at,
            "run_seconds": now - ready_at,
            "stage_seconds": self.stage_seconds,
            "kernel_seconds": backend.kernel_seconds(),
            "peak_memory_bytes": machine.peak_memory(),
            "backend": backend.name,
            "device": backend.device,
        }
