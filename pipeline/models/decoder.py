"""The decoder that the built-in text families share. It is assembled from layer specs, and knows no family."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from pipeline.backends.protocols import Activations, Backend, Batch, Buffer, Graphs, LayerCache, Norm
from pipeline.backends.recurrence import StateSpec
from pipeline.backends.specs import CacheSpec, HiddenCacheSpec
from pipeline.core.step import PendingOutputs, Step, consecutive
from pipeline.models.architecture import Architecture, LayerSpec
from pipeline.models.fused_runs import CachedLayer, FusedRun, with_fused_runs
from pipeline.models.layers.attention import AttentionSpec
from pipeline.models.layers.loader import LayerLoader
from pipeline.models.layers.mlp import MlpSpec
from pipeline.models.layers.parts import FeedForward, Linear, Mixer, MixerSpec
from pipeline.models.layers.per_layer_embeddings import PerLayerEmbeddings
from pipeline.models.loading.weights import Weights
from pipeline.models.paged import PagedModel

if TYPE_CHECKING:
    from pipeline.models.draft_heads.head import DraftHead

Branch = Callable[..., Activations]  # computes what a mixer or an MLP adds to the residual stream. It takes `add_to`


class LayerKind(NamedTuple):
    """Layers of one kind share a step's plan."""

    mixer: MixerSpec
    only_outputs: bool  # no later layer writes a cache, so only the tokens with outputs read this one's
    first_alike: int  # the first kind with this mixer


@dataclass(frozen=True)
class Layer:
    index: int
    spec: LayerSpec
    kind: int  # the index of its `LayerKind`
    cache: CacheSpec | StateSpec | None
    mixer_norm: Norm
    mixer: Mixer
    mlp_norm: Norm
    mlp: FeedForward
    after_mixer: Norm | None  # this and the next are the sandwich norms
    after_mlp: Norm | None
    scale: float | None  # of the layer's result


class Rows(NamedTuple):
    """The tokens that activations have a row for."""

    indexes: Buffer | None  # None if they are all the step's tokens, in order
    linear: Linear

    def of(self, x: Activations) -> Activations:
        return x if self.indexes is None else x[self.indexes]


class DecoderInputs(NamedTuple):
    """A prepared step: all that the forward pass reads."""

    batch: Batch
    tokens: Buffer
    plans: dict[int, Any]  # by `Layer.kind`
    every: Rows
    outputs: Rows | None  # the tokens whose logits or hidden states are wanted. Only they go on past the last write
    tap_slots: Sequence[Buffer] = ()  # for a draft head: the step's slots, and then any `copy_from` and `copy_to`


