"""A job's workers, which are restarted together when a machine leaves or their stream fails or grows old."""

import logging
from contextlib import suppress
from dataclasses import replace

from pipeline.cluster.connection import Cluster
from pipeline.cluster.resource_plan import ResourcePlan, workers_that_fit
from pipeline.cluster.worker import PrefillWorker, Worker, WorkerConfig
from pipeline.errors import BrokenRun

# Ray Data keeps about 700 bytes on the driver for each block, until its dataset ends.
MAX_BLOCKS = 2**19


class WorkerPool:
    def __init__(self, cluster: Cluster, resources: ResourcePlan, config: WorkerConfig) -> None:
        self._cluster, self._resources, self._config = cluster, resources, config
        self._prefilling, self.workers = resources.options.executor.prefill_workers, resources.workers
        self._open()

    @property
    def size(self) -> int:
        return self.workers + self._prefilling

    def renew(self, has_failed: bool) -> bool:
        """Open a new stream if one is needed, and say so. Ray itself would wait for ever for a lost machine's room."""
        room = workers_that_fit(self._cluster.nodes(), self._resources.cores, self._resources.gpus)
        workers = min(room - self._prefilling, self._resources.workers)
        if workers >= self.workers and self.stream.blocks < MAX_BLOCKS and not has_failed:
            return False
        if workers < 1:
            raise BrokenRun("The cluster has lost the machines that this job needs. Add some, and run it again.")
        if workers < self.workers:
            logging.getLogger("prefold").warning(f"Warning: a machine has left. Workers that go on: {workers}.")
        self.workers, old = workers, self.stream
        self._open()
        with suppress(Exception):
            old.close()
        return True

    def close(self) -> None:
        with suppress(Exception):  # the cluster may be gone, and what ended the job matters more
            self.stream.close()

    def _open(self) -> None:
        from pipeline.cluster.stream import ActorPool, Stream  # Ray is an extra

        resources, options = self._resources, self._config.options
        pools = [ActorPool(Worker, self.workers, resources.cores, resources.gpus, self._config)]
        if self._prefilling:
            storing = replace(options, cache=replace(options.cache, write_policy="write_through"))
            config = replace(self._config, options=storing)
            pools.insert(0, ActorPool(PrefillWorker, self._prefilling, resources.cores, resources.gpus, config))
        self.stream = Stream(pools)
