"""What the engine needs of a model whose keys and values lie in its pages."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from pipeline.backends.protocol import Backend, Batch, LayerCache
from pipeline.core.step import KvRows, PendingOutputs, Step
from pipeline.models.architecture import Architecture


class PagedModel(ABC):
    layers: Sequence[Any]  # each has an `attention`
    fuses_gate = True
    takes_placeholders = True  # whether a step may hold output placeholders, as overlap scheduling needs
    not_paged = ""  # the reason, for a model that keeps its own state

    def __init__(self, architecture: Architecture, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        self._caches: list[LayerCache] = []

    @property
    def row_bytes(self) -> list[int]:
        return [self.backend.slot_bytes(layer.attention) for layer in self.layers]

    def allocate_cache(self, slots: int) -> None:
        self._caches = self._new_caches(self.layers, slots)

    def run(self, step: Step) -> PendingOutputs:
        with self.backend.active():
            return self._run(step, self.layers, self._caches)

    def read_kv(self, slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        with self.backend.active():
            return self.backend.read_kv(self._caches, slots)

    def stage_kv(self, rows: KvRows) -> Any:
        return self.backend.stage_kv(rows)

    def profile_run(self, steps: Iterable[Step], slots: int) -> None:
        """Run steps for their memory alone."""
        layers = self._profiled_layers()
        caches = self._new_caches(layers, slots)
        with self.backend.active():
            for step in steps:
                self._run(step, layers, caches)

    def close(self) -> None:  # noqa: B027
        """Let go of what lives outside this process."""

    @abstractmethod
    def _run(self, step: Step, layers: Sequence[Any], caches: Sequence[LayerCache]) -> PendingOutputs: ...

    def _profiled_layers(self) -> Sequence[Any]:
        return self.layers

    def _new_caches(self, layers: Sequence[Any], slots: int) -> list[LayerCache]:
        with self.backend.active():
            return [self.backend.layer_cache(layer.attention, slots) for layer in layers]

    def _arrived(
        self, step: Step, batch: Batch, layers: Sequence[Any], caches: Sequence[LayerCache]
    ) -> Iterator[tuple[Any, LayerCache]]:
        """Each layer and its cache, once that has what the step loads. Later layers load meanwhile."""
        for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
            if step.wait_for_layer:
                self.backend.load_kv(cache, batch, step.wait_for_layer(index))
            yield layer, cache
