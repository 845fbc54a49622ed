"""The running totals of a job, which become `metrics.json`."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.backends.protocols import Backend
from pipeline.core import machine
from pipeline.engine.job_engine import JobEngine
from pipeline.models.loading.weights import ReadProgress

COUNTS = (
    *("rows", "rows_failed", "rows_resumed"),  # `rows` includes the resumed ones, but their tokens are not counted
    *("input_tokens", "generated_tokens", "prefill_tokens", "prefill_tokens_optimal"),
    *("cached_tokens_device", "cached_tokens_host", "cached_tokens_storage", "media_items", "media_encoded"),
    *("preemptions", "steps", "draft_tokens", "draft_tokens_accepted"),
)


@dataclass
class Metrics:
    started_at: float
    loading: Sequence[ReadProgress] = ()  # of each model's weights, once this process has begun to load them
    ready_at: float | None = None  # when the models were loaded
    ended_at: float | None = None  # of a run whose table is written before its cluster is stopped
    cluster: dict[str, Any] = field(default_factory=dict)  # entries about its workers
    # What the stages have counted, plus other processes' work, minus what the engines did for earlier jobs.
    counts: Counter[str] = field(default_factory=Counter)
    stage_seconds: dict[str, float] = field(default_factory=dict)
    _engines: Sequence[JobEngine] = ()
    _backends: Sequence[Backend] = ()
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def mark_ready(self, engines: Sequence[JobEngine], backends: Sequence[Backend]) -> None:
        self._engines, self._backends = engines, backends
        with self._lock:
            self.counts.subtract(self._engine_totals())  # a cache and a backend may have served an earlier job
        self.ready_at = time.perf_counter()

    def add(self, **counts: int) -> None:
        with self._lock:
            self.counts.update(counts)

    def totals(self) -> Counter[str]:
        """Every count and time that can be summed over processes, by its dotted name."""
        totals = self._engine_totals()
        with self._lock:
            totals.update(self.counts)
            totals.update({f"stage_seconds.{name}": value for name, value in list(self.stage_seconds.items())})
        return totals

    def absorb(self, totals: Mapping[str, Any]) -> None:
        """Add the `totals` of another process."""
        with self._lock:
            for name, seconds in _group(totals, "stage_seconds").items():
                if name in self.stage_seconds:
                    self.stage_seconds[name] += seconds
            self.counts.update({name: totals[name] for name in totals if not name.startswith("stage_seconds.")})

    def summary(self, backend: Backend, route: str) -> dict[str, Any]:
        now, totals = self.ended_at or time.perf_counter(), self.totals()
        ready_at, in_tiers = self.ready_at or now, totals["cached_tokens_host"] + totals["cached_tokens_storage"]
        totals["cached_tokens_device"] = max(totals["cached_tokens"] - in_tiers, 0)
        return {
            **{name: totals[name] for name in COUNTS},
            "startup_seconds": ready_at - self.started_at,
            "run_seconds": now - ready_at,
            "stage_seconds": self.stage_seconds,
            "kernel_seconds": _group(totals, "kernel_seconds"),
            "threaded_seconds": float(totals["threaded_seconds"]),
            "peak_memory_bytes": machine.peak_memory(),
            "backend": backend.name,
            "device": backend.device,
            "route": route,
            **self.cluster,
        }

    def _engine_totals(self) -> Counter[str]:
        totals = Counter[str]()
        for engine in self._engines:
            totals.update(engine.counts())
        for backend in self._backends:
            totals.update({f"kernel_seconds.{name}": value for name, value in backend.kernel_seconds().items()})
            totals.update({"threaded_seconds": backend.threaded_seconds()})
        return totals


def _group(totals: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {name.removeprefix(f"{group}."): value for name, value in totals.items() if name.startswith(f"{group}.")}
