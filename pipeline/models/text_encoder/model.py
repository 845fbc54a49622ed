"""The text encoder that the built-in encoder families share. It is assembled from specs, and knows no family."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from pipeline.backends.protocols import Activations, Backend, Buffer, DistanceBias, Matrix, Norm, Table, TextPlan
from pipeline.backends.specs import TextAttention
from pipeline.core.pooling import pool
from pipeline.core.step import PendingOutputs, PooledText, Step, TokenOutput
from pipeline.models.architecture import Architecture
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.loading.weights import Weights
from pipeline.models.paged import PagedModel
from pipeline.models.text_encoder.spec import EncoderMlpSpec, SelfAttentionSpec, TableSpec


class Branch(NamedTuple):
    """The weights of a layer's attention or its MLP. The norms are those of `BranchNorms`."""

    inner: Matrix
    outer: Matrix
    before: Norm | None
    after: Norm | None
    of_sum: Norm | None


class Layer(NamedTuple):
    attention_spec: SelfAttentionSpec
    attention: Branch
    qk_norms: list[Norm]
    mlp_spec: EncoderMlpSpec
    mlp: Branch
    cache: None = None


class EncoderInputs(NamedTuple):
    """A prepared step: all that the forward pass reads."""

    lookups: list[tuple[Table, Buffer]]  # the rows whose sum is each token's embedding
    plans: dict[TextAttention, TextPlan]
    pooled: Buffer | None  # the tokens that are pooled, unless all are. Only they go on past the last attention


