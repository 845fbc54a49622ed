"""The job's pools of workers."""

import logging
from contextlib import suppress
from dataclasses import replace

from pipeline.cluster.connection import Cluster
from pipeline.cluster.resource_plan import Staff
from pipeline.cluster.worker import Brief, PrefillWorker, Worker
from pipeline.errors import BrokenRun

# Ray Data keeps about 700 bytes on the driver for each block, until its dataset ends.
MOST_BLOCKS = 2**19


class Crew:
    def __init__(self, cluster: Cluster, staff: Staff, brief: Brief) -> None:
        self._cluster, self._staff, self._brief = cluster, staff, brief
        self._prefilling, self.workers = staff.options.executor.prefill_workers, staff.workers
        self._open()

    @property
    def size(self) -> int:
        return self.workers + self._prefilling

    def renew(self, has_failed: bool) -> bool:
        """Start afresh, if need be. Ray restarts a dead worker, but would wait for ever for the room to do it."""
        workers = min(self._staff.room(self._cluster.nodes()) - self._prefilling, self._staff.workers)
        if workers >= self.workers and self.stream.blocks < MOST_BLOCKS and not has_failed:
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
        from pipeline.cluster.stream import Pool, Stream  # Ray is an extra

        staff, options = self._staff, self._brief.options
        pools = [Pool(Worker, self.workers, staff.cores, staff.gpus, self._brief)]
        if self._prefilling:
            storing = replace(options, cache=replace(options.cache, write_policy="write_through"))
            brief = replace(self._brief, options=storing)
            pools.insert(0, Pool(PrefillWorker, self._prefilling, staff.cores, staff.gpus, brief))
        self.stream = Stream(pools)
