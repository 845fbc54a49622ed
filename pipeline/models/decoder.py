"""The decoder of the built-in families, which differ in biases, norms, masks, latent attention and experts."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pipeline.backends.protocol import Activations, Backend, Batch, LayerCache, Matrix, Norm
from pipeline.core.step import PendingOutputs, Step
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.layers.decoder_layer import Layer, LayerLoader
from pipeline.models.layers.moe import Mixed
from pipeline.models.loading.weights import Weights
from pipeline.models.paged import PagedModel

Linear = Callable[..., Activations]  # as `Backend.linear`


class Decoder(PagedModel):
    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        super().__init__(architecture, backend)
        self.fuses_gate = self.fuses_gate and architecture.activation == "silu"
        self._weights = weights
        if weights.quantised and not architecture.quantised:
            raise Refusal("The checkpoint has quantised weights, and its config.json does not say so.")
        with backend.active():
            self._load_vocabulary()
            self._load_layers()

    def _load_vocabulary(self) -> None:
        architecture, weights = self.architecture, self._weights
        embedding, shape = "model.embed_tokens", (architecture.vocabulary_size, architecture.hidden_size)
        tied = architecture.tied_head and "lm_head.weight" not in weights
        head = weights.matrix(embedding if tied else "lm_head", *shape)
        self.head = self.backend.matrix([head])
        if tied:
            self.embedding = self.backend.table(head, self.head)
        else:
            del head  # before the next large tensor is read
            self.embedding = self.backend.table(weights.matrix(embedding, *shape))

    def _load_layers(self) -> None:
        loader = LayerLoader(self.architecture, self._weights, self.backend, self.fuses_gate)
        self.final_norm = loader.norm("model.norm", self.architecture.hidden_size)
        self.layers = [loader.layer(index) for index in range(len(self.architecture.layers))]

    def _profiled_layers(self) -> Sequence[Any]:
        """Layers reuse their memory, so one of each kind will do."""
        kinds = {(layer.attention, type(getattr(layer, "mlp", None))): layer for layer in self.layers[:-1]}
        return [*kinds.values(), self.layers[-1]]

    def _embed(self, step: Step, batch: Batch) -> Activations:
        x = self.backend.embed(self.embedding, batch)
        x = x * self.architecture.hidden_size**0.5 if self.architecture.is_gemma else x
        for at, rows, first, end in step.embeddings:
            x[at : at + end - first] = rows[first:end]
        return x

    def _linear(self, step: Step, tokens: Sequence[int]) -> Linear:
        """For activations that have a row for each of these indexes into the step's tokens."""
        return self.backend.linear

    def _run(self, step: Step, layers: Sequence[Layer], caches: Sequence[LayerCache]) -> PendingOutputs:
        ops = self.backend
        batch = ops.batch(step, self.architecture.rotary)
        turned = {each: ops.turned(batch, step, each) for each in set(self.architecture.own_rotary.values())}
        x, linear = self._embed(step, batch), self._linear(step, range(len(step.tokens)))
        for layer, cache in self._arrived(step, batch, layers, caches):
            qkv = linear(x, layer.qkv, layer.attention_norm)
            if layer.latent:
                queries = layer.latent.write_cache(cache, qkv, batch)
            elif layer.own_rotary:
                queries = ops.write_cache(cache, qkv, turned[layer.own_rotary], layer.query_norm, layer.key_norm)
                queries = self._sharpened(queries, step)
            else:
                queries = ops.write_cache(cache, qkv, batch, layer.query_norm, layer.key_norm)
            if layer is layers[-1]:  # no later layer reads the positions that need no output
                if not step.output_indexes:
                    return self._submit(step, batch, None)
                batch, (x, queries) = ops.keep_outputs(batch, x, queries)
                linear = self._linear(step, step.output_indexes)
            attended = ops.attend(cache, queries, batch, layer.attention)
            attended = layer.latent.values(attended) if layer.latent else attended
            x = self._added(x, linear, attended, layer.attention_output, layer.after_attention)
            x = self._feed_forward(x, linear, layer)
        return self._submit(step, batch, x)

    def _submit(self, step: Step, batch: Batch, x: Activations | None) -> PendingOutputs:
        """`x` has a row for each of the step's `kept`."""
        ops, outputs = self.backend, len(step.logits_indexes)
        if x is None:
            return ops.submit(batch, None)
        if not step.state_indexes:
            return ops.submit(batch, ops.choose(x, self.head, self.final_norm, step))
        chosen = ops.choose(x[:outputs], self.head, self.final_norm, step) if outputs else None
        return ops.submit(batch, chosen, ops.normalise(x[outputs:], self.final_norm))

    def _sharpened(self, queries: Activations, step: Step) -> Activations:
        llama4 = self.architecture.llama4
        if not llama4 or max(step.positions) + 1 < llama4.sharpening_tokens:
            return queries
        stretches = (np.array(step.positions) + 1) // llama4.sharpening_tokens
        return self.backend.scale_rows(queries, (np.log1p(stretches) * llama4.sharpening + 1).astype(np.float32))

    def _feed_forward(self, x: Activations, linear: Linear, layer: Layer) -> Activations:
        ops, mlp, norm = self.backend, layer.mlp, layer.mlp_norm
        if isinstance(mlp, Mixed):
            return x + self._mixed(ops.normalise(x, norm), mlp)
        inner = linear(x, mlp.gate_up, norm)
        inner = inner if self.fuses_gate else ops.gate(inner, self.architecture.activation)
        return self._added(x, linear, inner, mlp.down, layer.after_mlp)

    def _mixed(self, x: Activations, mlp: Mixed) -> Activations:
        return self.backend.mix(x, self.backend.linear(x, mlp.router), mlp.routing, mlp.experts)

    def _added(
        self, x: Activations, linear: Linear, inner: Activations, output: Matrix, norm: Norm | None
    ) -> Activations:
        """`x` plus the output of one of a layer's branches."""
        if norm is None:
            return linear(inner, output, add_to=x)
        return x + self.backend.normalise(linear(inner, output), norm)