class TextEncoder(PagedModel):
    """Runs a step's `texts`, each of them whole, and gives one output for each. No layer has a cache."""

    layers: Sequence[Layer]

    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        super().__init__(architecture, backend)
        assert architecture.text_encoder
        self._spec = spec = architecture.text_encoder
        epsilon, offset = architecture.norm_epsilon, architecture.norm_offset
        loader = LayerLoader(weights, backend, architecture.hidden_size, architecture.names, epsilon, offset, False)
        with backend.active():
            self._tokens = _table(loader, TableSpec(spec.tokens, architecture.vocabulary_size))
            self._positions = _table(loader, spec.positions) if spec.positions else None
            self._token_types = _table(loader, spec.token_types) if spec.token_types else None
            self._distance_bias = self._load_distance_bias(loader, spec.distance_bias) if spec.distance_bias else None
            self._embedding_norm = self._norm(loader, spec.embedding_norm)
            self._final_norm = self._norm(loader, spec.final_norm)
            self.layers = [
                self._layer(loader.within(f"{spec.layer_list}.{index}"), *specs)
                for index, specs in enumerate(spec.layers)
            ]

    def prepare(self, step: Step) -> EncoderInputs:
        """Do all the planning and uploads that `forward` needs."""
        upload, tokens = self.backend.ops.upload, np.array(step.tokens, np.int32)
        lookups = [(self._tokens, upload(tokens))]
        if self._token_types is not None:
            lookups.append((self._token_types, upload(np.array(step.token_types, np.int32))))
        if self._positions is not None:
            lookups.append((self._positions, upload(self._position_ids(tokens, np.array(step.positions, np.int32)))))
        lengths = [text.length for text in step.texts]
        kinds = {layer.attention_spec.attention for layer in self.layers}
        plans = {kind: self.backend.encoding.plan(lengths, kind, self._distance_bias) for kind in kinds}
        starts = accumulate(lengths, initial=0)
        pooled = np.concatenate(
            [np.add(text.pooled_positions, start) for start, text in zip(starts, step.texts, strict=False)]
        )
        return EncoderInputs(lookups, plans, upload(pooled) if len(pooled) < len(tokens) else None)

    def forward(self, inputs: EncoderInputs) -> Activations:
        """The last hidden states of the tokens that are pooled."""
        encoding, x = self.backend.encoding, self._embedded(inputs)
        for layer in self.layers:
            qkv = self._inner(x, layer.attention)
            mixed = encoding.attend(qkv, inputs.plans[layer.attention_spec.attention], layer.qk_norms)
            if layer is self.layers[-1] and inputs.pooled is not None:
                x, mixed = x[inputs.pooled], mixed[inputs.pooled]
            x = self._add_outer(x, mixed, layer.attention)
            inner = encoding.activate(self._inner(x, layer.mlp), layer.mlp_spec.activation, layer.mlp_spec.gated)
            x = self._add_outer(x, inner, layer.mlp)
        return self._normalised(x, self._final_norm)

    def _execute(self, step: Step) -> PendingOutputs:
        return partial(_pooled_outputs, step.texts, self.backend.encoding.download(self.forward(self.prepare(step))))

    def _position_ids(self, tokens: NDArray[np.int32], positions: NDArray[np.int32]) -> NDArray[np.int32]:
        if (padding := self._spec.padding_token) is None:
            return positions
        counts = tokens != padding
        so_far = np.cumsum(counts)
        within_text = so_far - (so_far - counts)[np.arange(len(tokens)) - positions]
        return np.asarray(within_text * counts + padding, np.int32)

    def _embedded(self, inputs: EncoderInputs) -> Activations:
        first, *others = (self.backend.ops.embed(*lookup) for lookup in inputs.lookups)
        scale = self.architecture.embedding_scale
        return self._normalised(sum(others, first * scale if scale else first), self._embedding_norm)

    def _inner(self, x: Activations, branch: Branch) -> Activations:
        return self.backend.ops.linear(self._normalised(x, branch.before), branch.inner)

    def _add_outer(self, x: Activations, inner: Activations, branch: Branch) -> Activations:
        if branch.after is None:
            x = self.backend.ops.linear(inner, branch.outer, add_to=x)
        else:
            x = self.backend.encoding.normalise(self.backend.ops.linear(inner, branch.outer), branch.after, add_to=x)
        return self._normalised(x, branch.of_sum)

    def _normalised(self, x: Activations, norm: Norm | None) -> Activations:
        return x if norm is None else self.backend.encoding.normalise(x, norm)

    def _layer(self, loader: LayerLoader, spec: SelfAttentionSpec, mlp: EncoderMlpSpec) -> Layer:
        hidden, size = loader.hidden_size, spec.attention.head_size
        queries, keys = spec.attention.heads * size, spec.attention.kv_heads * size
        # A few columns of an encoder's states are huge. Rounding the others with them harms the scores most.
        qkv = loader.matrix(_stack(spec.qkv, (queries, keys, keys), hidden, spec.bias), int8_form="int16")
        output = loader.matrix(Stack({spec.output: hidden}, queries, spec.bias))
        up = loader.matrix(_stack(mlp.up, (mlp.size,) * (2 if mlp.gated else 1), hidden, mlp.bias))
        down = loader.matrix(Stack({mlp.down: hidden}, mlp.size, mlp.bias))
        if mlp.gated:
            loader.backend.ops.expect_gate(mlp.activation, mlp.size)
        return Layer(
            attention_spec=spec,
            attention=Branch(qkv, output, *(self._norm(loader, module) for module in spec.norms)),
            qk_norms=[loader.norm(module, size) for module in spec.qk_norms],
            mlp_spec=mlp,
            mlp=Branch(up, down, *(self._norm(loader, module) for module in mlp.norms)),
        )

    def _norm(self, loader: LayerLoader, module: str | None) -> Norm | None:
        hidden, kind = loader.hidden_size, self._spec.norm
        if module is None or kind == "rms":
            return loader.norm(module, hidden) if module else None
        # Checkpoints that came from TensorFlow have its names.
        weight, bias = ("gamma", "beta") if f"{module}.gamma" in loader else ("weight", "bias")
        shifts = loader.tensor(f"{module}.{bias}", hidden) if kind == "layer" else torch.zeros(hidden)
        return self.backend.weights.norm(loader.tensor(f"{module}.{weight}", hidden), loader.norm_epsilon, shifts)

    def _load_distance_bias(self, loader: LayerLoader, table: TableSpec) -> DistanceBias:
        heads = self._spec.layers[0][0].attention.heads
        by_bucket = loader.tensor(f"{table.module}.weight", table.rows, heads)
        return self.backend.encoding.distance_bias(by_bucket[list(self._spec.distance_buckets)].T)


def _table(loader: LayerLoader, table: TableSpec) -> Table:
    return loader.backend.weights.table(loader.weight(table.module, table.rows, loader.hidden_size))


def _stack(modules: Sequence[str], rows: tuple[int, ...], inputs: int, bias: bool) -> Stack:
    """Projections with these numbers of rows, each in a module of its own or all in one."""
    return Stack(dict(zip(modules, rows, strict=True)) if len(modules) > 1 else {modules[0]: rows}, inputs, bias)


def _pooled_outputs(texts: Sequence[PooledText], wait: Callable[[], NDArray[Any]]) -> list[TokenOutput]:
    states, edges = wait(), accumulate((len(text.pooled_positions) for text in texts), initial=0)
    vectors = [pool(states[first:end], text) for (first, end), text in zip(pairwise(edges), texts, strict=True)]
    return [TokenOutput(0, values=vector) if np.isfinite(vector).all() else TokenOutput(-1) for vector in vectors]
