"""The driver's side: one stage stands in for the middle of the DAG, and the rest runs as on one machine."""

import os
import queue
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from pipeline import machine
from pipeline.cluster.connection import Cluster, connected
from pipeline.cluster.parcels import cut, pack, unpack
from pipeline.cluster.split import Split, split
from pipeline.cluster.staffing import plan_staff
from pipeline.cluster.worker import Brief, PrefillWorker, Worker
from pipeline.dag.executor import POLL_SECONDS, LocalExecutor
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import BrokenRun, Refusal
from pipeline.job import Job
from pipeline.tables.reorder import Windows

if TYPE_CHECKING:
    from pipeline.cluster.stream import Stream

PARCEL_BATCHES = 4  # times `scheduler.max_running`: a worker's batch thins out at the end of each parcel
PARCELS_OF_A_WORKER = 2  # one at work, and one waiting
STOP_SECONDS = 10


class RayExecutor:
    def __init__(self, stages: Sequence[Stage], job: Job) -> None:
        self._job, self._split, options = job, split(stages), job.options
        if not find_spec("ray"):
            raise Refusal("executor=ray needs Ray. Run: pip install 'prefold[ray]'")
        if (options.executor.address or "").startswith("ray://"):
            raise Refusal("Ray Data does not work through ray://. Run this on a node of the cluster, with HOST:PORT.")
        if ":" in (options.hardware.device or ""):
            raise Refusal("Ray gives each worker its GPU. Leave hardware.device out, and set CUDA_VISIBLE_DEVICES.")
        if options.executor.prefill_workers:
            first = self._split.middle[0]
            if not options.cache.storage:
                raise Refusal("executor.prefill_workers hands prompts over through cache.storage, which is not set.")
            if not first.runs_model or first.step.checkpoint.architecture.sound_positions:
                raise Refusal(
                    "executor.prefill_workers needs a DAG that starts with one step, of a model with prompts."
                )

    @contextmanager
    def running(self) -> Iterator[Batches]:
        job, (head, middle, tail), options = self._job, self._split, self._job.options
        everyone = (options.executor.workers or 1) + options.executor.prefill_workers
        cores = max(machine.usable_cores(), everyone * (options.hardware.threads or 1))
        with connected(options.executor.address, cores) as cluster:
            remote = _Remote(job, self._split, *self._open_stream(cluster))
            tail[0].inputs = [remote]
            job.metrics.stage_seconds.update({stage.name: 0.0 for stage in (*head, *middle)})
            with closing(remote), LocalExecutor([*head, remote, *tail], job.metrics.stage_seconds).running() as batches:
                yield batches
        del job.metrics.stage_seconds[remote.name]  # it only waits

    def _open_stream(self, cluster: Cluster) -> tuple["Stream", int]:
        from pipeline.cluster.stream import Pool, Stream  # Ray is an extra

        job, (head, middle, tail) = self._job, self._split
        staff = plan_staff(job.options, cluster.nodes)
        first, between, ends = ([stage.name for stage in stages] for stages in (head, middle, tail[0].inputs))
        home = os.environ.get("HOME") if cluster.is_ours else None
        brief = Brief(
            staff.options, job.dataset.outline(), job.identity, first, between, ends, str(Path.cwd()), sys.path, home
        )
        pools = [Pool(Worker, staff.workers, staff.cores, staff.gpus, brief)]
        if count := job.options.executor.prefill_workers:
            storing = replace(staff.options, cache=replace(staff.options.cache, write_policy="write_through"))
            pools.insert(0, Pool(PrefillWorker, count, staff.cores, staff.gpus, replace(brief, options=storing)))
        job.metrics.facts["workers"] = staff.workers + count
        return Stream(pools), staff.workers


