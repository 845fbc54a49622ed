"""What an engine needs of its cache and its scheduler. With expert parallelism, each wraps one for every rank."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol

from pipeline.cache.manager import StorageStatus, Tiers
from pipeline.cache.pool import PagePool
from pipeline.cache.states import StateCache
from pipeline.core.options import SchedulerOptions
from pipeline.core.step import Step, TokenOutput
from pipeline.engine.request import Request
from pipeline.engine.scheduler import PrepareInputs
from pipeline.engine.speculative.speculator import Speculator


class EngineCache(Protocol):
    """The part of `CacheManager` that is used outside the scheduler."""

    pool: PagePool
    tiers: Tiers | None
    states: StateCache | None
    reuse: bool
    capacity_tokens: int
    rows_to_foresee: int
    hits: Counter[str]

    def evict_all(self) -> None: ...
    def flush(self, is_last: bool = False) -> StorageStatus: ...
    def close(self) -> None: ...


class EngineScheduler(Protocol):
    """The part of `Scheduler` that the engine uses."""

    @property
    def waiting(self) -> Iterable[Request]: ...
    @property
    def backlog(self) -> int: ...
    @property
    def preemptions(self) -> int: ...

    def add(self, request: Request, first: bool = False) -> None: ...
    def schedule(self) -> Step: ...
    def update(self, outputs: Sequence[TokenOutput]) -> int: ...
    def take_finished(self) -> list[Request]: ...


# Its first argument is the engine's cache, of the class that this kind of scheduler works with.
SchedulerClass = Callable[[Any, SchedulerOptions, PrepareInputs, Speculator | None], EngineScheduler]
