"""The decoder that the built-in text families share. It is assembled from layer specs, and knows no family."""

from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pipeline.backends.protocols import Activations, AttentionPlan, Backend, Batch, Buffer, Matrix, Norm, RopeTable
from pipeline.backends.specs import Attention, Rope
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.architecture import Architecture, AttentionTemperature, MlpSpec
from pipeline.models.layers.decoder_layer import Layer, LayerLoader, Mlp
from pipeline.models.loading.weights import Weights
from pipeline.models.paged import PagedModel

Linear = Callable[..., Activations]  # `Operations.linear`, or a version of it that adds LoRA adapters


class OutputRows(NamedTuple):
    """The tokens whose logits or hidden states are wanted. Only they go on past the last layer's KV write."""

    indexes: Buffer | None  # None if they are all the tokens, in order
    plan: AttentionPlan
    linear: Linear


class DecoderInputs(NamedTuple):
    """A prepared step: all that the forward pass reads."""

    batch: Batch
    tokens: Buffer
    ropes: dict[Rope, RopeTable]
    temperatures: dict[AttentionTemperature | None, Buffer]
    plans: dict[Attention, AttentionPlan]
    linear: Linear
    outputs: OutputRows | None


class Decoder(PagedModel):
    layers: Sequence[Layer]
    fuses_residual = True  # whether an output projection may add itself to the residual stream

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
        """Do all the planning and uploads that `forward` needs."""
        attention, specs = self.backend.attention, [layer.spec for layer in self.layers]
        batch = attention.prepare(step)
        plans = {kind: attention.plan(batch, kind) for kind in {spec.attention for spec in specs[:-1]}}
        return DecoderInputs(
            batch=batch,
            tokens=self.backend.sampler.input_tokens(step),
            ropes={rope: attention.rope_table(batch, rope) for rope in {spec.rope for spec in specs}},
            temperatures={
                temperature: self._query_factors(step, temperature)
                for temperature in {spec.temperature for spec in specs}
                if temperature and max(step.positions) + 1 >= temperature.period  # before that, every factor is one
            },
            plans=plans,
            linear=self._linear(step, range(len(step.tokens))),
            outputs=self._prepare_outputs(step, batch, plans),
        )

    def forward(self, inputs: DecoderInputs) -> Activations | None:
        """The last layer's result at each of the step's `output_indexes`, or None if it has none."""
        x, linear, outputs = self._embed(inputs.batch, inputs.tokens), inputs.linear, inputs.outputs
        for layer, cache in self._loaded_layers(inputs.batch):
            spec, projections = layer.spec, layer.projections
            projected = linear(x, projections.matrix, layer.attention_norm)
            queries = projections.write_cache(cache, projected, inputs.batch, inputs.ropes[spec.rope])
            if spec.temperature in inputs.temperatures:
                queries = self.backend.ops.scale_rows(queries, inputs.temperatures[spec.temperature])
            if layer is not self.layers[-1]:
                plan = inputs.plans[spec.attention]
            elif outputs is None:
                return None
            else:
                plan, linear = outputs.plan, outputs.linear
                if outputs.indexes is not None:
                    x, queries = x[outputs.indexes], queries[outputs.indexes]
            attended = projections.values(self.backend.attention.attend(cache, queries, plan))
            x = self._add_branch(x, linear, attended, layer.attention_output, layer.after_attention)
            x = self._feed_forward(x, linear, layer)
        return x

    def _execute(self, step: Step) -> PendingOutputs:
        inputs = self.prepare(step)
        return self._submit(inputs.batch, self.forward(inputs))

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

    def _feed_forward(self, x: Activations, linear: Linear, layer: Layer) -> Activations:
        ops, mlp = self.backend.ops, layer.mlp
        if not isinstance(mlp, Mlp):
            return self._add_residual(x, ops.moe(ops.normalise(x, layer.mlp_norm), mlp), layer.after_mlp)
        inner = linear(x, mlp.gate_up, layer.mlp_norm)
        inner = inner if self.fuses_gate else ops.gate(inner, mlp.activation)
        return self._add_branch(x, linear, inner, mlp.down, layer.after_mlp)

    def _add_branch(
        self, x: Activations, linear: Linear, inner: Activations, output: Matrix, norm: Norm | None
    ) -> Activations:
        """Project the result of attention or of an MLP, and add it to the residual stream `x`."""
        if norm is None and self.fuses_residual:
            return linear(inner, output, add_to=x)
        return self._add_residual(x, linear(inner, output), norm)

    def _add_residual(self, x: Activations, y: Activations, norm: Norm | None) -> Activations:
        return x + (y if norm is None else self.backend.ops.normalise(y, norm))

    def _submit(self, batch: Batch, x: Activations | None) -> PendingOutputs:
        """End the step. The rows of `x` that want logits come first, and then those that want hidden states."""
        count, states = len(batch.step.logits_indexes), None
        if x is not None and batch.step.state_indexes:
            states = self.backend.ops.normalise(x[count:], self.final_norm)
            x = x[:count] if count else None
        return self.backend.sampler.submit(batch, x, (self.head, self.final_norm), states)
