"""Moves a cache's rows to and from the host through pinned memory, on streams of their own."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.core.step import KvRows


class Staged(NamedTuple):
    rows: Tensor
    arrived: Any  # an event


class Transfers:
    def __init__(self, device: torch.device) -> None:
        self._device, self._on_gpu = device, device.type == "cuda"
        self._module = torch.get_device_module(device)
        self._down, self._up = self._module.Stream(), self._module.Stream()

    def download(self, layers: list[Tensor]) -> Callable[[], list[KvRows]]:
        self._down.wait_stream(self._module.current_stream())
        with self._module.stream(self._down):
            copies = [each.to("cpu", non_blocking=True) for each in layers]  # torch pins these
            (copied := self._module.Event()).record()

        def wait() -> list[KvRows]:
            copied.synchronize()
            layers.clear()  # only now may the model's stream reuse their memory
            return [each.flatten(1).view(torch.uint8).numpy() for each in copies]

        return wait

    def stage(self, rows: KvRows) -> Staged:
        host = torch.from_numpy(rows)
        with self._module.stream(self._up):
            staged = (host.pin_memory() if self._on_gpu else host).to(self._device, non_blocking=True)
            (arrived := self._module.Event()).record()
        return Staged(staged, arrived)

    def receive(self, staged: Staged) -> Tensor:
        """The model's stream waits for them. The host does not."""
        staged.arrived.wait(stream := self._module.current_stream())
        if self._on_gpu:
            staged.rows.record_stream(stream)
        return staged.rows
