"""What a job uses of an engine. `Engine` has all of it, and so has whatever stands in for one."""

from collections.abc import Sequence
from typing import Protocol

from pipeline.cache.manager import CacheManager
from pipeline.engine.engine import Engine, Observer
from pipeline.engine.params import Params, Prompt
from pipeline.engine.request_group import RequestOutput


class JobEngine(Protocol):
    observer: Observer | None

    @property
    def local(self) -> Engine:
        """The engine that runs in this process at present, to look at its parts. No row goes to it directly."""

    @property
    def cache(self) -> CacheManager: ...
    @property
    def busy(self) -> bool: ...
    @property
    def wants_rows(self) -> bool: ...
    @property
    def prompt_seconds(self) -> float: ...

    def add_request(self, prompt: Prompt, params: Params, first: bool = False) -> int: ...
    def add_requests(self, requests: Sequence[tuple[Prompt, Params]], first: bool = False) -> int: ...
    def step(self) -> list[RequestOutput]: ...
    def counts(self) -> dict[str, int]: ...
    def stop(self) -> None: ...
