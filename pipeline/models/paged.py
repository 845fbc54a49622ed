"""The base of every model that the engine runs. It owns the layers' caches, which it makes from their specs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from typing import Any

from pipeline.backends.protocols import Backend, Batch, LayerCache, StagedRows
from pipeline.core.step import KvRows, PendingOutputs, Step
from pipeline.models.architecture import Architecture


class PagedModel(ABC):
    layers: Sequence[Any]  # of a subclass's own type, with the `CacheSpec` that it needs as its `cache`
    fuses_gate = True  # whether an MLP's gate is fused into its product. This changes the bits of the KV cache
    takes_placeholders = True  # whether a step may hold output placeholders, as overlap scheduling needs
    not_paged = ""  # for a model that keeps its own state and not our pages, the reason why

    def __init__(self, architecture: Architecture, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        self._caches: list[LayerCache] = []

    @abstractmethod
    def prepare(self, step: Step) -> Any:
        """Do all of a step's planning and uploads, and return the inputs of `forward`."""

    @abstractmethod
    def forward(self, inputs: Any) -> PendingOutputs: ...

    def run(self, step: Step) -> PendingOutputs:
        with self.backend.active():
            return self.forward(self.prepare(step))

    @property
    def row_bytes(self) -> list[int]:
        """The size of one token's slot in each layer's cache."""
        return [self.backend.caches.slot_bytes(layer.cache) for layer in self.layers]

    def allocate_cache(self, slots: int) -> None:
        with self.backend.active():
            self._caches = [self.backend.caches.allocate(layer.cache, slots) for layer in self.layers]

    def read_kv(self, slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        with self.backend.active():
            return self.backend.caches.read(self._caches, slots)

    def stage_kv(self, rows: KvRows) -> StagedRows:
        return self.backend.caches.stage(rows)

    def profile_run(self, steps: Iterable[Step], slots: int) -> None:
        """Run steps only to measure their memory, on a few layers with caches of their own."""
        model = copy(self)
        model.layers = self._profiled_layers()
        PagedModel.allocate_cache(model, slots)  # not an override, which may tell other ranks to allocate
        with self.backend.active():
            for step in steps:
                model.forward(model.prepare(step))

    def close(self) -> None:  # noqa: B027
        """Release what lives outside this process."""

    def _profiled_layers(self) -> Sequence[Any]:
        return self.layers

    def _loaded_layers(
        self, batch: Batch, wait_for_layer: Callable[[int], StagedRows] | None
    ) -> Iterator[tuple[Any, LayerCache]]:
        """Each layer and its cache, once that has the slots that the step loads. Later layers load meanwhile."""
        for index, (layer, cache) in enumerate(zip(self.layers, self._caches, strict=True)):
            if wait_for_layer:
                self.backend.caches.load(cache, batch, wait_for_layer(index))
            yield layer, cache
