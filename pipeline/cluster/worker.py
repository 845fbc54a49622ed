"""What runs in each of Ray's actors. It plans the job as the driver did, and keeps its engines between parcels."""

import gc
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from pipeline.cluster.shards import in_pieces, pack, unpack
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.dag.build import plan_stages
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.graph import Graph
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.plan.job import Job
from pipeline.report.metrics import Metrics
from pipeline.results.identity import Identity

MOST_WARNINGS = 20


@dataclass(frozen=True)
class Brief:
    """All that a worker is told."""

    options: Options
    dataset: Dataset
    identity: Identity
    head: list[str]  # names of stages
    middle: list[str]
    ends: list[str]  # those whose rows go back
    folder: str
    python_path: list[str]
    home: str | None  # given to the workers of a Ray that we started under another


class _WorkerJob(Job):
    def begin(self) -> None:
        """The result folder is the driver's."""


class _Edge(Stage):
    """Where the parcel enters the middle of the DAG, or where its answers leave."""

    buffer = 0
    parcel: pa.RecordBatch | None = None

    def run(self, batches: Batches) -> Batches:
        return batches if self.inputs else iter([self.parcel])


class _Warnings(logging.Handler):
    """Kept for the driver to show."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())


class Worker:
    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._stages: list[Stage] = []
        self._warnings = _Warnings()

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        """Each report has all the work done so far for the parcel, so the driver can replace that of a dead worker."""
        parcel, facts = self._receive(block)
        metrics, reports = self._job.metrics, count()
        executor = LocalExecutor(self._stages, metrics.stage_seconds)
        before = metrics.totals()
        before.subtract(facts.get("work", {}))  # of the worker that prefilled it

        def report(rows: pa.RecordBatch | None, is_last: bool = False) -> pa.Table:
            totals = metrics.totals()
            totals.subtract(before)
            about = {"device": self._job.backends[0].device, "memory": machine.peak_memory(), "work": totals}
            warnings = facts.get("warnings", []) + self._warnings.lines[:MOST_WARNINGS]
            return pack(rows, number=facts["number"], report=next(reports), is_last=is_last, warnings=warnings, **about)

        yield report(None)
        with executor.running() as answers:
            yield from map(report, in_pieces(parcel, self._samples, answers))
        yield report(None, is_last=True)

    def _receive(self, block: pa.Table) -> tuple[pa.RecordBatch, dict[str, Any]]:
        if not self._stages:  # in a task, whose retries are bounded and whose errors reach the driver
            self._open(self._brief)
        self._entry.parcel, facts = unpack(block)
        return self._entry.parcel, facts

    def _open(self, brief: Brief) -> None:
        sys.setswitchinterval(machine.SWITCH_SECONDS)
        logging.getLogger("prefold").addHandler(self._warnings)
        sys.path += [entry for entry in brief.python_path if entry not in sys.path]
        os.environ.update({"HOME": brief.home} if brief.home else {})
        if Path(brief.folder).is_dir():
            os.chdir(brief.folder)
        job = self._job = _WorkerJob(brief.options, brief.dataset, Metrics(time.perf_counter()))
        graph = Graph({name: node for name, node in brief.options.dag.items() if name in brief.head + brief.middle})
        stages = {stage.name: stage for stage in plan_stages(graph, job, is_whole=False)}
        theirs = brief.identity.facts
        if changed := [key for key, value in job.identity.facts.items() if value != theirs.get(key)]:
            raise Refusal(f"The worker on {socket.gethostname()} and the driver differ in: {', '.join(changed)}.")

        self._entry, leaving, last = _Edge(job, "ray.entry"), _Edge(job, "ray.exit"), stages[brief.head[-1]]
        self._entry.samples_of_each, leaving.inputs = last.samples, [stages[name] for name in brief.ends]
        self._stages = [self._entry, *(stages[name] for name in brief.middle), leaving]
        for stage in self._stages:
            stage.inputs = [self._entry if each is last else each for each in stage.inputs]
            vars(stage).pop("before", None)
        self._samples = leaving.samples
        job.load_models()
        gc.freeze()


class PrefillWorker(Worker):
    """Computes a parcel's prompts into `cache.storage`, and passes it on to a worker that decodes."""

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        parcel, facts = self._receive(block)
        prefill, metrics = self._stages[1], self._job.metrics
        engine, before, start = prefill.step.host.engine, metrics.totals(), time.perf_counter()
        metrics.stage_seconds[prefill.name] = 0.0
        for batch in prefill.run(iter([parcel])):
            for handle in batch[prefill.step.column("handle")].drop_null().to_pylist():
                engine.embed(handle, "last")  # needs no logits. A row that fails here fails again there
        while engine.busy:
            engine.step()
        engine.scheduler.cache.finish()
        totals = metrics.totals()
        work: dict[str, float] = {
            key: totals[key] - before[key] for key in totals if not key.startswith(("cached_", "stage_"))
        }
        work |= {f"stage_seconds.{prefill.name}": time.perf_counter() - start}
        yield pack(parcel, **facts, work=work, warnings=self._warnings.lines[:MOST_WARNINGS])
