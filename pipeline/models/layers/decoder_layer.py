"""One layer of the shared decoder, loaded from a checkpoint according to its spec."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from pipeline.backends.protocols import Activations, Backend, Batch, Experts, LayerCache, Matrix, Norm, RopeTable
from pipeline.backends.specs import Activation, Attention, CacheSpec, Weight
from pipeline.models.architecture import Architecture, LayerSpec, MlaSpec, MlpSpec, MoeSpec, QkvSpec
from pipeline.models.layers.mla import Mla
from pipeline.models.layers.moe import load_moe
from pipeline.models.layers.rope import deinterleave
from pipeline.models.loading.weights import Weights


class Qkv(NamedTuple):
    """The usual projections of attention, stacked in one matrix. `Mla` has the same two methods."""

    matrix: Matrix
    qk_norms: tuple[Norm, Norm] | None
    backend: Backend

    def write_cache(self, cache: LayerCache, projected: Activations, batch: Batch, rope: RopeTable) -> Activations:
        """Store what `matrix` gave in the cache, and return the queries."""
        return self.backend.attention.write_kv(cache, projected, batch, rope, self.qk_norms)

    def values(self, attended: Activations) -> Activations:
        """The input of the output projection."""
        return attended


class Mlp(NamedTuple):
    gate_up: Matrix
    down: Matrix
    activation: Activation


@dataclass(frozen=True)
class Layer:
    spec: LayerSpec
    cache: CacheSpec
    attention_norm: Norm
    projections: Qkv | Mla
    attention_output: Matrix
    mlp_norm: Norm
    mlp: Mlp | Experts
    after_attention: Norm | None  # this and the next are the sandwich norms
    after_mlp: Norm | None


@dataclass(frozen=True)
class LayerLoader:
    architecture: Architecture
    weights: Weights
    backend: Backend
    fuses_gate: bool

    def layer(self, index: int) -> Layer:
        spec, hidden = self.architecture.layers[index], self.architecture.hidden_size
        name, attention, module = f"model.layers.{index}", spec.attention, f"model.layers.{index}.self_attn"
        if isinstance(spec.projections, MlaSpec):
            projections: Qkv | Mla = Mla(spec.projections, attention, module, hidden, self.weights, self.backend)
            values = attention.heads * spec.projections.value_size
        else:
            projections = self._qkv(spec.projections, attention, module)
            values = attention.heads * attention.cache.head_size
        return Layer(
            spec=spec,
            cache=attention.cache,
            attention_norm=self.norm(f"{name}.input_layernorm", hidden),
            projections=projections,
            attention_output=self._matrix(module, {"o_proj": hidden}, values, spec.output_bias),
            mlp_norm=self.norm(f"{name}.{self.architecture.names.mlp_norm}", hidden),
            mlp=self._mlp(spec.mlp, name),
            after_attention=self.norm(f"{name}.post_attention_layernorm", hidden) if spec.sandwich_norms else None,
            after_mlp=self.norm(f"{name}.post_feedforward_layernorm", hidden) if spec.sandwich_norms else None,
        )

    def norm(self, module: str, size: int) -> Norm:
        weight, offset = self.weights.get(f"{module}.weight", size), self.architecture.norm_offset
        return self.backend.weights.norm(weight.float() + offset if offset else weight, self.architecture.norm_epsilon)

    def _qkv(self, spec: QkvSpec, attention: Attention, module: str) -> Qkv:
        size, loader, norms = attention.cache.head_size, self.backend.weights, None
        keys = attention.cache.kv_heads * size
        outputs = {"q_proj": attention.heads * size, "k_proj": keys, "v_proj": keys}
        parts, biases = self._parts(module, outputs, self.architecture.hidden_size, spec.bias)
        if spec.interleaved_rope:
            parts[:2] = [deinterleave(part, size) for part in parts[:2]]
            biases[:2] = [deinterleave(bias, size) for bias in biases[:2]]
        if spec.qk_norm == "weighted":
            norms = self.norm(f"{module}.q_norm", size), self.norm(f"{module}.k_norm", size)
        elif spec.qk_norm == "unweighted":
            norms = (norm := loader.norm(torch.ones(size), self.architecture.norm_epsilon)), norm
        return Qkv(loader.matrix(parts, biases), norms, self.backend)

    def _mlp(self, spec: MlpSpec | MoeSpec, layer: str) -> Mlp | Experts:
        hidden, names = self.architecture.hidden_size, self.architecture.names
        if isinstance(spec, MoeSpec):
            return load_moe(spec, names, layer, hidden, self.weights, self.backend.weights)
        module, inner = f"{layer}.{names.mlp}", {"gate_proj": spec.size, "up_proj": spec.size}
        gate_up = self._matrix(module, inner, hidden, spec.bias, gated=self.fuses_gate)
        return Mlp(gate_up, self._matrix(module, {"down_proj": hidden}, spec.size, spec.bias), spec.activation)

    def _matrix(self, module: str, outputs: dict[str, int], inputs: int, bias: bool, gated: bool = False) -> Matrix:
        return self.backend.weights.matrix(*self._parts(module, outputs, inputs, bias), gated)

    def _parts(
        self, module: str, outputs: dict[str, int], inputs: int, bias: bool
    ) -> tuple[list[Weight], list[torch.Tensor]]:
        """The weights and biases of a module's projections. `outputs` has the name and the rows of each."""
        parts = [self.weights.matrix(f"{module}.{name}", rows, inputs) for name, rows in outputs.items()]
        return parts, [self.weights.get(f"{module}.{name}.bias", rows) for name, rows in outputs.items() if bias]
