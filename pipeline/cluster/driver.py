"""The stage that stands in, on the driver, for the middle of the DAG."""

import logging
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from pipeline.cluster.shards import cut, pack, unpack
from pipeline.cluster.split import Split
from pipeline.cluster.worker_pool import Crew
from pipeline.dag.executor import POLL_SECONDS
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import BrokenRun, Refusal, WorkersLost
from pipeline.plan.job import Job
from pipeline.tables.reorder import Windows

PARCEL_BATCHES = 4  # times `scheduler.max_running`: a worker's batch thins out at the end of each parcel
PARCELS_OF_A_WORKER = 2  # one at work, and one waiting
# A lost machine uses up a task's retries before Ray knows that it is lost. A parcel that kills workers must still end.
MOST_SETBACKS = 2
CHECK_SECONDS = 2
STOP_SECONDS = 10


@dataclass
class _Away:
    """A parcel that has not wholly come back."""

    block: pa.Table
    reports: int = 0
    setbacks: int = 0  # streams that failed since its last report
    work: Counter[str] = field(default_factory=Counter)


class Remote(Stage):
    def __init__(self, job: Job, stages: Split, crew: Crew) -> None:
        super().__init__(job, "ray.workers")
        self.inputs = [stages.head[-1]]
        self.samples_of_each = max(each.samples for each in stages.tail[0].inputs) // stages.head[-1].samples
        self._crew = crew
        self._away: dict[int, _Away] = {}
        # Bounds what the driver and Ray's store hold, however long the dataset.
        self._room = threading.Semaphore(PARCELS_OF_A_WORKER * crew.size)
        self._events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._warnings: set[str] = set()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def run(self, batches: Batches) -> Batches:
        self._in_thread(lambda: self._cut(batches))
        self._listen()
        sent, is_all_sent, checked_at = 0, False, time.monotonic()
        while self._away or not is_all_sent:
            if time.monotonic() - checked_at > CHECK_SECONDS:
                self._renew(has_failed=False)
                checked_at = time.monotonic()
            try:
                kind, content = self._events.get(timeout=POLL_SECONDS)
            except queue.Empty:
                kind, content = "nothing", None
            if kind == "fault":
                self._recover(*content)
            if kind == "parcel":
                self._away[sent] = _Away(block := pack(content, number=sent))
                self._crew.stream.send(block)
                sent += 1
            is_all_sent |= kind == "end"
            rows = self._take(content) if kind == "report" else None
            yield pa.record_batch([]) if rows is None else rows

    def close(self) -> None:
        self._closed.set()
        self._crew.close()
        for thread in self._threads:
            thread.join(STOP_SECONDS)

    def _recover(self, error: BaseException, stream: object) -> None:
        if stream not in (None, self._crew.stream):  # it was closed to make way for this one
            return
        for parcel in self._away.values():
            parcel.setbacks += 1
        setbacks = max((parcel.setbacks for parcel in self._away.values()), default=0)
        if not isinstance(error, WorkersLost) or setbacks > MOST_SETBACKS:
            raise BrokenRun(str(error)) if isinstance(error, Refusal) and self.job.record.started else error
        self._renew(has_failed=True)

    def _renew(self, has_failed: bool) -> None:
        if self._crew.renew(has_failed):
            self._listen()

    def _listen(self) -> None:
        """To a new stream, which has yet to be given whatever is away."""
        stream = self._crew.stream

        def receive() -> None:
            for block in stream.receive():
                self._events.put(("report", block))

        self._in_thread(receive, stream)
        for parcel in self._away.values():
            stream.send(parcel.block)

    def _in_thread(self, work: Callable[[], None], stream: object = None) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._events.put(("fault", (error, stream)))

        self._threads.append(threading.Thread(target=guarded, name=self.name, daemon=True))
        self._threads[-1].start()

    def _cut(self, batches: Batches) -> None:
        for parcel in (parcel for window in self._windows(batches) for parcel in self._parcels(window)):
            while not self._room.acquire(timeout=POLL_SECONDS):
                if self._closed.is_set():
                    return
            self._events.put(("parcel", parcel))
        self._events.put(("end", None))

    def _windows(self, batches: Batches) -> Batches:
        windows = Windows(self.inputs[0].samples)
        whole = (window for batch in batches for window in windows.add(batch, batch.schema.names))
        for group in (lambda: whole, windows.unfinished):  # the second only if a stage has lost rows
            yield from (pa.concat_batches(window.table().to_batches()) for window in group())

    def _parcels(self, window: pa.RecordBatch) -> Batches:
        options, samples, step, workers = self.job.options, self.samples, self.job.steps[0], self._crew.workers
        lengths, shared = (  # a DAG that branches before it tokenises has neither yet
            window[name].fill_null(0).to_numpy() if name in window.schema.names else np.zeros(len(window), np.int64)
            for name in (step.column("num_input_tokens"), step.column("shared_tokens"))
        )
        answer = samples * sum(step.answer_tokens for step in self.job.steps)
        work = 1 + (lengths - shared + answer) * window["error"].is_null().to_numpy(zero_copy_only=False)
        rows = options.executor.parcel_rows or max(PARCEL_BATCHES * options.scheduler.max_running // samples, 1)
        return (window[part] for part in cut(shared, work, -(-len(window) // (rows * workers)) * workers))

    def _take(self, block: pa.Table) -> pa.RecordBatch | None:
        """The rows of a report, unless an earlier attempt at its parcel has already given them."""
        rows, facts = unpack(block)
        parcel, metrics = self._away.get(facts["number"]), self.job.metrics
        if not parcel or facts["report"] != parcel.reports:
            return None
        if metrics.ready_at is None:
            self.job.begin()
            metrics.models_are_ready([], [])
        change = Counter[str](facts["work"])
        change.subtract(parcel.work)
        metrics.absorb(change)
        parcel.reports, parcel.setbacks, parcel.work = parcel.reports + 1, 0, Counter(facts["work"])
        memory = max(facts["memory"], metrics.facts.get("worker_peak_memory_bytes", 0))
        metrics.facts |= {"device": facts["device"], "worker_peak_memory_bytes": memory}
        for warning in (each for each in facts["warnings"] if each not in self._warnings):
            self._warnings.add(warning)
            logging.getLogger("prefold").warning(warning)
        if facts["is_last"]:
            del self._away[facts["number"]]
            self._room.release()
        return rows