class Decoder(PagedModel):
    layers: Sequence[Layer]
    fuses_residual = True  # whether an output projection may add itself to the residual stream

    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        super().__init__(architecture, backend)
        specs, names, hidden = architecture.layers, architecture.names, architecture.hidden_size
        if any(isinstance(spec.mlp, MlpSpec) and spec.mlp.activation != "silu" for spec in specs):
            self.fuses_gate = False
        self._last_writer = max(index for index, spec in enumerate(specs) if spec.mixer.cache)
        self._kinds: list[LayerKind] = []
        self._graphs: Graphs | None = None
        self._fused: list[CachedLayer | FusedRun] = []  # the layers, if the backend may fuse some
        epsilon, offset = architecture.norm_epsilon, architecture.norm_offset
        loader = LayerLoader(weights, backend, hidden, names, epsilon, offset, self.fuses_gate)
        with backend.active():
            self._load_vocabulary(weights)
            self.final_norm = loader.norm(names.final_norm, hidden)
            self.layers = [self._layer(index, loader.within(f"layers.{index}")) for index in range(len(specs))]
            embeddings = architecture.per_layer_embeddings
            self._per_layer = PerLayerEmbeddings(embeddings, loader) if embeddings else None
        self._matrices = loader.loaded

    @property
    def reaches(self) -> list[int | None]:
        reaches = [_reach(layer.spec.mixer) for layer in self.layers if isinstance(layer.cache, CacheSpec)]
        return [*reaches, None] if self.taps else reaches

    @property
    def taps(self) -> tuple[int, ...]:
        """The layers whose inputs are kept for a draft head, side by side in one more paged cache, which comes last."""
        return self.draft_head.taps if self.draft_head else ()

    def attach(self, head: "DraftHead") -> None:
        """Store the hidden states that this draft head reads. Call it before the cache is sized."""
        self.draft_head = head

    def allocate_cache(self, slots: int, states: int = 0, window_slots: int = 0) -> None:
        if self._graphs:
            self._graphs.forget()
        super().allocate_cache(slots, states, window_slots)
        if self.draft_head:
            self.draft_head.allocate_cache(slots)
        adds_plainly = self.fuses_residual and not (self.architecture.residual_scale or self._per_layer)
        if self.backend.fusion and adds_plainly:
            self._fused = list(with_fused_runs(self.backend.fusion, self._cached_layers, self.taps))

    def start_graphs(self, rows: int, page_size: int) -> str:
        assert self.backend.graphs
        self._graphs = self.backend.graphs
        with self.backend.active():
            return self._graphs.start(self._miniature, rows, page_size)

    def prepare(self, step: Step, tokens: Buffer) -> DecoderInputs:
        """Do all the planning and uploads that `forward` needs besides the `tokens`."""
        backend, wanted = self.backend, step.output_indexes
        batch = backend.attention.prepare(step)
        every = Rows(None, self._linear(step, range(len(step.tokens))))
        slots = [step.slots, step.copy_from, step.copy_to] if self.taps else []
        tap_slots = [backend.ops.upload(np.array(part, np.int64)) for part in slots if part]
        if len(wanted) == len(step.tokens) and wanted == consecutive(0, len(wanted)):
            return DecoderInputs(batch, tokens, self._plans(batch, None), every, every, tap_slots)
        outputs = Rows(backend.ops.upload(np.array(wanted, np.int64)), self._linear(step, wanted)) if wanted else None
        return DecoderInputs(batch, tokens, self._plans(batch, wanted), every, outputs, tap_slots)

    def forward(self, inputs: DecoderInputs) -> Activations | None:
        """The last layer's result at each of the step's `output_indexes`, or None if it has none."""
        tapped: dict[int, Activations] = {}
        x = self._run_layers(inputs, tapped)
        if self.taps:
            caches, cache, (slots, *copies) = self.backend.caches, self._caches[-1], inputs.tap_slots
            if wait_for_layer := inputs.batch.step.wait_for_layer:
                caches.load(cache, inputs.batch, wait_for_layer(len(self._caches) - 1))
            caches.write_hidden(cache, self.backend.ops.join([tapped[tap] for tap in self.taps]), slots, copies)
        return x

    def tapped(self, step: Step) -> Activations:
        """The hidden states of the `taps` that were stored when the step's slots were computed."""
        slots = self.backend.ops.upload(np.array(step.slots, np.int64))
        return self.backend.caches.read_hidden(self._caches[-1], slots, self.backend.dtype)

    def finish_last_layer(self, step: Step, x: Activations, spare: LayerCache, spare_plan: Any) -> Activations:
        """The final states of cached tokens, from the last layer's inputs. Their KV goes to a `spare` cache."""
        (layer, cache), backend = self._cached_layers[-1], self.backend
        plan = layer.spec.mixer.prepare(backend, backend.attention.prepare(step), None)
        linear = self._linear(step, range(len(step.tokens)))
        written = layer.mixer.write(partial(linear, x, norm=layer.mixer_norm), spare, spare_plan)
        mixed = partial(linear, layer.mixer.read(written, cache, plan), layer.mixer.output)
        x = self._feed_forward(self._add_branch(x, mixed, layer.after_mixer), layer, linear, None)
        return backend.ops.normalise(x, self.final_norm)

    def _run_layers(self, inputs: DecoderInputs, tapped: dict[int, Activations]) -> Activations | None:
        taps = self.taps
        x, rows = self._embed(inputs.batch, inputs.tokens), inputs.every
        caches: dict[int, Any] = {}
        per_layer = self._per_layer.embed(inputs.tokens, x, rows.linear) if self._per_layer else []
        deepstack = self._deepstack(inputs.batch.step, x)
        for entry in self._layers_for(inputs, len(deepstack)):
            if taps and (first := (entry.layers[0] if isinstance(entry, FusedRun) else entry)[0].index) in taps:
                tapped[first] = x * 1.0  # a copy, since the layer may overwrite it
            if isinstance(entry, FusedRun):
                entry.forward(x, inputs.plans)
                continue
            layer, own_cache = entry
            index, mixer, plan = layer.index, layer.mixer, inputs.plans[layer.kind]
            cache = caches[index] = own_cache if layer.spec.cache_of is None else caches[layer.spec.cache_of]
            written = mixer.write(partial(rows.linear, x, norm=layer.mixer_norm), cache, plan)
            if index == self._last_writer:
                if inputs.outputs is None:
                    return None
                rows = inputs.outputs
                x, written = rows.of(x), [rows.of(part) for part in written]
            mixed = partial(rows.linear, mixer.read(written, cache, plan), mixer.output)
            x = self._add_branch(x, mixed, layer.after_mixer)
            x = self._feed_forward(x, layer, rows.linear, rows.of(deepstack[index]) if index < len(deepstack) else None)
            if self._per_layer:
                x = self._per_layer.add(index, x, rows.of(per_layer[index]), rows.linear)
            x = x if layer.scale is None else x * layer.scale
        return x

    def _execute(self, step: Step) -> PendingOutputs:
        embeddings = self.architecture.per_layer_embeddings
        tokens = self.backend.sampler.input_tokens(embeddings.without_placeholders(step) if embeddings else step)
        if self._graphs and (replayed := self._graphs.run(self, step, tokens)):
            return self._submit(*replayed)
        inputs = self.prepare(step, tokens)
        return self._submit(inputs.batch, self.forward(inputs))

    def _miniature(self, slots: int, states: int) -> Self:
        model = super()._miniature(slots, states)
        model._graphs, model._fused = None, []  # they are for this model's own layers and caches
        return model

    def _layer(self, index: int, loader: LayerLoader) -> Layer:
        spec, names, hidden = self.architecture.layers[index], loader.names, loader.hidden_size
        mixers = [*(kind.mixer for kind in self._kinds), spec.mixer]
        if (kind := LayerKind(spec.mixer, index >= self._last_writer, mixers.index(spec.mixer))) not in self._kinds:
            self._kinds.append(kind)
        return Layer(
            index=index,
            spec=spec,
            kind=self._kinds.index(kind),
            cache=spec.mixer.cache,
            mixer=spec.mixer.load(loader),
            mixer_norm=loader.norm(names.mixer_norm, hidden),
            mlp=spec.mlp.load(loader),
            mlp_norm=loader.norm(names.mlp_norm, hidden),
            after_mixer=loader.norm("post_attention_layernorm", hidden) if spec.sandwich_norms else None,
            after_mlp=loader.norm("post_feedforward_layernorm", hidden) if spec.sandwich_norms else None,
            scale=loader.tensor("layer_scalar", 1).item() if spec.scaled else None,
        )

    def _profiled_layers(self) -> Sequence[Layer]:
        """The layers of a profile run: one of each kind, and those whose cache is shared or whose input is tapped."""
        kinds = {(layer.kind, layer.spec.mlp): layer.index for layer in self.layers}
        needed = {*kinds.values(), *self.taps, *(layer.spec.cache_of for layer in self.layers)}
        return [layer for layer in self.layers if layer.index in needed]

    def _specs(self) -> list[CacheSpec | StateSpec | None]:
        hidden = HiddenCacheSpec(len(self.taps) * self.architecture.hidden_size)
        return [*super()._specs(), hidden] if self.taps else super()._specs()

    def _plans(self, batch: Batch, outputs: Sequence[int] | None) -> dict[int, Any]:
        """A plan for each kind. `outputs` is None if every token has one, and equal mixers then share a plan."""
        plans: dict[int, Any] = {}
        windowed = batch if batch.step.window_pages is None else self.backend.attention.prepare_windows(batch)
        for kind, (spec, only_outputs, first_alike) in enumerate(self._kinds):
            own = windowed if _reach(spec) else batch
            if outputs is None or not only_outputs:
                plans[kind] = plans[first_alike] if first_alike < kind else spec.prepare(self.backend, own, None)
            elif outputs or spec.cache:  # with no outputs, the pass ends at the last write
                plans[kind] = spec.prepare(self.backend, own, outputs)
        return plans

    def _layers_for(self, inputs: DecoderInputs, first: int) -> Iterator[CachedLayer | FusedRun]:
        """The layers to run, as fused runs where possible.

        A run stays fused if it starts at layer `first` or later, and the step needs no extra work between its layers.
        """
        if not self._fused or inputs.batch.step.wait_for_layer or inputs.batch.step.adapters:
            yield from self._loaded_layers(inputs.batch)
            return
        plain = range(first, len(self.layers) if inputs.outputs is inputs.every else self._last_writer)
        for entry in self._fused:
            yield from entry.layers if isinstance(entry, FusedRun) and not entry.lies_in(plain) else [entry]

    def _linear(self, step: Step, tokens: Sequence[int]) -> Linear:
        """Prepare the product for activations that have a row for each of these indexes into the step's tokens."""
        return self.backend.ops.linear

    def _deepstack(self, step: Step, x: Activations) -> list[Activations]:
        """What to add after each of the first layers: the columns of an encoder's rows that are past the embedding."""
        hidden = self.architecture.hidden_size
        additions: list[Activations] = []
        for at, rows, first, end in step.embeddings:
            for layer, start in enumerate(range(hidden, rows.shape[1], hidden)):
                if layer == len(additions):
                    additions.append(x * 0.0)
                additions[layer][at : at + end - first] = rows[first:end, start : start + hidden]
        return additions

    def _feed_forward(self, x: Activations, layer: Layer, linear: Linear, deepstack: Activations | None) -> Activations:
        x = self._add_branch(x, partial(layer.mlp.forward, x, layer.mlp_norm, linear), layer.after_mlp)
        return x if deepstack is None else x + deepstack

    def _add_branch(self, x: Activations, branch: Branch, norm: Norm | None) -> Activations:
        if norm is None and self.fuses_residual and not self.architecture.residual_scale:
            return branch(add_to=x)
        return self._add_residual(x, branch(add_to=None), norm)

    def _add_residual(self, x: Activations, y: Activations, norm: Norm | None) -> Activations:
        return self.backend.ops.add_residual(x, y, norm, self.architecture.residual_scale)

    def _submit(self, batch: Batch, x: Activations | None) -> PendingOutputs:
        """End the step. The rows of `x` that want logits come first, and then those that want hidden states."""
        count, states = len(batch.step.logits_indexes), None
        if x is not None and batch.step.state_indexes:
            states = self.backend.ops.normalise(x[count:], self.final_norm)
            x = x[:count] if count else None
        head = self.head, self.final_norm
        return self.backend.sampler.submit(batch, x, head, states, self.architecture.logit_transform)


def _reach(mixer: MixerSpec) -> int | None:
    """How far back a mixer reads its cache, if that is limited."""
    return mixer.attention.reach if isinstance(mixer, AttentionSpec) else None
