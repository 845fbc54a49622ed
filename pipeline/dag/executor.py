"""Runs a chain of stages on this machine: a thread for each, with bounded buffers between them."""

import queue
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage

POLL_SECONDS = 0.05


class Cancelled(Exception):
    """Raised inside stages, because another stage failed or the user interrupted."""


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
        for stage in self._stages:
            stream = self._timed(stage, stream)
            if stage.buffer:
                stream = self._in_thread(stream, stage)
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