class _Remote(Stage):
    def __init__(self, job: Job, stages: Split, stream: "Stream", workers: int) -> None:
        super().__init__(job, "ray.workers")
        self.inputs = [stages.head[-1]]
        self.samples_of_each = max(each.samples for each in stages.tail[0].inputs) // stages.head[-1].samples
        self._stream, self._workers = stream, workers
        # Bounds what the driver and Ray's store hold, however long the dataset.
        self._room = threading.Semaphore(PARCELS_OF_A_WORKER * (workers + job.options.executor.prefill_workers))
        self._news: queue.SimpleQueue[pa.Table | BaseException | int] = queue.SimpleQueue()
        self._reported: dict[int, Counter[str]] = {}
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []

    def run(self, batches: Batches) -> Batches:
        self._in_thread(lambda: self._send(batches))
        self._in_thread(self._receive)
        returned, sent = 0, None
        while returned != sent:
            try:
                news = self._news.get(timeout=POLL_SECONDS)
            except queue.Empty:
                yield pa.record_batch([])
                continue
            if isinstance(news, BaseException):
                raise BrokenRun(str(news)) if isinstance(news, Refusal) and self.job.record.started else news
            if isinstance(news, int):
                sent = news
                continue
            rows, facts = unpack(news)
            self._note(facts)
            returned += facts["is_last"]
            if rows is not None:
                yield rows

    def close(self) -> None:
        self._closed.set()
        with suppress(Exception):  # the cluster may be gone, and what ended the job matters more
            self._stream.close()
        for thread in self._threads:
            thread.join(STOP_SECONDS)

    def _in_thread(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except BaseException as error:
                self._news.put(error)

        self._threads.append(threading.Thread(target=guarded, name=self.name, daemon=True))
        self._threads[-1].start()

    def _send(self, batches: Batches) -> None:
        sent = 0
        for parcel in (parcel for window in self._windows(batches) for parcel in self._parcels(window)):
            while not self._room.acquire(timeout=POLL_SECONDS):
                if self._closed.is_set():
                    return
            self._stream.send(pack(parcel, number=sent))
            sent += 1
        self._news.put(sent)

    def _receive(self) -> None:
        for block in self._stream.receive():
            self._news.put(block)

    def _windows(self, batches: Batches) -> Batches:
        windows = Windows(self.inputs[0].samples)
        whole = (window for batch in batches for window in windows.add(batch, batch.schema.names))
        for group in (lambda: whole, windows.unfinished):  # the second only if a stage has lost rows
            yield from (pa.concat_batches(window.table().to_batches()) for window in group())

    def _parcels(self, window: pa.RecordBatch) -> Batches:
        options, samples, step = self.job.options, self.samples, self.job.steps[0]
        lengths, shared = (  # a DAG that branches before it tokenises has neither yet
            window[name].fill_null(0).to_numpy() if name in window.schema.names else np.zeros(len(window), np.int64)
            for name in (step.column("num_input_tokens"), step.column("shared_tokens"))
        )
        answer = samples * sum(step.answer_tokens for step in self.job.steps)
        work = 1 + (lengths - shared + answer) * window["error"].is_null().to_numpy(zero_copy_only=False)
        rows = options.executor.parcel_rows or max(PARCEL_BATCHES * options.scheduler.max_running // samples, 1)
        count = -(-len(window) // (rows * self._workers)) * self._workers
        return (window[part] for part in cut(shared, work, count))

    def _note(self, facts: dict[str, Any]) -> None:
        metrics, work = self.job.metrics, Counter[str](facts["work"])
        if metrics.ready_at is None:
            self.job.begin()
            metrics.models_are_ready([], [])
        work.update(facts["earlier"])
        change = work.copy()
        change.subtract(self._reported.pop(facts["number"], {}))
        metrics.absorb(change)
        memory = max(facts["memory"], metrics.facts.get("worker_peak_memory_bytes", 0))
        metrics.facts |= {"device": facts["device"], "worker_peak_memory_bytes": memory}
        if facts["is_last"]:
            self._room.release()
        else:
            self._reported[facts["number"]] = work
