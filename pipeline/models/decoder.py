"""The decoder of Llama, Mistral, Qwen2 and Qwen3, which differ only in biases, norms and windows."""

from dataclasses import dataclass

from pipeline.backends.protocol import Attention, Backend, LayerCache, Matrix, Norm
from pipeline.models.architecture import Architecture
from pipeline.models.weights import Weights
from pipeline.step import Choice, Step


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
    def __init__(self, architecture: Architecture, weights: Weights, backend: Backend) -> None:
        self.architecture = architecture
        self.backend = backend
        self._weights = weights
        self._caches: list[LayerCache] = []

        embedding, shape = "model.embed_tokens.weight", (architecture.vocabulary_size, architecture.hidden_size)
        head = embedding if architecture.tied_head and "lm_head.weight" not in weights else "lm_head.weight"
        self.embedding = backend.table(weights.get(embedding, *shape))
        self.head = backend.matrix([weights.get(head, *shape)])
        self.final_norm = self._norm("model.norm", architecture.hidden_size)
        self.layers = [self._layer(f"model.layers.{i}", attention) for i, attention in enumerate(architecture.layers)]

    def allocate_cache(self, slots: int) -> None:
        self._caches = [self.backend.layer_cache(layer.attention, slots) for layer in self.layers]

    def run(self, step: Step) -> list[Choice]:
        ops = self.backend
        batch = ops.batch(step, self.architecture.rotary)
        x = ops.embed(self.embedding, batch)
        for layer, cache in zip(self.layers, self._caches, strict=True):
            qkv = ops.linear(x, layer.qkv, layer.attention_norm)
            queries = ops.write_cache(cache, qkv, batch, layer.query_norm, layer.key_norm)
            if layer is self.layers[-1]:  # no later layer reads the positions that need no output
                if not step.outputs:
                    return []
                batch, (x, queries) = ops.keep_outputs(batch, x, queries)
            x = ops.linear(ops.attend(cache, queries, batch, layer.attention), layer.attention_output, add_to=x)
            x = ops.linear(ops.linear(x, layer.gate_up, layer.mlp_norm), layer.down, add_to=x)
        return ops.choose(x, self.head, self.final_norm, step)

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
            gate_up=self._matrix(f"{name}.mlp", {"gate_proj": mlp, "up_proj": mlp}, hidden, gated=True),
            down=self._matrix(f"{name}.mlp", {"down_proj": hidden}, mlp),
        )

    def _matrix(self, module: str, outputs: dict[str, int], inputs: int, gated: bool = False) -> Matrix:
        get, biased = self._weights.get, self.architecture.biased
        parts = [get(f"{module}.{name}.weight", rows, inputs) for name, rows in outputs.items()]
        biases = [get(f"{module}.{name}.bias", rows) for name, rows in outputs.items() if name in biased]
        return self.backend.matrix(parts, biases, gated)

    def _norm(self, module: str, size: int) -> Norm:
        return self.backend.norm(self._weights.get(f"{module}.weight", size), self.architecture.norm_epsilon)
