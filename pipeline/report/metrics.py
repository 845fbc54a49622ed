import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from pipeline import machine
from pipeline.backends.protocol import Backend
from pipeline.engine.engine import Engine


@dataclass
class Metrics:
    """The running totals that become `metrics.json`."""

    started_at: float
    ready_at: float | None = None
    engines: Sequence[Engine] = ()

    rows: int = 0
    rows_failed: int = 0
    rows_resumed: int = 0  # among `rows`. Tokens are counted only for the others
    input_tokens: int = 0
    generated_tokens: int = 0
    cached_tokens: int = 0
    media_items: int = 0
    prefill_tokens_optimal: int = 0
    stage_seconds: dict[str, float] = field(default_factory=dict)
    _adding: threading.Lock = field(default_factory=threading.Lock)

    def models_are_ready(self, engines: Sequence[Engine]) -> None:
        self.ready_at, self.engines = time.perf_counter(), engines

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

    def summary(self, backends: Sequence[Backend]) -> dict[str, Any]:
        now, engines = time.perf_counter(), self.engines
        ready_at, embedders = self.ready_at or now, [engine.scheduler.embedder for engine in engines]
        hits = sum((engine.scheduler.cache.hits for engine in engines), Counter[str]())
        speculators = [engine.scheduler.speculator for engine in engines if engine.scheduler.speculator]
        kernel_seconds: dict[str, float] = defaultdict(float)
        for kernel, seconds in (each for backend in backends for each in backend.kernel_seconds().items()):
            kernel_seconds[kernel] += seconds
        return {
            "rows": self.rows,
            "rows_failed": self.rows_failed,
            "rows_resumed": self.rows_resumed,
            "input_tokens": self.input_tokens,
            "generated_tokens": self.generated_tokens,
            "prefill_tokens": sum(engine.prefill_tokens for engine in engines),
            "prefill_tokens_optimal": self.prefill_tokens_optimal,
            "cached_tokens_device": max(self.cached_tokens - hits.total(), 0),
            "cached_tokens_host": hits["host"],
            "cached_tokens_storage": hits["storage"],
            "media_items": self.media_items,
            "media_encoded": sum(embedder.encoded for embedder in embedders if embedder),
            "preemptions": sum(engine.scheduler.preemptions for engine in engines),
            "steps": sum(engine.steps for engine in engines),
            "draft_tokens": sum(each.guessed for each in speculators),
            "draft_tokens_accepted": sum(each.accepted for each in speculators),
            "startup_seconds": ready_at - self.started_at,
            "run_seconds": now - ready_at,
            "stage_seconds": self.stage_seconds,
            "kernel_seconds": dict(kernel_seconds),
            "peak_memory_bytes": machine.peak_memory(),
            "backend": backends[0].name,
            "device": backends[0].device,
        }
