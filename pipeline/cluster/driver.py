"""The driver's stand-in for the middle of the DAG: a stage that sends shards to the workers and yields their rows."""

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
from pipeline.cluster.worker_pool import WorkerPool
from pipeline.dag.executor import POLL_SECONDS
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import BrokenRun, Refusal, WorkersLost
from pipeline.plan.job import Job
from pipeline.tables.reorder import Windows

SHARD_BATCHES = 4  # times `scheduler.max_running`: a worker's batch thins out at the end of each shard
SHARDS_PER_WORKER = 2  # one at work, and one waiting
# A lost machine uses up a shard's retries before Ray notices the loss, so we retry too, but not for ever.
MAX_FAILURES = 2
CHECK_SECONDS = 2
STOP_SECONDS = 10


@dataclass
class _InFlight:
    """A shard that has not wholly come back."""

    block: pa.Table
    reports: int = 0  # how many the driver has accepted
    failures: int = 0  # streams that failed since its last report
    work: Counter[str] = field(default_factory=Counter)  # the metrics of its last report


class RemoteStage(Stage):
    def __init__(self, job: Job, pool: WorkerPool, samples_in: int, samples_out: int) -> None:
        """Each input row arrives as `samples_in` samples, and comes back from the workers as `samples_out`."""
        super().__init__(job, "ray.workers")
        self._samples_in, self._samples_out = samples_in, samples_out
        self._pool = pool
        self._in_flight: dict[int, _InFlight] = {}
        # Bounds what the driver and Ray's store hold, however long the dataset.
        self._free_slots = threading.Semaphore(SHARDS_PER_WORKER * pool.size)
        self._events: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._warnings: set[str] = set()
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def run(self, batches: Batches) -> Batches:
        self._in_thread(lambda: self._make_shards(batches))
        self._listen()
        sent, is_all_sent, checked_at = 0, False, time.monotonic()
        while self._in_flight or not is_all_sent:
            if time.monotonic() - checked_at > CHECK_SECONDS:
                if self._pool.renew(has_failed=False):
                    self._listen()
                checked_at = time.monotonic()
            try:
                kind, content = self._events.get(timeout=POLL_SECONDS)
            except queue.Empty:
                kind, content = "nothing", None  # an empty batch still lets the executor cancel
            if kind == "error":
                self._recover(*content)
            if kind == "shard":
                self._in_flight[sent] = _InFlight(block := pack(content, number=sent))
                self._pool.stream.send(block)
                sent += 1
            is_all_sent |= kind == "end"
            rows = self._take(content) if kind == "report" else None
            yield pa.record_batch([]) if rows is None else rows

    def close(self) -> None:
        self._closed.set()
        self._pool.close()
        for thread in self._threads:
            thread.join(STOP_SECONDS)

    def _recover(self, error: BaseException, stream: object) -> None:
        if stream not in (None, self._pool.stream):  # an old stream fails when it is closed
            return
        for shard in self._in_flight.values():
            shard.failures += 1
        failures = max((shard.failures for shard in self._in_flight.values()), default=0)
        if not isinstance(error, WorkersLost) or failures > MAX_FAILURES:
            raise BrokenRun(str(error)) if isinstance(error, Refusal) and self.job.record.started else error
        self._pool.renew(has_failed=True)
        self._listen()

    def _listen(self) -> None:
        """Start reading a new stream, and send it every shard that is in flight."""
        stream = self._pool.stream

        def receive() -> None:
            for block in stream.receive():
                self._events.put(("report", block))

        self._in_thread(receive, stream)
        for shard in self._in_flight.values():
            stream.send(shard.block)

    def _in_thread(self, work: Callable[[], None], stream: object = None) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._events.put(("error", (error, stream)))

        self._threads.append(threading.Thread(target=guarded, name=self.name, daemon=True))
        self._threads[-1].start()

    def _make_shards(self, batches: Batches) -> None:
        for shard in (shard for window in self._windows(batches) for shard in self._shards(window)):
            while not self._free_slots.acquire(timeout=POLL_SECONDS):
                if self._closed.is_set():
                    return
            self._events.put(("shard", shard))
        self._events.put(("end", None))

    def _windows(self, batches: Batches) -> Batches:
        windows = Windows(self._samples_in)
        for batch in batches:
            for window in windows.add(batch, batch.schema.names):
                yield pa.concat_batches(window.table().to_batches())
        for window in windows.unfinished():  # only if a stage has lost rows
            yield pa.concat_batches(window.table().to_batches())

    def _shards(self, window: pa.RecordBatch) -> Batches:
        """Cut a window into shards of about equal work, the same number for each worker."""
        plan, samples, workers = self.job.plan, self._samples_out, self._pool.workers
        options, first = plan.options, plan.first_task.config
        lengths, shared = (  # a DAG that branches before it tokenises has neither yet
            window[name].fill_null(0).to_numpy() if name in window.schema.names else np.zeros(len(window), np.int64)
            for name in (first.column("num_input_tokens"), first.column("shared_tokens"))
        )
        answer = samples * sum(task.spec.answer_tokens for task in plan.tasks.values())
        work = 1 + np.where(window["error"].is_null(), lengths - shared + answer, 0)
        batch = options.scheduler.max_running * options.hardware.expert_parallel
        rows = options.executor.parcel_rows or max(SHARD_BATCHES * batch // samples, 1)
        return (window[part] for part in cut(shared, work, -(-len(window) // (rows * workers)) * workers))

    def _take(self, block: pa.Table) -> pa.RecordBatch | None:
        """The rows of a report, unless an earlier attempt at its shard has already given them."""
        rows, report = unpack(block)
        shard, metrics = self._in_flight.get(report["number"]), self.job.metrics
        if not shard or report["report"] != shard.reports:
            return None
        if metrics.ready_at is None:
            self.job.begin()
            metrics.mark_ready([], [])
        change = Counter[str](report["work"])
        change.subtract(shard.work)
        metrics.absorb(change)
        shard.reports, shard.failures, shard.work = shard.reports + 1, 0, Counter(report["work"])
        memory = max(report["memory"], metrics.cluster.get("worker_peak_memory_bytes", 0))
        metrics.cluster |= {"device": report["device"], "route": report["route"], "worker_peak_memory_bytes": memory}
        for warning in (line for line in report["warnings"] if line not in self._warnings):
            self._warnings.add(warning)
            logging.getLogger("prefold").warning(warning)
        if report["is_last"]:
            del self._in_flight[report["number"]]
            self._free_slots.release()
        return rows
