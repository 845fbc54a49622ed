"""Per-layer embeddings: a token has a small embedding for each layer, which a gate lets in after the layer's MLP."""

from array import array
from dataclasses import dataclass, replace
from typing import NamedTuple

from pipeline.backends.protocols import Activations, Buffer, Matrix, Norm
from pipeline.backends.specs import Activation
from pipeline.core.step import Step
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.parts import Linear


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    vocabulary_size: int
    layers: int
    size: int  # for one layer
    activation: Activation
    media_token: int  # whose embeddings a media placeholder has

    def stack(self, hidden: int) -> Stack:
        return Stack({"per_layer_model_projection": self.layers * self.size}, hidden)

    def layer_stacks(self, hidden: int) -> list[Stack]:
        return [Stack({"per_layer_input_gate": self.size}, hidden), Stack({"per_layer_projection": hidden}, self.size)]

    def without_placeholders(self, step: Step) -> Step:
        tokens = step.tokens[:]
        for at, _, first, end in step.embeddings:
            tokens[at : at + end - first] = array("i", [self.media_token]) * (end - first)
        return replace(step, tokens=tokens)


class _Branch(NamedTuple):
    gate: Matrix
    output: Matrix
    norm: Norm


class PerLayerEmbeddings:
    """A layer's embedding is a row of a table, mixed with a projection of the token's usual embedding."""

    def __init__(self, spec: PerLayerEmbeddingSpec, loader: LayerLoader) -> None:
        self._spec, self._ops, hidden = spec, loader.backend.ops, loader.hidden_size
        table = loader.weight("embed_tokens_per_layer", spec.vocabulary_size, spec.layers * spec.size)
        self._table = loader.backend.weights.table(table)
        self._projection, self._projection_scale = loader.matrix(spec.stack(hidden)), hidden**-0.5
        self._norm = loader.norm("per_layer_projection_norm", spec.size)
        self._ops.expect_gate(spec.activation, spec.size)
        self._branches = []
        for index in range(spec.layers):
            layer = loader.within(f"layers.{index}")
            gate, output = map(layer.matrix, spec.layer_stacks(hidden))
            self._branches.append(_Branch(gate, output, layer.norm("post_per_layer_input_norm", hidden)))

    def embed(self, tokens: Buffer, x: Activations, linear: Linear) -> list[Activations]:
        """Each layer's embeddings, given the first layer's input."""
        size, embeddings = self._spec.size, []
        rows, projected = self._ops.embed(self._table, tokens), linear(x, self._projection)
        for start in range(0, self._spec.layers * size, size):
            own = self._ops.normalise(projected[:, start : start + size] * self._projection_scale, self._norm)
            embeddings.append((own + rows[:, start : start + size] * size**0.5) * 0.5**0.5)
        return embeddings

    def add(self, layer: int, x: Activations, embeddings: Activations, linear: Linear) -> Activations:
        branch = self._branches[layer]
        gated = self._ops.gate(linear(x, branch.gate), self._spec.activation, embeddings)
        return self._ops.add_residual(x, linear(gated, branch.output), branch.norm)
