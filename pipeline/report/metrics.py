"""The running totals of a job, which become `metrics.json`."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from pipeline.backends.protocols import Backend
from pipeline.core import machine
from pipeline.engine.engine import Engine

STAGE_COUNTS = ("input_tokens", "generated_tokens", "cached_tokens", "media_items", "prefill_tokens_optimal")
COUNTS = (
    *("input_tokens", "generated_tokens", "prefill_tokens", "prefill_tokens_optimal"),
    *("cached_tokens_device", "cached_tokens_host", "cached_tokens_storage", "media_items", "media_encoded"),
    *("preemptions", "steps", "draft_tokens", "draft_tokens_accepted"),
)


@dataclass
class Metrics:
    started_at: float
    ready_at: float | None = None  # when the models were loaded
    ended_at: float | None = None  # of a run whose table is written before its cluster is stopped
    cluster: dict[str, Any] = field(default_factory=dict)  # entries about its workers

    rows: int = 0
    rows_failed: int = 0
    rows_resumed: int = 0  # among `rows`. Tokens are counted only for the others
    input_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    media_items: int = 0
    prefill_tokens_optimal: int = 0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    _engines: Sequence[Engine] = ()
    _backends: Sequence[Backend] = ()
    _offsets: Counter[str] = field(default_factory=Counter)  # plus other processes' work, minus earlier jobs'
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def mark_ready(self, engines: Sequence[Engine], backends: Sequence[Backend]) -> None:
        self._engines, self._backends = engines, backends
        self._offsets.subtract(self._engine_totals())  # a cache and a backend may have served an earlier job
        self.ready_at = time.perf_counter()

    def add(self, **counts: int) -> None:
        with self._lock:
            for name, count in counts.items():
                setattr(self, name, getattr(self, name) + count)

    def totals(self) -> Counter[str]:
        """Every count and time that can be summed over processes, by its dotted name."""
        totals = self._engine_totals()
        with self._lock:
            totals.update(self._offsets)
            totals.update({name: getattr(self, name) for name in STAGE_COUNTS})
            totals.update({f"stage_seconds.{name}": value for name, value in list(self.stage_seconds.items())})
        return totals

    def absorb(self, totals: Mapping[str, Any]) -> None:
        """Add the `totals` of another process."""
        self.add(**{name: totals.get(name, 0) for name in STAGE_COUNTS})
        with self._lock:
            for name, seconds in _group(totals, "stage_seconds").items():
                if name in self.stage_seconds:
                    self.stage_seconds[name] += seconds
            of_engines = (name for name in totals if name not in STAGE_COUNTS and not name.startswith("stage_seconds."))
            self._offsets.update({name: totals[name] for name in of_engines})

    def summary(self, backend: Backend) -> dict[str, Any]:
        now, totals = self.ended_at or time.perf_counter(), self.totals()
        ready_at, in_tiers = self.ready_at or now, totals["cached_tokens_host"] + totals["cached_tokens_storage"]
        totals["cached_tokens_device"] = max(self.cached_tokens - in_tiers, 0)
        return {
            "rows": self.rows,
            "rows_failed": self.rows_failed,
            "rows_resumed": self.rows_resumed,
            **{name: totals[name] for name in COUNTS},
            "startup_seconds": ready_at - self.started_at,
            "run_seconds": now - ready_at,
            "stage_seconds": self.stage_seconds,
            "kernel_seconds": _group(totals, "kernel_seconds"),
            "peak_memory_bytes": machine.peak_memory(),
            "backend": backend.name,
            "device": backend.device,
            **self.cluster,
        }

    def _engine_totals(self) -> Counter[str]:
        totals = Counter[str]()
        for engine in self._engines:
            totals.update(engine.counts())
        for backend in self._backends:
            totals.update({f"kernel_seconds.{name}": value for name, value in backend.kernel_seconds().items()})
        return totals


def _group(totals: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {name.removeprefix(f"{group}."): value for name, value in totals.items() if name.startswith(f"{group}.")}
