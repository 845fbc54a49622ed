import threading
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pipeline.backends.protocol import Backend
from pipeline.core import machine
from pipeline.engine.engine import Engine

OF_STAGES = ("input_tokens", "generated_tokens", "cached_tokens", "media_items", "prefill_tokens_optimal")
COUNTS = (
    *("input_tokens", "generated_tokens", "prefill_tokens", "prefill_tokens_optimal"),
    *("cached_tokens_device", "cached_tokens_host", "cached_tokens_storage", "media_items", "media_encoded"),
    *("preemptions", "steps", "draft_tokens", "draft_tokens_accepted"),
)


@dataclass
class Metrics:
    """The running totals that become `metrics.json`."""

    started_at: float
    ready_at: float | None = None
    ended_at: float | None = None  # of a run whose table is written before its cluster is stopped
    facts: dict[str, Any] = field(default_factory=dict)  # that the workers of a cluster report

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
    _elsewhere: Counter[str] = field(default_factory=Counter)  # what other processes' engines have done
    _adding: threading.Lock = field(default_factory=threading.Lock)

    def models_are_ready(self, engines: Sequence[Engine], backends: Sequence[Backend]) -> None:
        self._engines, self._backends = engines, backends
        self._elsewhere.subtract(self._of_engines())  # a cache and a backend may have served an earlier job
        self.ready_at = time.perf_counter()

    def add(self, **counts: int) -> None:
        with self._adding:
            for name, count in counts.items():
                setattr(self, name, getattr(self, name) + count)

    @contextmanager
    def crediting_prefill(self, engine: Engine, driver: str, prefill: str) -> Iterator[None]:
        """One stage drives the engine, prompts included. Give the prompts' share to the stage that submitted them."""

        def spent() -> float:
            return engine.prefill_seconds + (engine.scheduler.embedder.seconds if engine.scheduler.embedder else 0)

        before = spent()
        yield
        self.stage_seconds[driver] -= spent() - before
        self.stage_seconds[prefill] += spent() - before

    def totals(self) -> Counter[str]:
        """Whatever adds up over processes, by flat names."""
        totals = self._of_engines()
        with self._adding:
            totals.update(self._elsewhere)
            totals.update({name: getattr(self, name) for name in OF_STAGES})
            totals.update({f"stage_seconds.{name}": each for name, each in list(self.stage_seconds.items())})
        return totals

    def absorb(self, totals: Mapping[str, Any]) -> None:
        """Add another process's."""
        self.add(**{name: totals.get(name, 0) for name in OF_STAGES})
        with self._adding:
            for name, seconds in _group(totals, "stage_seconds").items():
                if name in self.stage_seconds:
                    self.stage_seconds[name] += seconds
            ours = (name for name in totals if name not in OF_STAGES and not name.startswith("stage_seconds."))
            self._elsewhere.update({name: totals[name] for name in ours})

    def summary(self, backend: Backend) -> dict[str, Any]:
        now, totals = self.ended_at or time.perf_counter(), self.totals()
        ready_at, below = self.ready_at or now, totals["cached_tokens_host"] + totals["cached_tokens_storage"]
        totals["cached_tokens_device"] = max(self.cached_tokens - below, 0)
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
            **self.facts,
        }

    def _of_engines(self) -> Counter[str]:
        totals = Counter[str]()
        for engine in self._engines:
            totals.update(engine.counts())
        for backend in self._backends:
            totals.update({f"kernel_seconds.{name}": each for name, each in backend.kernel_seconds().items()})
        return totals


def _group(totals: Mapping[str, Any], group: str) -> dict[str, Any]:
    return {name.removeprefix(f"{group}."): each for name, each in totals.items() if name.startswith(f"{group}.")}
