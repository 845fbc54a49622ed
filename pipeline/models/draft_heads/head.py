"""The base class of draft heads: one decoder layer with its own KV cache, and a language-model head.

A head's entry at position i combines the model's hidden state at i with the token at i + 1, and predicts the token at i
+ 2. To draft further tokens, the head uses its own output in place of the model's next hidden state.
"""

from abc import ABC, abstractmethod
from typing import Any, Protocol

import numpy as np

from pipeline.backends.protocols import Activations, Head, LayerCache, Table
from pipeline.core.step import Step
from pipeline.models.architecture import LayerSpec
from pipeline.models.decoder import Decoder
from pipeline.models.layers.attention import AttentionInputs, AttentionSpec
from pipeline.models.layers.loader import LayerLoader
from pipeline.models.layers.parts import Project


class DraftHead(ABC):
    """In a head's step, `tokens` has the token after each position, and `logits_indexes` the entries that predict."""

    taps: tuple[int, ...]  # the model's layers whose inputs it reads
    embedding: Table
    output: Head

    def __init__(self, model: Decoder, spec: LayerSpec, loader: LayerLoader) -> None:
        """`loader` is within the head's layer."""
        assert isinstance(spec.mixer, AttentionSpec)
        self._model, self._backend, self._ops, self._spec = model, model.backend, model.backend.ops, spec.mixer
        self._mixer, self._mlp = spec.mixer.load(loader), spec.mlp.load(loader)
        self._mixer_norm = loader.norm(loader.names.mixer_norm, loader.hidden_size)
        self._mlp_norm = loader.norm(loader.names.mlp_norm, loader.hidden_size)
        self._cache: Any = None

    @property
    def slot_bytes(self) -> int:
        return self._backend.caches.slot_bytes(self._spec.attention.cache)

    @property
    def has_multimodal_rope(self) -> bool:
        return bool(self._spec.rope.axes)

    def allocate_cache(self, slots: int) -> None:
        with self._backend.active():
            self._cache = self._backend.caches.allocate(self._spec.attention.cache, slots)

    def follow(self, step: Step, source: Step) -> Activations | None:
        """Add entries for the model's own states. `source` has the same positions, in the model's cache."""
        with self._backend.active():
            inputs = self._prepare(step)
            return self._forward(self._model_states(source, self._cache, inputs), inputs)

    def go_on(self, step: Step, results: Activations, rows: list[int]) -> Activations | None:
        """Draft one token further: add an entry for each of these `rows` of the head's last `results`."""
        with self._backend.active():
            return self._forward(self._fed_back(results[self._ops.upload(np.array(rows))]), self._prepare(step))

    def predict(self, results: Activations) -> list[int]:
        """The likeliest token of each row. Any token will do where the logits are not finite."""
        with self._backend.active():
            return [max(token, 0) for token in self._backend.sampler.argmax(results, self.output)]

    @abstractmethod
    def _model_states(self, source: Step, cache: LayerCache, inputs: AttentionInputs) -> Activations:
        """The states to join to the tokens. The slots that `inputs` will write to `cache` are free until then."""

    @abstractmethod
    def _join(self, embedded: Activations, states: Activations) -> tuple[Project, Activations]:
        """The input of attention, and the residual stream."""

    def _fed_back(self, results: Activations) -> Activations:
        return self._ops.normalise(results, self.output[1])

    def _prepare(self, step: Step) -> AttentionInputs:
        return self._spec.prepare(self._backend, self._backend.attention.prepare(step), step.logits_indexes)

    def _forward(self, states: Activations, inputs: AttentionInputs) -> Activations | None:
        ops, step = self._ops, inputs.batch.step
        project, x = self._join(ops.embed(self.embedding, ops.upload(np.array(step.tokens, np.int32))), states)
        written = self._mixer.write(project, self._cache, inputs)
        if not step.logits_indexes:
            return None
        rows = ops.upload(np.array(step.logits_indexes, np.int64))
        attended = self._mixer.read([part[rows] for part in written], self._cache, inputs)
        x = ops.linear(attended, self._mixer.output, add_to=x[rows])
        return self._mlp.forward(x, self._mlp_norm, ops.linear, x)


class StoredHead(Protocol):
    """A draft head that has been checked against the model, and is not loaded yet."""

    def fetch(self) -> int:
        """Fetch the head's weights, and return the number of parameters. Until then only configs are read."""

    def load(self, model: Decoder) -> DraftHead: ...
