"""What runs in each of Ray's actors. It plans the job as the driver did, and keeps its engines between shards."""

import gc
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from logging.handlers import BufferingHandler
from pathlib import Path

import pyarrow as pa

from pipeline.cluster.shards import in_pieces, pack, unpack
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.dag.build import plan_job
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.graph import Graph
from pipeline.dag.stage import Batches, Operator, Stage
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.plan.fingerprint import identity_of
from pipeline.plan.job import Job
from pipeline.results.identity import Identity
from pipeline.tasks.embed import PREFILL_ONLY

MAX_WARNINGS = 20


@dataclass(frozen=True)
class WorkerConfig:
    """All that a worker is told."""

    options: Options
    dataset: Dataset
    identity: Identity
    nodes: list[str]  # the part of the DAG to plan: all before the driver's last stages
    entry: str  # the stage whose rows arrive as shards
    exits: tuple[str, ...]  # the stages whose rows go back
    folder: str  # the driver's working directory
    python_path: list[str]
    home: str | None  # the real home folder, if we started Ray with a temporary one


class _Edge(Stage):
    """Where the shard enters the middle of the DAG, or where its answers leave."""

    buffer = 0
    shard: pa.RecordBatch | None = None

    def run(self, batches: Batches) -> Batches:
        return batches if self.shard is None else iter([self.shard])


class Worker:
    """Ray calls it with each shard, and passes the reports that it yields to the driver."""

    def __init__(self, config: WorkerConfig) -> None:
        self._config = config
        self._log = BufferingHandler(capacity=sys.maxsize)  # keeps warnings for the driver to show

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        """Run one shard. Each report has the work so far, so the driver can replace that of a worker which died."""
        (entry, operators), (shard, sent) = self._loaded, unpack(block)
        entry.shard, metrics, reports = shard, entry.job.metrics, count()
        executor = LocalExecutor(operators, metrics.stage_seconds)
        before = metrics.totals()
        before.subtract(sent.get("work", {}))  # of the worker that prefilled it

        def report(rows: pa.RecordBatch | None, is_last: bool = False) -> pa.Table:
            totals = metrics.totals()
            totals.subtract(before)
            model, memory = entry.job.models.first, machine.peak_memory()
            about = {"device": model.backend.device, "route": model.route.name, "memory": memory, "work": totals}
            warnings = sent.get("warnings", []) + self._warnings()
            return pack(rows, number=sent["number"], report=next(reports), is_last=is_last, warnings=warnings, **about)

        yield report(None)
        with executor.running() as answers:
            yield from map(report, in_pieces(shard, operators[-1].samples, answers))
        yield report(None, is_last=True)

    def _warnings(self) -> list[str]:
        return [record.getMessage() for record in self._log.buffer[:MAX_WARNINGS]]

    @cached_property
    def _loaded(self) -> tuple[_Edge, list[Operator]]:
        """Plan and load with the first shard, since Ray would retry a failing constructor and hide its error."""
        config = self._config
        sys.setswitchinterval(machine.SWITCH_SECONDS)
        logging.getLogger("prefold").addHandler(self._log)
        sys.path += [folder for folder in config.python_path if folder not in sys.path]
        os.environ.update({"HOME": config.home} if config.home else {})
        if Path(config.folder).is_dir():
            os.chdir(config.folder)
        names = {name.partition(".")[0] for name in config.nodes}  # a node may stand for several stages
        graph = Graph({name: node for name, node in config.options.dag.items() if name in names})
        job = Job(config.options, config.dataset, time.perf_counter())
        plan, operators = plan_job(graph, job, config.nodes)
        job.adopt(plan)
        ours, theirs = identity_of(plan).facts, config.identity.facts
        if changed := [key for key, value in ours.items() if value != theirs.get(key)]:
            raise Refusal(f"The worker on {socket.gethostname()} and the driver differ in: {', '.join(changed)}.")
        job.load_models()
        gc.freeze()

        last, entry = plan.stages[config.entry], _Edge(job, "ray.entry")
        on_driver = {last.name, *(stage.name for stage in last.upstream.stages())}
        middle = [
            Operator(stage, tuple(entry.name if name == last.name else name for name in inputs), samples)
            for stage, inputs, samples in operators
            if stage.name not in on_driver
        ]
        leaving = Operator(_Edge(job, "ray.exit"), config.exits, max(plan.stages[end].samples for end in config.exits))
        return entry, [Operator(entry, (), last.samples), *middle, leaving]


class PrefillWorker(Worker):
    """Computes a shard's prompts into `cache.storage`, and passes the shard on to a worker that decodes."""

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        (entry, operators), (shard, sent) = self._loaded, unpack(block)
        stage, metrics = operators[1].stage, entry.job.metrics
        config = stage.planned.upstream.task_config(stage.name)
        engine, before, start = entry.job.models[config.model_key].engine, metrics.totals(), time.perf_counter()
        for prompt in filter(None, config.prompts_in(shard)):
            engine.add_request(prompt, PREFILL_ONLY)
        while engine.busy:
            engine.step()  # a row that fails here fails again on the worker that decodes, which reports it
        engine.cache.flush(is_last=True)
        totals = metrics.totals()
        work: dict[str, float] = {
            key: totals[key] - before[key] for key in totals if not key.startswith(("cached_", "stage_"))
        }
        work[f"stage_seconds.{stage.planned.node_names[0]}"] = time.perf_counter() - start
        yield pack(shard, **sent, work=work, warnings=self._warnings())
