"""Copies keys and values between the tiers, in the background.

Only the model's thread touches the device's pool. It takes rows out before the step that would overwrite them, and puts
rows in when it reaches their layer. Workers do the rest. No timing decides what the scheduler sees: a copy counts from
when it is ordered, and whoever needs it waits for it.
"""

from array import array
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from pipeline.cache.pool import PagePool
from pipeline.core.step import KvRows
from pipeline.errors import BrokenRun, first_line

T = TypeVar("T")

TRANSFER_BYTES = 32 * 2**20
MOST_BYTES_IN_FLIGHT = 256 * 2**20
LAYERS_AHEAD = 4
STORAGE_THREADS = 4


class Device(Protocol):
    @property
    def row_bytes(self) -> list[int]:
        """Of one token, in each layer."""

    def read_kv(self, slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        """As they are after the steps so far. The function waits for the copy, in any thread."""

    def stage_kv(self, rows: KvRows) -> Any:
        """In any thread: bring one layer's rows to where a step can put them in the pool."""


class HostPool(PagePool):
    """Its pages hold one token each, so a prefix of any length wastes nothing."""

    def __init__(self, tokens: int, row_bytes: Sequence[int]) -> None:
        super().__init__(tokens, 1)
        self.layers = [np.empty((tokens, width), np.uint8) for width in row_bytes]


@dataclass
class _Transfer:
    """Many nodes' rows, gathered into one copy off the device."""

    slots: "array[int]" = field(default_factory=lambda: array("i"))
    places: list[int] = field(default_factory=list)  # among `slots`, of those that go to the host
    host_slots: list[int] = field(default_factory=list)
    rows: Future[list[KvRows]] = field(default_factory=Future)


class Controller:
    def __init__(self, device: Device, host: HostPool | None) -> None:
        self.token_bytes = sum(device.row_bytes)
        self._device, self._host = device, host
        self._transfer_tokens = max(1, TRANSFER_BYTES // self.token_bytes)
        self._writer, self._loader = ThreadPoolExecutor(1, "cache-write"), ThreadPoolExecutor(1, "cache-load")
        self._storers = ThreadPoolExecutor(STORAGE_THREADS, "cache-store")
        self._fetchers = ThreadPoolExecutor(STORAGE_THREADS, "cache-fetch")
        self._open = _Transfer()
        # Not yet acknowledged, oldest first.
        self._transfers: deque[_Transfer] = deque()
        self._stores: deque[tuple[Future[None], int]] = deque()
        self._loading: list[int] = []

    def to_host(self, slots: Sequence[int], host_slots: Sequence[int]) -> None:
        """The copy holds the host's slots until it is acknowledged, so they cannot be given away in flight."""
        assert self._host
        self._host.retain(host_slots)
        for start in range(0, len(slots), self._transfer_tokens):
            part = slice(start, start + self._transfer_tokens)
            transfer, places = self._gather(slots[part])
            transfer.places += places
            transfer.host_slots += host_slots[part]

    def to_storage(
        self, slots: Sequence[int], write: Callable[[Callable[[], list[KvRows]]], Callable[[], None]]
    ) -> None:
        """`write` takes a function that waits for the rows, and returns the work that stores them."""
        transfer, places = self._gather(slots)

        def rows() -> list[KvRows]:
            return [layer[places.start : places.stop] for layer in transfer.rows.result()]

        self._stores.append((self._storers.submit(write(rows)), len(slots)))

    def prefetch(self, fetch: Callable[[], object]) -> None:
        """Its result and its failure are dropped: the row that it is for asks again."""
        self._fetchers.submit(fetch)

    def load(self, parts: Sequence["array[int] | list[KvRows]"]) -> Callable[[int], Any]:
        """Of the host's slots, and of rows from storage. The function waits for one layer of them all, in order."""
        host_slots = [slot for part in parts if isinstance(part, array) for slot in part]
        wanted = set(host_slots)
        writes = [each.rows for each in self._transfers if not wanted.isdisjoint(each.host_slots)]
        layers, staged = len(self._device.row_bytes), dict[int, Future[Any]]()

        def stage(layer: int) -> Any:
            for write in writes:
                write.result()
            host = self._host.layers[layer] if isinstance(self._host, HostPool) else None
            rows = [part[layer] if isinstance(part, list) else np.take(host, part, 0) for part in parts]  # type: ignore[arg-type]
            return self._device.stage_kv(np.concatenate(rows))

        def wait_for_layer(layer: int) -> Any:
            if (ahead := layer + LAYERS_AHEAD) < layers:
                staged[ahead] = self._loader.submit(stage, ahead)
            return surfaced(staged.pop(layer).result)

        staged |= {layer: self._loader.submit(stage, layer) for layer in range(min(LAYERS_AHEAD, layers))}
        return wait_for_layer

    def hold(self, host_slots: Sequence[int]) -> None:
        """For a load, until the next step is planned."""
        if self._host:
            self._host.retain(host_slots)
            self._loading += host_slots

    def begin_step(self) -> None:
        if self._host:
            self._host.release(self._loading)
        self._loading = []
        self._acknowledge(MOST_BYTES_IN_FLIGHT)

    def dispatch(self) -> None:
        """Before the next step runs, since it may overwrite these slots."""
        transfer, self._open = self._open, _Transfer()
        if transfer.slots:
            self._transfers.append(transfer)
            try:
                self._writer.submit(self._write, transfer, surfaced(partial(self._device.read_kv, transfer.slots)))
            except BaseException as error:
                transfer.rows.set_exception(error)
                raise
            self._acknowledge(MOST_BYTES_IN_FLIGHT)

    def settle(self, storage: bool = True) -> None:
        """Wait for every write so far."""
        self.dispatch()
        self._acknowledge(0, storage)

    def close(self) -> None:
        """Drops what has not begun."""
        for transfer in (self._open, *self._transfers):
            transfer.rows.cancel()
        for workers in (self._loader, self._writer, self._storers, self._fetchers):
            workers.shutdown(wait=False, cancel_futures=True)
        for workers in (self._loader, self._writer, self._storers, self._fetchers):
            workers.shutdown()

    def _gather(self, slots: Sequence[int]) -> tuple[_Transfer, range]:
        if len(self._open.slots) + len(slots) > self._transfer_tokens:
            self.dispatch()
        start = len(self._open.slots)
        self._open.slots.extend(slots)
        return self._open, range(start, start + len(slots))

    def _write(self, transfer: _Transfer, wait: Callable[[], list[KvRows]]) -> None:
        if not transfer.rows.set_running_or_notify_cancel():
            return
        try:
            layers = wait()
            if self._host and transfer.places:
                slots, places = np.array(transfer.host_slots), np.array(transfer.places)
                for pool, rows in zip(self._host.layers, layers, strict=True):
                    pool[slots] = rows if len(places) == len(rows) else rows[places]
            transfer.rows.set_result(layers)
        except BaseException as error:
            transfer.rows.set_exception(error)

    def _acknowledge(self, most_bytes: int, storage: bool = True) -> None:
        """Take the copies that are done, and wait for more until at most these bytes are in flight."""
        tokens = sum(len(each.slots) for each in self._transfers)
        while self._transfers and (self._transfers[0].rows.done() or tokens * self.token_bytes > most_bytes):
            surfaced(self._transfers[0].rows.result)
            transfer = self._transfers.popleft()
            tokens -= len(transfer.slots)
            if self._host:
                self._host.release(transfer.host_slots)
        # The last of these may wait for a transfer that is still open.
        tokens = sum(count for _, count in self._stores) - len(self._open.slots)
        while storage and self._stores and (self._stores[0][0].done() or tokens * self.token_bytes > most_bytes):
            written, count = self._stores.popleft()
            surfaced(written.result)
            tokens -= count


def surfaced(wait: Callable[[], T]) -> T:
    try:
        return wait()
    except (BrokenRun, MemoryError):
        raise
    except Exception as error:
        raise BrokenRun(f"A copy between the cache's tiers failed: {first_line(error)}") from error
