"""Runs a DAG's stages on this machine, in threads with bounded buffers between them."""

import queue
import threading
import time
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress

import pyarrow as pa

from pipeline.dag.branches import fork, join
from pipeline.dag.stage import Batches, Operator, Stage

POLL_SECONDS = 0.05
# A stage pulls from the one before it through up to eight frames, and Python's stack holds a thousand.
MAX_STAGES_ON_A_STACK = 64


class Cancelled(Exception):
    """Raised inside stages, because another stage failed or the user interrupted."""


def _threaded(operators: Sequence[Operator]) -> set[str]:
    """The stages that get a thread of their own.

    All model stages share one thread with whatever lies between them. So they never fight for the cores, and no timing
    decides which rows share a step.
    """
    last_model = max((index for index, operator in enumerate(operators) if operator.stage.runs_model), default=0)
    threaded: set[str] = set()
    on_model_thread: set[str] = set()
    for index, (stage, inputs, _) in enumerate(operators):
        follows_model = stage.runs_model or on_model_thread.intersection(inputs)
        if follows_model and not (stage.buffer and index >= last_model and _is_in_line(operators, index)):
            on_model_thread.add(stage.name)
        elif stage.buffer:
            threaded.add(stage.name)
    return threaded


def _is_in_line(operators: Sequence[Operator], index: int) -> bool:
    """Whether every other stage is upstream or downstream of this one."""
    downstream = {operators[index].name}
    for later in operators[index + 1 :]:
        if downstream.isdisjoint(later.inputs):
            return False
        downstream.add(later.name)
    read_so_far = {source for operator in operators[: index + 1] for source in operator.inputs}
    return all(earlier.name in read_so_far for earlier in operators[:index])


class LocalExecutor:
    def __init__(self, operators: Sequence[Operator], stage_seconds: dict[str, float]) -> None:
        self._operators = operators
        self._seconds = stage_seconds
        self._seconds.update({operator.name: 0.0 for operator in operators})
        self._cancelled = threading.Event()
        self._failures: list[BaseException] = []
        self._threads: list[threading.Thread] = []
        self._stacks = ExitStack()

    @contextmanager
    def running(self) -> Iterator[Batches]:
        """The last stage's batches. On leaving, every stage has stopped and the first failure is raised."""
        stream: Batches = iter(())
        outlets: dict[str, list[Batches]] = {}
        threaded = _threaded(self._operators)
        samples = {operator.name: operator.samples for operator in self._operators}
        readers = Counter(source for operator in self._operators for source in operator.inputs)
        depths: dict[str, int] = {}  # how many stages are on the stack while this one is pulled from
        for stage, sources, _ in self._operators:
            inputs = [outlets[source].pop() for source in sources] or [iter(())]
            joined = inputs[0] if len(inputs) == 1 else join(inputs, [samples[source] for source in sources])
            stream = timed = self._timed(stage, joined)
            depth = 1 + max((depths[source] for source in sources), default=0)
            if stage.name in threaded:
                stream, depth = self._in_thread(timed, stage), 0
            elif depth == MAX_STAGES_ON_A_STACK:
                stream, depth = self._on_new_stack(timed, stage), 0
            outlets[stage.name], depths[stage.name] = fork(stream, readers[stage.name]), depth
        try:
            with suppress(Cancelled):
                yield stream
        finally:
            self._cancelled.set()
            for thread in self._threads:
                thread.join()
            self._stacks.close()
        if self._failures:
            raise self._failures[0]

    def _timed(self, stage: Stage, inputs: Batches) -> Generator[pa.RecordBatch, None, None]:
        """Run the stage, and count the time that it works but not the time that it waits."""

        def clocked(batches: Batches, sign: int) -> Batches:  # the wait for an input is subtracted
            while not self._cancelled.is_set():
                start = time.perf_counter()
                batch = next(batches, None)
                self._seconds[stage.name] += sign * (time.perf_counter() - start)
                if batch is None:
                    return
                if len(batch):  # an empty batch only gives us the chance to cancel
                    yield batch
            raise Cancelled

        outputs = iter(stage.run(clocked(inputs, -1)))
        try:
            yield from clocked(outputs, +1)
        finally:
            getattr(outputs, "close", lambda: None)()

    def _on_new_stack(self, batches: Generator[pa.RecordBatch, None, None], stage: Stage) -> Batches:
        """Pull in another thread while this one waits. Only one of them ever runs, so the order of work is the same."""
        self._stacks.enter_context(closing(batches))  # closed one by one, or closing would overflow the stack
        thread = self._stacks.enter_context(ThreadPoolExecutor(1, stage.name))

        def pull() -> Batches:
            while (batch := thread.submit(next, batches, None).result()) is not None:
                yield batch

        return pull()

    def _in_thread(self, batches: Batches, stage: Stage) -> Batches:
        """Run the stage in its own thread, at most `stage.buffer` batches ahead of its reader."""
        buffer: queue.Queue[pa.RecordBatch | None] = queue.Queue(stage.buffer)

        def put(batch: pa.RecordBatch | None) -> None:
            while not self._cancelled.is_set():
                with suppress(queue.Full):
                    buffer.put(batch, timeout=POLL_SECONDS)
                    return

        def produce() -> None:
            try:
                for batch in batches:
                    put(batch)
                put(None)
            except Cancelled:
                pass
            except BaseException as error:
                self._failures.append(error)
                self._cancelled.set()

        def consume() -> Batches:
            while not self._cancelled.is_set():
                with suppress(queue.Empty):
                    if (batch := buffer.get(timeout=POLL_SECONDS)) is None:
                        return
                    yield batch
            raise Cancelled

        self._threads.append(threading.Thread(target=produce, name=stage.name, daemon=True))
        self._threads[-1].start()
        return consume()
