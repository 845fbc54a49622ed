"""Copies KV between the device and the lower tiers, in background threads.

Only the model's thread touches the device's pool. It reads slots before the step that would overwrite them, and writes
loaded ones when it reaches their layer. Timing never changes what the scheduler sees: a copy counts as done from when
it is ordered, and whoever needs its result waits for it.
"""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np

from pipeline.cache.pool import PagePool
from pipeline.core.step import FillRows, KvRows, StateRows
from pipeline.errors import BrokenRun, first_line

T = TypeVar("T")
PendingRows = Callable[[], list[KvRows]]  # waits for a copy, and returns its rows in each layer

TRANSFER_BYTES = 32 * 2**20
MAX_BYTES_IN_FLIGHT = 256 * 2**20
LAYERS_AHEAD = 4
STORAGE_THREADS = 4


class Device(Protocol):
    """The model's side of a copy."""

    @property
    def row_bytes(self) -> list[int]:
        """The size of one token's KV in each layer."""

    @property
    def state_bytes(self) -> list[int]:
        """The size of one state in each recurrent layer."""

    def read_state(self, slot: int) -> Callable[[], StateRows]:
        """The same as `read_kv`, for a slot of the state pool."""

    def read_kv(self, slots: Sequence[int]) -> PendingRows:
        """Start to copy these slots as the steps so far leave them. Any thread may wait with the function returned."""

    def stage_kv(self, shape: tuple[int, int], fill: FillRows) -> Any:
        """Have `fill` write one layer's rows where a step can take them into the pool. Any thread may call it."""


class HostPool(PagePool):
    """The memory of the host tier, empty if that is off. A page holds one token, so no prefix wastes any."""

    def __init__(self, tokens: int, row_bytes: Sequence[int]) -> None:
        super().__init__(tokens, 1)
        self.layers = [np.empty((tokens, width), np.uint8) for width in row_bytes]


@dataclass
class _Transfer:
    """One copy off the device, which gathers the slots of many nodes."""

    slots: "array[int]" = field(default_factory=lambda: array("i"))
    host_indexes: list[int] = field(default_factory=list)  # into `slots`, of those that go to the host
    host_slots: list[int] = field(default_factory=list)
    rows: Future[list[KvRows]] = field(default_factory=Future)


