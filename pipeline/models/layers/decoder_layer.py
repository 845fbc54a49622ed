"""One layer of the decoder, loaded from a checkpoint into a backend."""

from dataclasses import dataclass, replace

import torch

from pipeline.backends.protocol import Attention, Backend, Matrix, Norm, Rope, Weight
from pipeline.models.architecture import Architecture
from pipeline.models.layers.mla import Latent
from pipeline.models.layers.moe import Mixed, load_mixed
from pipeline.models.layers.rope import in_halves
from pipeline.models.loading.weights import Weights


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class Layer:
    attention: Attention
    attention_norm: Norm
    qkv: Matrix
    attention_output: Matrix
    mlp_norm: Norm
    mlp: Mlp | Mixed
    own_rotary: Rope | None = None
    latent: Latent | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    after_attention: Norm | None = None
    after_mlp: Norm | None = None


@dataclass(frozen=True)
class LayerLoader:
    architecture: Architecture
    weights: Weights
    backend: Backend
    fuses_gate: bool

    def layer(self, index: int) -> Layer:
        architecture, name = self.architecture, f"model.layers.{index}"
        attention, hidden, module = architecture.layers[index], architecture.hidden_size, f"{name}.self_attn"
        shape, own_rotary = architecture.latent, architecture.own_rotary.get(index)
        latent = Latent(shape, attention, module, hidden, self.weights, self.backend) if shape else None
        turns_pairs = bool(architecture.llama4) and not own_rotary
        values = attention.heads * (shape.value_size if shape else attention.head_size)
        mlp_norm = "pre_feedforward" if architecture.is_gemma else "post_attention"
        layer = Layer(
            attention=attention,
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            qkv=latent.down if latent else self._qkv(module, attention, turns_pairs),
            attention_output=self._matrix(module, {"o_proj": hidden}, values),
            mlp_norm=self.norm(f"{name}.{mlp_norm}_layernorm", hidden),
            mlp=self._mlp(index, name),
            own_rotary=own_rotary,
            latent=latent,
        )
        if architecture.head_norms:
            query_norm, key_norm = (self.norm(f"{module}.{each}_norm", attention.head_size) for each in "qk")
            layer = replace(layer, query_norm=query_norm, key_norm=key_norm)
        if turns_pairs and architecture.llama4 and architecture.llama4.norms_heads:
            norm = self.backend.norm(torch.ones(attention.head_size), architecture.norm_epsilon)
            layer = replace(layer, query_norm=norm, key_norm=norm)
        if architecture.is_gemma:
            after = [self.norm(f"{name}.post_{each}_layernorm", hidden) for each in ("attention", "feedforward")]
            layer = replace(layer, after_attention=after[0], after_mlp=after[1])
        return layer

    def norm(self, module: str, size: int) -> Norm:
        weight, architecture = self.weights.get(f"{module}.weight", size), self.architecture
        return self.backend.norm(weight.float() + 1 if architecture.is_gemma else weight, architecture.norm_epsilon)

    def _qkv(self, module: str, attention: Attention, turns_pairs: bool) -> Matrix:
        queries, keys = attention.heads * attention.head_size, attention.key_heads * attention.head_size
        outputs = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        parts, biases = self._parts(module, outputs, self.architecture.hidden_size)
        for tensors in (parts, biases) if turns_pairs else ():
            tensors[:2] = [in_halves(each, attention.head_size) for each in tensors[:2]]
        return self.backend.matrix(parts, biases)

    def _mlp(self, index: int, layer: str) -> Mlp | Mixed:
        hidden, size, mixture = self.architecture.hidden_size, self.architecture.mlp_size, self.architecture.mixture
        if mixture and index in mixture.layers:
            return load_mixed(mixture, layer, hidden, self.weights, self.backend)
        module = f"{layer}.{'feed_forward' if self.architecture.llama4 else 'mlp'}"
        gate_up = self._matrix(module, {"gate_proj": size, "up_proj": size}, hidden, gated=self.fuses_gate)
        return Mlp(gate_up, self._matrix(module, {"down_proj": hidden}, size))

    def _matrix(self, module: str, outputs: dict[str, int], inputs: int, gated: bool = False) -> Matrix:
        return self.backend.matrix(*self._parts(module, outputs, inputs), gated)

    def _parts(self, module: str, outputs: dict[str, int], inputs: int) -> tuple[list[Weight], list[torch.Tensor]]:
        weights, biased = self.weights, self.architecture.biased
        parts = [weights.matrix(f"{module}.{name}", rows, inputs) for name, rows in outputs.items()]
        return parts, [weights.get(f"{module}.{name}.bias", rows) for name, rows in outputs.items() if name in biased]
