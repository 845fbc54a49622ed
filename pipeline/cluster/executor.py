"""Runs a DAG with its middle on Ray. The rest runs here, as on one machine."""

import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from pipeline.cluster.connection import Cluster, connected
from pipeline.cluster.driver import Remote
from pipeline.cluster.resource_plan import plan_staff
from pipeline.cluster.split import split
from pipeline.cluster.worker import Brief
from pipeline.cluster.worker_pool import Crew
from pipeline.core import machine
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal
from pipeline.plan.job import Job


class RayExecutor:
    def __init__(self, stages: Sequence[Stage], job: Job) -> None:
        self._job, self._split, options = job, split(stages), job.options
        if not find_spec("ray"):
            raise Refusal("executor=ray needs Ray. Run: pip install 'prefold[ray]'")
        if (options.executor.address or "").startswith("ray://"):
            raise Refusal("Ray Data does not work through ray://. Run this on a node of the cluster, with HOST:PORT.")
        if ":" in (options.hardware.device or ""):
            raise Refusal("Ray gives each worker its GPU. Leave hardware.device out, and set CUDA_VISIBLE_DEVICES.")
        for stage in self._split.middle:
            if type(stage).summary is not Stage.summary and not type(stage).__module__.startswith("stages."):
                raise Refusal(f"The node {stage.name!r} would run on the workers, so its summary would see no row.")
        if options.executor.prefill_workers:
            self._check_prefill_pool()

    @contextmanager
    def running(self) -> Iterator[Batches]:
        job, (head, middle, tail), options = self._job, self._split, self._job.options
        everyone = (options.executor.workers or 1) + options.executor.prefill_workers
        cores = max(machine.usable_cores(), everyone * (options.hardware.threads or 1))
        with connected(options.executor.address, cores) as cluster:
            remote = Remote(job, self._split, crew := self._hire(cluster))
            tail[0].inputs = [remote]
            job.metrics.facts["workers"] = crew.size
            job.metrics.stage_seconds.update({stage.name: 0.0 for stage in (*head, *middle)})
            with closing(remote), LocalExecutor([*head, remote, *tail], job.metrics.stage_seconds).running() as batches:
                yield batches
                job.metrics.ended_at = time.perf_counter()
        del job.metrics.stage_seconds[remote.name]  # it only waits

    def _check_prefill_pool(self) -> None:
        first = self._split.middle[0]
        if not self._job.options.cache.storage:
            raise Refusal("executor.prefill_workers hands prompts over through cache.storage, which is not set.")
        if not first.runs_model or first.step.checkpoint.architecture.sound_positions:
            raise Refusal("executor.prefill_workers needs a DAG that starts with one step, of a model with prompts.")
        if first.step.reads_every_position:
            raise Refusal(
                "Scores and mean embeddings compute every position again. Leave executor.prefill_workers out."
            )

    def _hire(self, cluster: Cluster) -> Crew:
        job, (head, middle, tail) = self._job, self._split
        staff = plan_staff(job.options, cluster.nodes())
        first, between, ends = ([stage.name for stage in stages] for stages in (head, middle, tail[0].inputs))
        place = str(Path.cwd()), sys.path, os.environ.get("HOME") if cluster.is_ours else None
        return Crew(
            cluster, staff, Brief(staff.options, job.dataset.outline(), job.identity, first, between, ends, *place)
        )