class Controller:
    def __init__(self, device: Device, host: HostPool) -> None:
        self.token_bytes = sum(device.row_bytes)
        self._device, self.host = device, host
        self._transfer_tokens = max(1, TRANSFER_BYTES // self.token_bytes)
        self._writer, self._loader = ThreadPoolExecutor(1, "cache-write"), ThreadPoolExecutor(1, "cache-load")
        self._storers = ThreadPoolExecutor(STORAGE_THREADS, "cache-store")
        self.fetchers = ThreadPoolExecutor(STORAGE_THREADS, "cache-fetch")
        self._pending = _Transfer()  # still gathering slots
        # The copies that have started and are not yet acknowledged, oldest first.
        self._transfers: deque[_Transfer] = deque()
        self._stores: deque[tuple[Future[None], int]] = deque()

    def to_host(self, slots: Sequence[int], host_slots: Sequence[int]) -> None:
        """Order a copy to the host. It holds `host_slots` until it is acknowledged, so nothing reuses them early."""
        self.host.retain(host_slots)
        for start in range(0, len(slots), self._transfer_tokens):
            part = slice(start, start + self._transfer_tokens)
            transfer, indexes = self._gather(slots[part])
            transfer.host_indexes += indexes
            transfer.host_slots += host_slots[part]

    def to_storage(self, slots: Sequence[int], claim: Callable[[PendingRows], Callable[[], None]]) -> None:
        """Order a copy to storage. `claim` takes the rows to come, and returns the work that writes them."""
        transfer, indexes = self._gather(slots)

        def rows() -> list[KvRows]:
            return [layer[indexes.start : indexes.stop] for layer in transfer.rows.result()]

        self._stores.append((self._storers.submit(claim(rows)), len(slots)))

    def read_state(self, slot: int) -> Future[StateRows]:
        """Start to copy a state off the device."""
        return self._writer.submit(wait_for_copy(partial(self._device.read_state, slot)))

    def store_state(self, write: Callable[[], None]) -> None:
        self._stores.append((self._storers.submit(write), -(-sum(self._device.state_bytes) // self.token_bytes)))
        self.dispatch()  # an older write may wait for the pending transfer, and `acknowledge` for that write
        self.acknowledge()

    def load(self, parts: Sequence["array[int] | list[KvRows]"], host_slots: set[int]) -> Callable[[int], Any]:
        """Start to load host slots and stored rows. Returns `Step.wait_for_layer`, which takes the layers in order."""
        writes = [transfer.rows for transfer in self._transfers if not host_slots.isdisjoint(transfer.host_slots)]
        layers, staged = len(self._device.row_bytes), dict[int, Future[Any]]()
        edges = [0, *accumulate(len(part[0] if isinstance(part, list) else part) for part in parts)]

        def fill(layer: int, rows: KvRows) -> None:
            for part, start, end in zip(parts, edges, edges[1:], strict=False):
                if isinstance(part, list):
                    rows[start:end] = part[layer]
                else:  # in its default mode, `take` goes through a buffer
                    self.host.layers[layer].take(part, 0, rows[start:end], mode="clip")

        def stage(layer: int) -> Any:
            for write in writes:
                write.result()
            return self._device.stage_kv((edges[-1], self.host.layers[layer].shape[1]), partial(fill, layer))

        def wait_for_layer(layer: int) -> Any:
            if (ahead := layer + LAYERS_AHEAD) < layers:
                staged[ahead] = self._loader.submit(stage, ahead)
            return wait_for_copy(staged.pop(layer).result)

        staged |= {layer: self._loader.submit(stage, layer) for layer in range(min(LAYERS_AHEAD, layers))}
        return wait_for_layer

    def dispatch(self) -> None:
        """Start the pending transfer. Call it before the next step runs, which may overwrite its slots."""
        transfer, self._pending = self._pending, _Transfer()
        if transfer.slots:
            self._transfers.append(transfer)
            try:
                self._writer.submit(self._write, transfer, wait_for_copy(partial(self._device.read_kv, transfer.slots)))
            except BaseException as error:
                transfer.rows.set_exception(error)
                raise
            self.acknowledge()

    def acknowledge(self, max_bytes: int = MAX_BYTES_IN_FLIGHT, storage: bool = True) -> None:
        """Retire the copies that are done, and wait for more until at most `max_bytes` are in flight."""
        tokens = sum(len(transfer.slots) for transfer in self._transfers)
        while self._transfers and (self._transfers[0].rows.done() or tokens * self.token_bytes > max_bytes):
            wait_for_copy(self._transfers[0].rows.result)
            transfer = self._transfers.popleft()
            tokens -= len(transfer.slots)
            self.host.release(transfer.host_slots)
        # The last of these may wait for a transfer that is still pending.
        tokens = sum(count for _, count in self._stores) - len(self._pending.slots)
        while storage and self._stores and (self._stores[0][0].done() or tokens * self.token_bytes > max_bytes):
            written, count = self._stores.popleft()
            wait_for_copy(written.result)
            tokens -= count

    def wait_for_writes(self, storage: bool = True) -> None:
        self.dispatch()
        self.acknowledge(0, storage)

    def close(self) -> None:
        """Cancel the copies that have not begun, and wait for the others."""
        for transfer in (self._pending, *self._transfers):
            transfer.rows.cancel()
        for wait in (False, True):  # cancel in every pool before waiting for any
            for threads in (self._loader, self._writer, self._storers, self.fetchers):
                threads.shutdown(wait, cancel_futures=True)

    def _gather(self, slots: Sequence[int]) -> tuple[_Transfer, range]:
        if len(self._pending.slots) + len(slots) > self._transfer_tokens:
            self.dispatch()
        start = len(self._pending.slots)
        self._pending.slots.extend(slots)
        return self._pending, range(start, start + len(slots))

    def _write(self, transfer: _Transfer, wait: PendingRows) -> None:
        if not transfer.rows.set_running_or_notify_cancel():
            return
        try:
            layers = wait()
            if transfer.host_indexes:
                slots, indexes = np.array(transfer.host_slots), np.array(transfer.host_indexes)
                for pool, rows in zip(self.host.layers, layers, strict=True):
                    pool[slots] = rows if len(indexes) == len(rows) else rows[indexes]
            transfer.rows.set_result(layers)
        except BaseException as error:
            transfer.rows.set_exception(error)


def wait_for_copy(wait: Callable[[], T]) -> T:
    """Call `wait`, and turn its failure into one that ends the job with a message."""
    try:
        return wait()
    except (BrokenRun, MemoryError):
        raise
    except Exception as error:
        raise BrokenRun(f"A copy between the cache's tiers failed: {first_line(error)}") from error
