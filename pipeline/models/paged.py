"""The base of every model that the engine runs. It owns the layers' caches, which it makes from their specs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from itertools import count
from typing import TYPE_CHECKING, Any, Self

from pipeline.backends.protocols import Activations, Backend, Batch, Buffer, LayerCache, StagedRows
from pipeline.backends.recurrence import StatePool, StateSpec
from pipeline.backends.specs import CacheSpec
from pipeline.core.step import FillRows, KvRows, PendingOutputs, StateRows, Step
from pipeline.models.architecture import Architecture
from pipeline.models.loading.heads import is_headless
from pipeline.models.loading.weights import Weights

if TYPE_CHECKING:
    from pipeline.models.draft_heads.head import DraftHead


class PagedModel(ABC):
    layers: Sequence[Any]  # of a subclass's own type. Its `cache` is a `CacheSpec`, a `StateSpec` or None
    fuses_gate = True  # whether an MLP's gate is fused into its product. This changes the bits of the KV cache
    takes_placeholders = True  # whether a step may hold output placeholders, as overlap scheduling needs
    not_paged = ""  # for a model that keeps its own state and not our pages, the reason why
    draft_head: "DraftHead | None" = None

    def __init__(self, architecture: Architecture, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        self._caches: list[LayerCache] = []
        self._states: list[StatePool] = []
        self._cached_layers: list[tuple[Any, Any]] = []  # each layer and its own cache or states, if it has any

    def run(self, step: Step) -> PendingOutputs:
        with self.backend.active():
            for slot, rows in step.state_loads:
                self.backend.recurrence.write(self._states, slot, rows)
            return self._execute(step)

    @property
    def row_bytes(self) -> list[int]:
        """The size of one token's slot in each paged cache."""
        return [self.backend.caches.slot_bytes(spec) for spec in self._specs() if isinstance(spec, CacheSpec)]

    @property
    def token_bytes(self) -> int:
        """What one token of the cache's capacity takes on the device. A draft head has as many slots as the model."""
        return sum(self.row_bytes) + (self.draft_head.slot_bytes if self.draft_head else 0)

    @property
    def state_bytes(self) -> list[int]:
        """The size of one sequence's state in each recurrent layer."""
        return [spec.slot_bytes for spec in self._specs() if isinstance(spec, StateSpec)]

    @property
    def reaches(self) -> list[int | None]:
        """For each paged cache, how far back it is read, if that is bounded and the model takes `Step.window_pages`."""
        return [None] * len(self.row_bytes)

    def allocate_cache(self, slots: int, states: int = 0, window_slots: int = 0) -> None:
        """With `window_slots`, the caches that have a reach are of that size."""
        backend, specs = self.backend, self._specs()
        paged = zip((spec for spec in specs if isinstance(spec, CacheSpec)), self.reaches, strict=False)
        with backend.active():
            self._caches = [backend.caches.allocate(spec, (reach and window_slots) or slots) for spec, reach in paged]
            self._states = [backend.recurrence.allocate(spec, states) for spec in specs if isinstance(spec, StateSpec)]
        caches, pools = iter(self._caches), iter(self._states)
        self._cached_layers = [
            (layer, next(caches if isinstance(layer.cache, CacheSpec) else pools) if layer.cache else None)
            for layer in self.layers
        ]

    def read_state(self, slot: int) -> Callable[[], StateRows]:
        with self.backend.active():
            return self.backend.recurrence.read(self._states, slot)

    def read_kv(self, slots: Sequence[int]) -> Callable[[], list[KvRows]]:
        with self.backend.active():
            return self.backend.caches.read(self._caches, slots)

    def stage_kv(self, shape: tuple[int, int], fill: FillRows) -> StagedRows:
        return self.backend.caches.stage(shape, fill)

    def profile_run(self, steps: Iterable[Step], slots: int, states: int = 0) -> None:
        """Run steps only to measure their memory, on a few layers with caches of their own."""
        model = self._miniature(slots, states)
        with self.backend.active():
            for step in steps:
                model._execute(step)

    def start_graphs(self, rows: int, page_size: int) -> str:
        """Have the backend's graphs run its decode steps of up to `rows`. If they cannot, return the reason."""
        return "only the built-in decoder can be captured"

    def close(self) -> None:  # noqa: B027
        """Release what lives outside this process."""

    @abstractmethod
    def _execute(self, step: Step) -> PendingOutputs: ...

    def _load_vocabulary(self, weights: Weights) -> None:
        """Load the embedding table and the language-model head, unless transformers' modules hold them."""
        loader, architecture = self.backend.weights, self.architecture
        embedding, shape = "model.embed_tokens", (architecture.vocabulary_size, architecture.hidden_size)
        # No task asks a headless model for logits, so its table may stand in.
        if (architecture.tied_head and "lm_head.weight" not in weights) or is_headless(weights):
            self.head = loader.matrix([shared := weights.matrix(embedding, *shape)])
            self.embedding = loader.table(shared, self.head)
        else:
            self.head = loader.matrix([weights.matrix("lm_head", *shape)])
            self.embedding = loader.table(weights.matrix(embedding, *shape))

    def _embed(self, batch: Batch, tokens: Buffer) -> Activations:
        """The tokens' embeddings, with an encoder's in place of media placeholders."""
        x, scale = self.backend.ops.embed(self.embedding, tokens), self.architecture.embedding_scale
        x = x * scale if scale else x
        for at, rows, first, end in batch.step.embeddings:
            x[at : at + end - first] = rows[first:end, : x.shape[1]]  # any further columns are for later layers
        return x

    def _miniature(self, slots: int, states: int) -> Self:
        """A copy with a few of the layers, and caches of its own."""
        model = copy(self)
        model.layers = self._profiled_layers()
        PagedModel.allocate_cache(model, slots, states)  # not an override, which may tell other ranks to allocate
        return model

    def _profiled_layers(self) -> Sequence[Any]:
        return self.layers

    def _specs(self) -> list[CacheSpec | StateSpec | None]:
        return [layer.cache for layer in self.layers]

    def _loaded_layers(self, batch: Batch) -> Iterator[tuple[Any, Any]]:
        """The `_cached_layers`, each once its cache has the slots that the step loads. Others load meanwhile."""
        indexes = count()
        for layer, cache in self._cached_layers:
            if batch.step.wait_for_layer and isinstance(layer.cache, CacheSpec):
                self.backend.caches.load(cache, batch, batch.step.wait_for_layer(next(indexes)))
            yield layer, cache
