"""Runs a DAG's stages on this machine, in threads with bounded buffers between them."""

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa

from pipeline.dag.branches import fork, join
from pipeline.dag.stage import Batches, Stage

POLL_SECONDS = 0.05


class Cancelled(Exception):
    """Raised inside stages, because another stage failed or the user interrupted."""


def _threaded(stages: Sequence[Stage]) -> set[Stage]:
    """Every model runs in one thread, and so does whatever lies between two of them.

    Then they never fight for the cores, and no timing decides which rows share a step.
    """
    models = {stage for stage in stages if stage.runs_model}
    threaded: set[Stage] = set()
    drives_models: set[Stage] = set()
    for stage in stages:
        if stage.runs_model or drives_models.intersection(stage.inputs):
            is_narrows = all(each is stage or each in stage.before or stage in each.before for each in stages)
            if not (stage.buffer and is_narrows and models <= {stage, *stage.before}):
                drives_models.add(stage)
                continue
        if stage.buffer:
            threaded.add(stage)
    return threaded


class LocalExecutor:
    def __init__(self, stages: Sequence[Stage], stage_seconds: dict[str, float]) -> None:
        self._stages = stages
        self._seconds = stage_seconds
        self._seconds.update({stage.name: 0.0 for stage in stages})
        self._cancelled = threading.Event()
        self._failures: list[BaseException] = []
        self._threads: list[threading.Thread] = []

    @contextmanager
    def running(self) -> Iterator[Batches]:
        """The last stage's batches. On leaving, every stage has stopped and the first failure is raised."""
        stream: Batches = iter(())
        outlets: dict[Stage, list[Batches]] = {}
        threaded = _threaded(self._stages)
        for stage in self._stages:
            inputs = [outlets[each].pop() for each in stage.inputs] or [iter(())]
            joined = inputs[0] if len(inputs) == 1 else join(inputs, [each.samples for each in stage.inputs])
            stream = self._timed(stage, joined)
            if stage in threaded:
                stream = self._in_thread(stream, stage)
            outlets[stage] = fork(stream, sum(stage in each.inputs for each in self._stages))
        try:
            with suppress(Cancelled):
                yield stream
        finally:
            self._cancelled.set()
            for thread in self._threads:
                thread.join()
        if self._failures:
            raise self._failures[0]

    def _timed(self, stage: Stage, inputs: Batches) -> Batches:
        """Run the stage, and count the time that it works but not the time that it waits."""

        def clocked(batches: Batches, sign: int) -> Batches:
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

    def _in_thread(self, batches: Batches, stage: Stage) -> Batches:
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
