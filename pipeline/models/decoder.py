"""The decoder of Llama, Mistral, Qwen2 and Qwen3, which differ only in biases, norms and windows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pipeline.backends.protocol import Activations, Attention, Backend, Batch, LayerCache, Matrix, Norm
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.weights import Weights
from pipeline.step import Outcome, Rows, Step

Linear = Callable[..., Activations]  # as `Backend.linear`


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Norm
    qkv: Matrix
    query_norm: Norm | None
    key_norm: Norm | None
    attention_output: Matrix
    mlp_norm: Norm
    gate_up: Matrix
    down: Matrix


class Decoder:
    fuses_gate = True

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
        layers = [*{layer.attention: layer for layer in self.layers[:-1]}.values(), self.layers[-1]]
        caches = self._new_caches(layers, slots)
        with self.backend.active():
            for step in steps:
                self._run(step, layers, caches)

    def _load_layers(self) -> None:
        self.final_norm = self._norm("model.norm", self.architecture.hidden_size)
        self.layers: list[Any] = [
            self._layer(f"model.layers.{i}", each) for i, each in enumerate(self.architecture.layers)
        ]

    def _embed(self, step: Step, batch: Batch) -> Activations:
        x = self.backend.embed(self.embedding, batch)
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
        x, linear = self._embed(step, batch), self._linear(step, range(len(step.tokens)))
        for layer, cache in self._arrived(step, batch, layers, caches):
            qkv = linear(x, layer.qkv, layer.attention_norm)
            queries = ops.write_cache(cache, qkv, batch, layer.query_norm, layer.key_norm)
            if layer is layers[-1]:  # no later layer reads the positions that need no output
                if not step.kept:
                    return ops.submit(batch, None)
                batch, (x, queries) = ops.keep_outputs(batch, x, queries)
                linear = self._linear(step, step.kept)
            x = linear(ops.attend(cache, queries, batch, layer.attention), layer.attention_output, add_to=x)
            x = linear(linear(x, layer.gate_up, layer.mlp_norm), layer.down, add_to=x)
        if not step.states:
            return ops.submit(batch, ops.choose(x, self.head, self.final_norm, step))
        outputs = len(step.outputs)
        chosen = ops.choose(x[:outputs], self.head, self.final_norm, step) if outputs else None
        return ops.submit(batch, chosen, ops.normalise(x[outputs:], self.final_norm))

    def _layer(self, name: str, attention: Attention) -> Layer:
        hidden, mlp, size = self.architecture.hidden_size, self.architecture.mlp_size, attention.head_size
        queries, keys = attention.heads * size, attention.key_heads * size
        head_norms = self.architecture.head_norms
        return Layer(
            attention=attention,
            attention_norm=self._norm(f"{name}.input_layernorm", hidden),
            qkv=self._matrix(f"{name}.self_attn", {"q_proj": queries, "k_proj": keys, "v_proj": keys}, hidden),
            query_norm=self._norm(f"{name}.self_attn.q_norm", size) if head_norms else None,
            key_norm=self._norm(f"{name}.self_attn.k_norm", size) if head_norms else None,
            attention_output=self._matrix(f"{name}.self_attn", {"o_proj": hidden}, queries),
            mlp_norm=self._norm(f"{name}.post_attention_layernorm", hidden),
            gate_up=self._matrix(f"{name}.mlp", {"gate_proj": mlp, "up_proj": mlp}, hidden, gated=self.fuses_gate),
            down=self._matrix(f"{name}.mlp", {"down_proj": hidden}, mlp),
        )

    def _matrix(self, module: str, outputs: dict[str, int], inputs: int, gated: bool = False) -> Matrix:
        weights, biased = self._weights, self.architecture.biased
        parts = [weights.matrix(f"{module}.{name}", rows, inputs) for name, rows in outputs.items()]
        biases = [weights.get(f"{module}.{name}.bias", rows) for name, rows in outputs.items() if name in biased]
        return self.backend.matrix(parts, biases, gated)

    def _norm(self, module: str, size: int) -> Norm:
        return self.backend.norm(self._weights.get(f"{module}.weight", size), self.architecture.norm_epsilon)
