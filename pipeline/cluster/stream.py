"""Streams shards through Ray Data, which places the workers, gives each its shards, and retries those that fail."""

import logging
import warnings
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import ray
from ray.data import ActorPoolStrategy, DataContext, Datasource, ReadTask
from ray.data.block import BlockMetadata
from ray.exceptions import RayError, RayTaskError
from ray.util.queue import Queue

from pipeline.cluster.worker import Worker, WorkerConfig
from pipeline.errors import PipelineError, WorkersLost, first_line

RETRIES = 3  # limited, since a shard may kill every worker that runs it
FIRST_READ = "first read"  # the queue's first item, so that a read can tell if Ray has restarted it


class ActorPool(NamedTuple):
    kind: type[Worker]
    size: int
    cores: int
    gpus: int
    config: WorkerConfig


class _ShardSource(Datasource):
    """One endless read of the driver's queue. A Ray dataset for each window would load the model each time."""

    def __init__(self, queue: Queue) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._queue = queue

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, *_: Any, **__: Any) -> list[ReadTask]:
        queue = self._queue

        def read() -> Iterator[pa.Table]:
            if queue.empty() or not isinstance(queue.get(), str):  # Ray would skip as many shards as it has had
                raise WorkersLost("Ray's process that takes rows from the driver has died. Run the job again.")
            while True:
                yield queue.get()

        return [ReadTask(read, BlockMetadata(num_rows=None, size_bytes=None, input_files=None, exec_stats=None))]


class _KillableWorker:
    """Registers its actor, for `Stream.close` to kill. Ray Data would let it finish, on cores that are needed."""

    def __init__(self, pool: ActorPool, actors: Queue) -> None:
        actors.put(ray.get_runtime_context().current_actor)  # fails once the stream is closed
        self._worker = pool.kind(pool.config)

    def __call__(self, block: pa.Table) -> Iterator[pa.Table]:
        yield from self._worker(block)


class Stream:
    """One Ray dataset, in which each shard passes through the pools in turn."""

    def __init__(self, pools: Sequence[ActorPool]) -> None:
        # On the driver's node, so that no worker's death loses a shard that is waiting.
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        self._queue, self._actors = (Queue(actor_options={"num_cpus": 0, "label_selector": here}) for _ in range(2))
        self._queue.put(FIRST_READ)
        self.blocks = 0
        with DataContext.current(_context()), warnings.catch_warnings(action="ignore"):  # of the bound on retries
            data = ray.data.read_datasource(
                _ShardSource(self._queue), num_cpus=0, override_num_blocks=1, label_selector=here
            )
            for pool in pools:
                data = data.map_batches(
                    _KillableWorker,
                    batch_size=None,
                    batch_format="pyarrow",
                    compute=ActorPoolStrategy(size=pool.size, max_tasks_in_flight_per_actor=1),
                    fn_constructor_args=[pool, self._actors],
                    num_cpus=pool.cores,
                    num_gpus=pool.gpus,
                    max_restarts=-1,
                    max_task_retries=RETRIES,
                )
        self._data = data

    def send(self, block: pa.Table) -> None:
        self._queue.put(block)

    def receive(self) -> Iterator[pa.Table]:
        try:
            for block in self._data.iter_batches(batch_size=None, batch_format="pyarrow", prefetch_batches=0):
                self.blocks += 1
                yield block
        except RayError as error:
            cause = error.cause if isinstance(error, RayTaskError) else error
            if isinstance(cause, RayError):
                raise WorkersLost(
                    f"A worker keeps dying, perhaps for want of memory, or Ray cannot go on: {first_line(cause)}"
                ) from None
            if isinstance(error, RayTaskError) and not isinstance(cause, PipelineError | MemoryError):
                cause.add_note(f"On a worker:\n{error}")
            raise cause from None

    def close(self) -> None:
        """Kill the queues and the workers. The read then fails, which ends `receive`."""
        workers = self._actors.get_nowait_batch(self._actors.qsize())
        self._actors.shutdown(force=True)
        self._queue.shutdown(force=True)
        for worker in workers:
            ray.kill(worker, no_restart=True)


def _context() -> DataContext:
    logging.getLogger("ray.data").setLevel(logging.CRITICAL)
    context = DataContext.get_current().copy()
    context.target_max_block_size = 1  # every block goes on at once, and alone
    # Or a worker would wait a tenth of a second after every other block. The driver bounds the shards in flight.
    context._max_num_blocks_in_streaming_gen_buffer = None  # type: ignore[assignment]
    context.enable_progress_bars = context.enable_operator_progress_bars = context.print_on_execution_start = False
    context.raise_original_map_exception = True
    context.execution_no_progress_timeout_s = -1
    return context
