"""The decoder of the text families, which differ only in biases, norms, windows, and whether an MLP is a mixture."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from pipeline.backends.protocol import (
    Activations,
    Attention,
    Backend,
    Batch,
    Experts,
    LayerCache,
    Matrix,
    Norm,
    Routing,
)
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.weights import Weights
from pipeline.step import Outcome, Rows, Step

Linear = Callable[..., Activations]  # as `Backend.linear`


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Mixed:
    router: Matrix
    routing: Routing
    experts: Experts


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    attention_output: Matrix
    after_attention: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Mixed
    after_mlp: Norm | None


class Decoder:
    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        self.row_bytes = [backend.slot_bytes(attention) for attention in architecture.layers]
        self._weights = weights
        self._caches: list[LayerCache] = []

        if weights.quantised and not architecture.quantised:
            raise Refusal("The checkpoint has quantised weights, and its config.json does not say so.")
        embedding, shape = "model.embed_tokens", (architecture.vocabulary_size, architecture.hidden_size)
        tied = architecture.tied_head and "lm_head.weight" not in weights
        with backend.active():
            self.head = backend.matrix([weights.matrix(embedding if tied else "lm_head", *shape)])
            self.embedding = backend.table(weights.matrix(embedding, *shape), self.head if tied else None)
            self._load_layers()

    @property
    def fuses_gate(self) -> bool:
        return self.architecture.activation == "silu"

    def allocate_cache(self, slots: int) -> None:
        self._caches = self._new_caches(self.layers, slots)

    def run(self, step: Step) -> Outcome:
        with self.backend.active():
            return self._run(step, self.layers, self._caches)

    def take_rows(self, slots: Sequence[int]) -> Callable[[], list[Rows]]:
        with self.backend.active():
            return self.backend.take_rows(self._caches, slots)

    def stage_rows(self, rows: Rows) -> Any:
        return self.backend.stage_rows(rows)

    def rehearse(self, steps: Iterable[Step], slots: int) -> None:
        """Run steps for their memory alone. Layers reuse it, so one of each kind will do."""
        layers = [*{_kind(layer): layer for layer in self.layers[:-1]}.values(), self.layers[-1]]
        caches = self._new_caches(layers, slots)
        with self.backend.active():
            for step in steps:
                self._run(step, layers, caches)

    def _load_layers(self) -> None:
        self.final_norm = self._norm("model.norm", self.architecture.hidden_size)
        self.layers: list[Any] = [self._layer(i, each) for i, each in enumerate(self.architecture.layers)]

    def _embed(self, step: Step, batch: Batch) -> Activations:
        x = self.backend.embed(self.embedding, batch)
        x = x * self.architecture.hidden_size**0.5 if self.architecture.is_gemma else x
        for at, rows, first, end in step.embeddings:
            x[at : at + end - first] = rows[first:end]
        return x

    def _new_caches(self, layers: Sequence[Layer], slots: int) -> list[LayerCache]:
        with self.backend.active():
            return [self.backend.layer_cache(layer.attention, slots) for layer in layers]

    def _linear(self, step: Step, tokens: Sequence[int]) -> Linear:
        """For activations that have a row for each of these indexes into the step's tokens."""
        return self.backend.linear

    def _arrived(
        self, step: Step, batch: Batch, layers: Sequence[Any], caches: Sequence[LayerCache]
    ) -> Iterator[tuple[Any, LayerCache]]:
        """Each layer and its cache, once that has what the step loads. Later layers load meanwhile."""
        for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
            if step.arrival:
                self.backend.put_rows(cache, batch, step.arrival(index))
            yield layer, cache

    def _run(self, step: Step, layers: Sequence[Layer], caches: Sequence[LayerCache]) -> Outcome:
        ops = self.backend
        batch = ops.batch(step, self.architecture.rotary)
        windowed = ops.turned(batch, step, rotary) if (rotary := self.architecture.window_rotary) else batch
        x, linear = self._embed(step, batch), self._linear(step, range(len(step.tokens)))
        for layer, cache in self._arrived(step, batch, layers, caches):
            qkv = linear(x, layer.qkv, layer.attention_norm)
            queries = ops.write_cache(
                cache, qkv, windowed if layer.attention.window else batch, layer.query_norm, layer.key_norm
            )
            if layer is layers[-1]:  # no later layer reads the positions that need no output
                if not step.kept:
                    return ops.submit(batch, None)
                batch, (x, queries) = ops.keep_outputs(batch, x, queries)
                linear = self._linear(step, step.kept)
            attended = ops.attend(cache, queries, batch, layer.attention)
            x = self._added(x, linear, attended, layer.attention_output, layer.after_attention)
            x = self._feed_forward(x, linear, layer)
        if not step.states:
            return ops.submit(batch, ops.choose(x, self.head, self.final_norm, step))
        outputs = len(step.outputs)
        chosen = ops.choose(x[:outputs], self.head, self.final_norm, step) if outputs else None
        return ops.submit(batch, chosen, ops.normalise(x[outputs:], self.final_norm))

    def _feed_forward(self, x: Activations, linear: Linear, layer: Layer) -> Activations:
        ops, mlp, norm = self.backend, layer.mlp, layer.mlp_norm
        if isinstance(mlp, Mixed):
            return x + ops.mix(x, ops.linear(x, mlp.router, norm), mlp.routing, mlp.experts, norm)
        inner = linear(x, mlp.gate_up, norm)
        inner = inner if self.fuses_gate else ops.gate(inner, self.architecture.activation)
        return self._added(x, linear, inner, mlp.down, layer.after_mlp)

    def _added(
        self, x: Activations, linear: Linear, inner: Activations, output: Matrix, norm: Norm | None
    ) -> Activations:
        """`x` plus the output of one of a layer's branches."""
        return (
            linear(inner, output, add_to=x) if norm is None else x + self.backend.normalise(linear(inner, output), norm)
        )

    def _layer(self, index: int, attention: Attention) -> Layer:
        architecture, name = self.architecture, f"model.layers.{index}"
        hidden, size, is_gemma = architecture.hidden_size, attention.head_size, architecture.is_gemma
        queries, keys, head_norms = attention.heads * size, attention.key_heads * size, architecture.head_norms
        return Layer(
            attention=attention,
            attention_norm=self._norm(f"{name}.input_layernorm", hidden),
            qkv=self._matrix(f"{name}.self_attn", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden),
            query_norm=self._norm(f"{name}.self_attn.q_norm", size, architecture.query_scale) if head_norms else None,
            key_norm=self._norm(f"{name}.self_attn.k_norm", size) if head_norms else None,
            attention_output=self._matrix(f"{name}.self_attn", {"o_proj": hidden}, queries),
            after_attention=self._norm(f"{name}.post_attention_layernorm", hidden) if is_gemma else None,
            mlp_norm=self._norm(f"{name}.{'pre_feedforward' if is_gemma else 'post_attention'}_layernorm", hidden),
            mlp=self._mlp(index, name),
            after_mlp=self._norm(f"{name}.post_feedforward_layernorm", hidden) if is_gemma else None,
        )

    def _mlp(self, index: int, layer: str) -> Mlp | Mixed:
        hidden, size, mixture = self.architecture.hidden_size, self.architecture.mlp_size, self.architecture.mixture
        if not mixture or index not in mixture.layers:
            gate_up = self._matrix(f"{layer}.mlp", {"gate_proj": size, "up_proj": size}, hidden, gated=self.fuses_gate)
            return Mlp(gate_up, self._matrix(f"{layer}.mlp", {"down_proj": hidden}, size))
        module, (gate, up, down), size = f"{layer}.{mixture.module}", mixture.projections, mixture.size
        if f"{layer}.mlp.experts.gate_up_proj" in self._weights:
            raise Refusal("The checkpoint's experts are fused. Save it again with save_original_format=True.")

        def expert(number: int) -> tuple[Tensor, Tensor, Tensor]:
            get, name = self._weights.get, f"{module}.experts.{number}.{{}}.weight".format
            return get(name(gate), size, hidden), get(name(up), size, hidden), get(name(down), hidden, size)

        # Never rounded: a small error there sends a token to another expert.
        router = self.backend.matrix([self._weights.get(f"{module}.gate.weight", mixture.experts, hidden)], exact=True)
        return Mixed(router, mixture.routing, self.backend.experts(map(expert, range(mixture.experts))))

    def _matrix(self, module: str, outputs: dict[str, int], inputs: int, gated: bool = False) -> Matrix:
        weights, biased = self._weights, self.architecture.biased
        parts = [weights.matrix(f"{module}.{name}", rows, inputs) for name, rows in outputs.items()]
        biases = [weights.get(f"{module}.{name}.bias", rows) for name, rows in outputs.items() if name in biased]
        return self.backend.matrix(parts, biases, gated)

    def _norm(self, module: str, size: int, scale: float = 1.0) -> Norm:
        weight = self._weights.get(f"{module}.weight", size)
        weight = (weight.float() + 1) * scale if self.architecture.is_gemma else weight
        return self.backend.norm(weight, self.architecture.norm_epsilon)


def _kind(layer: Any) -> object:
    return layer.attention, type(getattr(layer, "mlp", None))
