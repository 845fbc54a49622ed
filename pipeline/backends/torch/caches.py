"""The layers' caches as torch tensors. Transfers to and from the host use pinned memory, and streams of their own."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from pipeline.backends.device.attention import Batch, Copies
from pipeline.backends.specs import CacheSpec, HiddenCacheSpec
from pipeline.backends.torch.arrays import TorchArrays
from pipeline.core.step import FillRows, KvRows

Staged = tuple[Tensor, torch.Event]  # rows on the device, and the event of their arrival


@dataclass
class TorchPool:
    rows: Tensor

    def store(self, slots: Tensor, rows: Tensor, copies: Copies) -> None:
        self.rows.index_copy_(0, slots, rows)
        if copies:
            self.rows.index_copy_(0, copies[1], self.rows[copies[0]])


class TorchCaches:
    def __init__(self, xp: TorchArrays, dtype: torch.dtype, active: Callable[[], AbstractContextManager[None]]) -> None:
        self._xp, self._dtype, self._active = xp, dtype, active
        self._module = torch.get_device_module(xp.device)
        self._downloads, self._uploads = self._module.Stream(), self._module.Stream()

    def slot_bytes(self, spec: CacheSpec) -> int:
        return prod(spec.slot_shape) * self._dtype.itemsize

    def allocate(self, spec: CacheSpec, slots: int) -> TorchPool:
        slots += isinstance(spec, HiddenCacheSpec)  # a last one, for padding to write to
        # Not zeroed: attention reads only slots that were written, for its padding too.
        return TorchPool(torch.empty((slots, *spec.slot_shape), dtype=self._dtype, device=self._xp.device))

    def read(self, caches: Sequence[TorchPool], slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        index = self._xp.upload(np.array(slots, np.int64))
        layers = [cache.rows[index] for cache in caches]
        self._downloads.wait_stream(self._module.current_stream())
        with self._module.stream(self._downloads):
            copies = [layer.to("cpu", non_blocking=True) for layer in layers]  # torch pins these
            (copied := self._module.Event()).record()

        def wait() -> list[KvRows]:
            copied.synchronize()
            layers.clear()  # only now may the model's stream reuse their memory
            return [copy.flatten(1).view(torch.uint8).numpy() for copy in copies]

        return wait

    def stage(self, shape: tuple[int, int], fill: FillRows) -> Staged:
        with self._active(), self._module.stream(self._uploads):
            rows = torch.empty(shape, dtype=torch.uint8, pin_memory=self._xp.device.type == "cuda")
            fill(rows.numpy())
            staged = rows.to(self._xp.device, non_blocking=True)
            (arrived := self._module.Event()).record()
        return staged, arrived

    def load(self, cache: TorchPool, batch: Batch, staged: Staged) -> None:
        rows, arrived = staged
        arrived.wait(stream := self._module.current_stream())  # the model's stream waits, and the host does not
        if rows.is_cuda:
            rows.record_stream(stream)
        cache.store(batch.load_slots, rows.view(self._dtype).view(-1, *cache.rows.shape[1:]), None)

    def write_hidden(self, cache: TorchPool, x: Tensor, slots: Tensor, copies: Sequence[Tensor]) -> None:
        cache.rows[slots] = x[:, None].to(self._dtype)
        if copies:
            cache.rows[copies[1]] = cache.rows[copies[0]]

    def read_hidden(self, cache: TorchPool, slots: Tensor, dtype: str) -> Tensor:
        return self._xp.cast(cache.rows[slots][:, 0], dtype)
