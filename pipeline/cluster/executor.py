"""Runs a DAG with its middle on Ray. The rest runs here, as on one machine."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

from pipeline.cluster.connection import Cluster, connected
from pipeline.cluster.driver import RemoteStage
from pipeline.cluster.resource_plan import plan_resources
from pipeline.cluster.worker import WorkerConfig
from pipeline.cluster.worker_pool import WorkerPool
from pipeline.core import machine
from pipeline.dag.executor import LocalExecutor
from pipeline.dag.stage import Batches, Operator
from pipeline.errors import Refusal
from pipeline.plan.fingerprint import identity_of
from pipeline.plan.job import Job


class RayExecutor:
    def __init__(self, operators: list[Operator], job: Job) -> None:
        self._job, options = job, job.options
        self._head, self._middle, self._tail = _split(operators)
        if not find_spec("ray"):
            raise Refusal("executor=ray needs Ray. Run: pip install 'prefold[ray]'")
        if (options.executor.address or "").startswith("ray://"):
            raise Refusal("Ray Data does not work through ray://. Run this on a node of the cluster, with HOST:PORT.")
        if ":" in (options.hardware.device or ""):
            raise Refusal("Ray gives each worker its GPU. Leave hardware.device out, and set CUDA_VISIBLE_DEVICES.")
        for stage, _, _ in self._middle:
            if not stage.summary.__module__.startswith(("pipeline.", "stages.")):
                raise Refusal(f"The node {stage.name!r} would run on the workers, so its summary would see no row.")
        if options.executor.prefill_workers:
            self._check_prefill_pool()

    @contextmanager
    def running(self) -> Iterator[Batches]:
        job, options, head, tail = self._job, self._job.options, self._head, self._tail
        all_workers = (options.executor.workers or 1) + options.executor.prefill_workers
        cores = max(machine.usable_cores(), all_workers * (options.hardware.threads or 1))
        nodes = [name for operator in (*head, *self._middle) for name in job.plan.stages[operator.name].node_names]
        with connected(options.executor.address, cores) as cluster:
            pool, samples = self._start_workers(cluster, nodes), job.plan.stages[tail[0].name].upstream.samples
            remote, seconds = RemoteStage(job, pool, head[-1].samples, samples), job.metrics.stage_seconds
            job.metrics.cluster["workers"] = pool.size
            local = [*head, Operator(remote, (head[-1].name,), samples), tail[0]._replace(inputs=(remote.name,))]
            with closing(remote), LocalExecutor([*local, *tail[1:]], seconds).running() as batches:
                yield batches
                job.metrics.ended_at = time.perf_counter()
        del seconds[remote.name]  # it only waits

    def _check_prefill_pool(self) -> None:
        task = self._job.plan.stages[self._middle[0].name].plan.task
        if not self._job.options.cache.storage:
            raise Refusal("executor.prefill_workers hands prompts over through cache.storage, which is not set.")
        if not task or task.config.input_kind == "speech":
            raise Refusal("executor.prefill_workers needs a DAG that starts with one step, of a model with prompts.")
        if task.spec.reads_every_position:
            raise Refusal(
                "Scores and mean embeddings compute every position again. Leave executor.prefill_workers out."
            )

    def _start_workers(self, cluster: Cluster, nodes: list[str]) -> WorkerPool:
        job, resources = self._job, plan_resources(self._job.options, cluster.nodes())
        config = WorkerConfig(
            options=resources.options,
            dataset=job.dataset.outline(),
            identity=identity_of(job.plan),
            nodes=nodes,
            entry=self._head[-1].name,
            exits=self._tail[0].inputs,
            folder=str(Path.cwd()),
            python_path=sys.path,
            home=os.environ.get("HOME") if cluster.is_ours else None,
        )
        return WorkerPool(cluster, resources, config)


def _split(operators: list[Operator]) -> tuple[list[Operator], list[Operator], list[Operator]]:
    """The DAG's head, middle and tail. Every row leaves from the head's last stage, and returns to the tail's first.

    The middle runs on the workers. It is as short as it can be, so that other stages see all rows, as on one machine.
    A text is split and gathered there too, so that only whole rows travel.
    """
    models = [index for index, operator in enumerate(operators) if operator.stage.runs_model]
    if not models:
        raise Refusal("No stage of this DAG runs a model, so executor=ray would have no work. Leave it out.")
    stages = [operator.stage.planned for operator in operators]
    remote = [*models, *(index for index, stage in enumerate(stages) if stage.split or stage.plan.gathers)]
    cuts = [index for index in range(len(operators)) if _is_cut(operators, index)]
    first = max(index for index in cuts if index < min(remote))
    last = min(index for index in cuts if index > max(remote))
    return operators[: first + 1], operators[first + 1 : last], operators[last:]


def _is_cut(operators: list[Operator], index: int) -> bool:
    """Whether every path from the first stage to the last goes through this one."""
    earlier = {operator.name for operator in operators[:index]}
    return all(earlier.isdisjoint(later.inputs) for later in operators[index + 1 :])
