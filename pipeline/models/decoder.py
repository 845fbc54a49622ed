"""The decoder that the built-in text families share. It is assembled from layer specs, and knows no family."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline.backends.protocols import (
    Activations,
    AttentionPlan,
    Backend,
    Batch,
    Buffer,
    Matrix,
    Norm,
    RopeTable,
    SamplingInputs,
    Table,
)
from pipeline.backends.specs import Attention, Rope
from pipeline.core.step import InputEmbeddings, PendingOutputs, Step
from pipeline.models.architecture import Architecture, AttentionTemperature, MlpSpec
from pipeline.models.layers.decoder_layer import Layer, LayerLoader
from pipeline.models.layers.moe import Moe
from pipeline.models.loading.weights import Weights
from pipeline.models.paged import PagedModel

Linear = Callable[..., Activations]  # `Operations.linear`, or a version of it that adds LoRA adapters


class Tokens(NamedTuple):
    """A step's tokens and their slots, prepared."""

    batch: Batch
    ids: Buffer
    media: list[InputEmbeddings]
    wait_for_layer: Callable[[int], Any] | None

    @classmethod
    def prepare(cls, backend: Backend, step: Step) -> "Tokens":
        batch = backend.attention.prepare(step)
        return cls(batch, backend.sampler.input_tokens(step), step.embeddings, step.wait_for_layer)

    def embed(self, backend: Backend, table: Table, scale: float | None = None) -> Activations:
        """Their embeddings, with an encoder's in place of media placeholders."""
        x = backend.ops.embed(table, self.ids)
        x = x * scale if scale else x
        for at, rows, first, end in self.media:
            x[at : at + end - first] = rows[first:end]
        return x


class OutputRows(NamedTuple):
    """The tokens whose logits or hidden states are wanted. Only they go on past the last layer's KV write."""

    indexes: Buffer | None  # None if they are all the tokens, in order
    plan: AttentionPlan
    linear: Linear


class DecoderInputs(NamedTuple):
    """A prepared step: all that the forward pass reads."""

    tokens: Tokens
    ropes: dict[Rope, RopeTable]
    temperatures: dict[AttentionTemperature | None, Buffer]
    plans: dict[Attention, AttentionPlan]
    linear: Linear
    outputs: OutputRows | None
    sampling: SamplingInputs
    logits_count: int  # the first outputs are for logits
    has_states: bool  # and any others for hidden states


def load_vocabulary(architecture: Architecture, weights: Weights, backend: Backend) -> tuple[Table, Matrix]:
    """The embedding table and the language-model head."""
    loader = backend.weights
    embedding, shape = "model.embed_tokens", (architecture.vocabulary_size, architecture.hidden_size)
    if architecture.tied_head and "lm_head.weight" not in weights:
        head = loader.matrix([shared := weights.matrix(embedding, *shape)])
        return loader.table(shared, head), head
    head = loader.matrix([weights.matrix("lm_head", *shape)])
    return loader.table(weights.matrix(embedding, *shape)), head


