"""The interface through which a job uses an engine. `Engine` and its wrappers implement it."""

from collections.abc import Sequence
from typing import Protocol

from pipeline.engine.engine import Engine, Observer
from pipeline.engine.params import Params, Prompt
from pipeline.engine.parts import EngineCache
from pipeline.engine.request_group import RequestOutput


class JobEngine(Protocol):
    observer: Observer | None

    @property
    def local(self) -> Engine:
        """The underlying engine in this process, for inspection only. Rows must not be added to it directly."""

    @property
    def cache(self) -> EngineCache: ...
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
