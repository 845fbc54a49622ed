"""Runs a DAG with its middle on Ray. The rest runs here, as on one machine."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from pipeline.cluster.connection import Cluster, connected
from pipeline.cluster.driver import RemoteStage
from pipeline.cluster.resource_plan import plan_resources
from pipeline.cluster.split import split
from pipeline.cluster.worker import WorkerConfig
from pipeline.cluster.worker_pool import WorkerPool
from pipeline.core import machine
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.stage import Batches, Operator
from pipeline.errors import Refusal
from pipeline.plan.fingerprint import identity_of
from pipeline.plan.job import Job
from pipeline.tasks.task import InputKind


class RayExecutor:
    def __init__(self, operators: Sequence[Operator], job: Job) -> None:
        self._job, self._split, options = job, split(operators), job.options
        if not find_spec("ray"):
            raise Refusal("executor=ray needs Ray. Run: pip install 'prefold[ray]'")
        if (options.executor.address or "").startswith("ray://"):
            raise Refusal("Ray Data does not work through ray://. Run this on a node of the cluster, with HOST:PORT.")
        if ":" in (options.hardware.device or ""):
            raise Refusal("Ray gives each worker its GPU. Leave hardware.device out, and set CUDA_VISIBLE_DEVICES.")
        for stage, _, _ in self._split.middle:
            if not stage.summary.__module__.startswith(("pipeline.", "stages.")):
                raise Refusal(f"The node {stage.name!r} would run on the workers, so its summary would see no row.")
        if options.executor.prefill_workers:
            self._check_prefill_pool()

    @contextmanager
    def running(self) -> Iterator[Batches]:
        job, (head, middle, tail), options = self._job, self._split, self._job.options
        all_workers = (options.executor.workers or 1) + options.executor.prefill_workers
        cores = max(machine.usable_cores(), all_workers * (options.hardware.threads or 1))
        with connected(options.executor.address, cores) as cluster:
            pool, samples = self._start_workers(cluster), job.plan.stages[tail[0].name].upstream.samples
            remote, seconds = RemoteStage(job, pool, head[-1].samples, samples), job.metrics.stage_seconds
            job.metrics.cluster["workers"] = pool.size
            seconds.update({name: 0.0 for stage, _, _ in (*head, *middle) for name in stage.node_names})
            local = [*head, Operator(remote, (head[-1].name,), samples), tail[0]._replace(inputs=(remote.name,))]
            with closing(remote), LocalExecutor([*local, *tail[1:]], seconds).running() as batches:
                yield batches
                job.metrics.ended_at = time.perf_counter()
        del seconds[remote.name]  # it only waits

    def _check_prefill_pool(self) -> None:
        task = self._job.plan.stages[self._split.middle[0].name].plan.task
        if not self._job.options.cache.storage:
            raise Refusal("executor.prefill_workers hands prompts over through cache.storage, which is not set.")
        if not task or task.config.input_kind is InputKind.SPEECH:
            raise Refusal("executor.prefill_workers needs a DAG that starts with one step, of a model with prompts.")
        if task.spec.reads_every_position:
            raise Refusal(
                "Scores and mean embeddings compute every position again. Leave executor.prefill_workers out."
            )

    def _start_workers(self, cluster: Cluster) -> WorkerPool:
        job, (head, middle, tail) = self._job, self._split
        resources = plan_resources(job.options, cluster.nodes())
        config = WorkerConfig(
            options=resources.options,
            dataset=job.dataset.outline(),
            identity=identity_of(job.plan),
            nodes={name for stage, _, _ in (*head, *middle) for name in stage.node_names},
            entry=head[-1].name,
            exits=tail[0].inputs,
            folder=str(Path.cwd()),
            python_path=sys.path,
            home=os.environ.get("HOME") if cluster.is_ours else None,
        )
        return WorkerPool(cluster, resources, config)