class Decoder(PagedModel):
    layers: Sequence[Layer]

    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        super().__init__(architecture, backend)
        if any(isinstance(spec.mlp, MlpSpec) and spec.mlp.activation != "silu" for spec in architecture.layers):
            self.fuses_gate = False
        with backend.active():
            self._load_vocabulary(weights)
            loader = LayerLoader(architecture, weights, backend, self.fuses_gate)
            self.final_norm = loader.norm("model.norm", architecture.hidden_size)
            self.layers = [loader.layer(index) for index in range(len(architecture.layers))]

    def prepare(self, step: Step) -> DecoderInputs:
        attention, sampler, specs = self.backend.attention, self.backend.sampler, [layer.spec for layer in self.layers]
        tokens = Tokens.prepare(self.backend, step)
        plans = {kind: attention.plan(tokens.batch, kind) for kind in {spec.attention for spec in specs[:-1]}}
        return DecoderInputs(
            tokens=tokens,
            ropes={rope: attention.rope_table(tokens.batch, rope) for rope in {spec.rope for spec in specs}},
            temperatures={
                temperature: self._query_factors(step, temperature)
                for temperature in {spec.temperature for spec in specs}
                if temperature and max(step.positions) + 1 >= temperature.period  # before that, every factor is one
            },
            plans=plans,
            linear=self._linear(step, range(len(step.tokens))),
            outputs=self._prepare_outputs(step, tokens.batch, plans),
            sampling=sampler.prepare(step, self.architecture.vocabulary_size),
            logits_count=len(step.logits_indexes),
            has_states=bool(step.state_indexes),
        )

    def forward(self, inputs: DecoderInputs) -> PendingOutputs:
        x, linear, outputs = self._embed(inputs), inputs.linear, inputs.outputs
        for layer, cache in self._loaded_layers(inputs.tokens.batch, inputs.tokens.wait_for_layer):
            spec, projections = layer.spec, layer.projections
            projected = linear(x, projections.matrix, layer.attention_norm)
            queries = projections.write_cache(cache, projected, inputs.tokens.batch, inputs.ropes[spec.rope])
            if spec.temperature in inputs.temperatures:
                queries = self.backend.ops.scale_rows(queries, inputs.temperatures[spec.temperature])
            if layer is not self.layers[-1]:
                plan = inputs.plans[spec.attention]
            elif outputs is None:
                return self._submit(inputs, None)
            else:
                plan, linear = outputs.plan, outputs.linear
                if outputs.indexes is not None:
                    x, queries = x[outputs.indexes], queries[outputs.indexes]
            attended = projections.values(self.backend.attention.attend(cache, queries, plan))
            x = self._add_branch(x, linear, attended, layer.attention_output, layer.after_attention)
            x = self._feed_forward(x, linear, layer)
        return self._submit(inputs, x)

    def _load_vocabulary(self, weights: Weights) -> None:
        self.embedding, self.head = load_vocabulary(self.architecture, weights, self.backend)

    def _profiled_layers(self) -> Sequence[Layer]:
        """Layers reuse their memory, so one of each kind will do."""
        kinds = {(layer.spec.attention, type(layer.mlp)): layer for layer in self.layers[:-1]}
        return [*kinds.values(), self.layers[-1]]

    def _query_factors(self, step: Step, temperature: AttentionTemperature) -> Buffer:
        periods = (np.array(step.positions) + 1) // temperature.period
        return self.backend.ops.upload((np.log1p(periods) * temperature.scale + 1).astype(np.float32))

    def _prepare_outputs(self, step: Step, batch: Batch, plans: dict[Attention, AttentionPlan]) -> OutputRows | None:
        indexes, attention, plan = step.output_indexes, self.layers[-1].spec.attention, self.backend.attention.plan
        if not indexes:
            return None
        linear = self._linear(step, indexes)
        if len(indexes) == len(step.tokens) and indexes == array("i", range(len(indexes))):
            return OutputRows(None, plans[attention] if attention in plans else plan(batch, attention), linear)
        return OutputRows(self.backend.ops.upload(np.array(indexes, np.int64)), plan(batch, attention, indexes), linear)

    def _linear(self, step: Step, tokens: Sequence[int]) -> Linear:
        """Prepare the product for activations that have a row for each of these indexes into the step's tokens."""
        return self.backend.ops.linear

    def _embed(self, inputs: DecoderInputs) -> Activations:
        return inputs.tokens.embed(self.backend, self.embedding, self.architecture.embedding_scale)

    def _feed_forward(self, x: Activations, linear: Linear, layer: Layer) -> Activations:
        ops, mlp = self.backend.ops, layer.mlp
        if isinstance(mlp, Moe):
            y = self._moe(ops.normalise(x, layer.mlp_norm), mlp)
            return x + (y if layer.after_mlp is None else ops.normalise(y, layer.after_mlp))
        inner = linear(x, mlp.gate_up, layer.mlp_norm)
        inner = inner if self.fuses_gate else ops.gate(inner, mlp.activation)
        return self._add_branch(x, linear, inner, mlp.down, layer.after_mlp)

    def _moe(self, x: Activations, moe: Moe) -> Activations:
        return self.backend.ops.moe(x, self.backend.ops.linear(x, moe.router), moe.experts)

    def _add_branch(
        self, x: Activations, linear: Linear, inner: Activations, output: Matrix, norm: Norm | None
    ) -> Activations:
        """Project the result of attention or of an MLP, and add it to the residual stream `x`."""
        if norm is None:
            return linear(inner, output, add_to=x)
        return x + self.backend.ops.normalise(linear(inner, output), norm)

    def _submit(self, inputs: DecoderInputs, x: Activations | None) -> PendingOutputs:
        """End the step. `x` has a row for each of its outputs."""
        sampler, count = self.backend.sampler, inputs.logits_count
        if x is None:
            return sampler.submit(inputs.tokens.batch, None)
        samples = sampler.sample(x[:count], self.head, self.final_norm, inputs.sampling) if count else None
        states = self.backend.ops.normalise(x[count:], self.final_norm) if inputs.has_states else None
        return sampler.submit(inputs.tokens.batch, samples, states)
