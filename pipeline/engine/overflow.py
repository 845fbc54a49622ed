"""Falls back to bfloat16 when the model overflows a float16 that was the default, not the user's choice."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from operator import methodcaller

from pipeline.engine import encoding, request
from pipeline.engine.engine import Engine, Observer
from pipeline.engine.job_engine import JobEngine
from pipeline.engine.params import Params, Prompt
from pipeline.engine.parts import EngineCache
from pipeline.engine.request_group import RequestOutput

WARNING = (
    "Warning: the model overflowed float16, so it is loaded again, and the unfinished rows run in bfloat16. "
    "To have every row in that type, give hardware.dtype=bfloat16."
)

AddRow = Callable[[JobEngine], int]


class OverflowGuard:
    """A `JobEngine`. At the first row that is not finite, it moves the unfinished rows to a second engine."""

    def __init__(self, engine: JobEngine, open_wider: Callable[[], JobEngine]) -> None:
        self._engine: JobEngine | None = engine  # None while the second loads, and if that fails
        self._open_wider: Callable[[], JobEngine] | None = open_wider
        self._rows: dict[int, tuple[int, AddRow]] = {}  # by the engine's id: our own, and how to add the row again
        self._num_added = 0
        self._earlier_counts, self._earlier_seconds = Counter[str](), 0.0

    @property
    def local(self) -> Engine:
        return self._present.local

    @property
    def cache(self) -> EngineCache:
        return self._present.cache

    @property
    def wants_rows(self) -> bool:
        return self._present.wants_rows

    @property
    def busy(self) -> bool:
        return not self._engine or self._engine.busy

    @property
    def prompt_seconds(self) -> float:
        return self._earlier_seconds + self._present.prompt_seconds

    @property
    def observer(self) -> Observer | None:
        return self._present.observer

    @observer.setter
    def observer(self, observer: Observer | None) -> None:
        self._present.observer = observer

    def counts(self) -> dict[str, int]:
        engine, counts = self._engine, self._earlier_counts.copy()
        counts.update(engine.counts() if engine else {})
        return counts

    def add_request(self, prompt: Prompt, params: Params, first: bool = False) -> int:
        return self._add(methodcaller("add_request", prompt, params, first))

    def add_requests(self, requests: Sequence[tuple[Prompt, Params]], first: bool = False) -> int:
        return self._add(methodcaller("add_requests", requests, first))

    def step(self) -> list[RequestOutput]:
        outputs = self._present.step()
        kept = [output for output in outputs if not (self._open_wider and _has_overflowed(output))]
        finished = [output._replace(request_id=self._rows.pop(output.request_id)[0]) for output in kept]
        if len(kept) < len(outputs):
            self._widen()
        return finished

    def stop(self) -> None:
        if self._engine:
            self._engine.stop()

    @property
    def _present(self) -> JobEngine:
        assert self._engine, "the model is not loaded"
        return self._engine

    def _add(self, add: AddRow) -> int:
        self._rows[add(self._present)] = self._num_added, add
        self._num_added += 1
        return self._num_added - 1

    def _widen(self) -> None:
        assert self._open_wider
        logging.getLogger("prefold").warning(WARNING)
        self._present.cache.flush()  # closing it would drop the finished rows' writes to storage
        observer, counts, seconds = self.observer, Counter(self.counts()), self.prompt_seconds
        self.stop()
        self._engine, self._earlier_counts, self._earlier_seconds = None, counts, seconds
        self._engine, self._open_wider = self._open_wider(), None
        self._rows = {add(self._engine): (number, add) for number, add in self._rows.values()}
        self.observer = observer  # it has seen those rows


def _has_overflowed(output: RequestOutput) -> bool:
    errors = (sample.error for part in (output, *output.parts) for sample in part.samples)
    return any(error and error.endswith((request.NOT_FINITE, encoding.NOT_FINITE)) for error in errors)
