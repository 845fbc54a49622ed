"""A mixture of experts: how each family routes, and where its checkpoint keeps the weights."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from pipeline.backends.protocol import Backend, Experts, Matrix, MoeRouting
from pipeline.errors import NotBuiltIn, Refusal
from pipeline.models.loading.weights import Weights

USUAL_NAMES = "gate_proj", "up_proj", "down_proj"


@dataclass(frozen=True)
class Mixture:
    layers: frozenset[int]  # the others have a plain MLP
    experts: int  # routed ones
    size: int
    routing: MoeRouting
    has_bias: bool = False
    # In a checkpoint.
    module: str = "mlp"
    projections: tuple[str, str, str] = USUAL_NAMES
    is_stacked: bool = False  # Llama 4's experts are in two tensors, transposed


@dataclass(frozen=True)
class Mixed:
    """One layer's, loaded."""

    router: Matrix
    routing: MoeRouting
    experts: Experts


def read_mixture(config: Any) -> Mixture | None:
    layers, kind = range(config.num_hidden_layers), config.model_type
    if kind == "mixtral":
        routing, experts = MoeRouting(config.num_experts_per_tok, normalised=True), config.num_local_experts
        mixture = Mixture(frozenset(layers), experts, config.intermediate_size, routing)
        return replace(mixture, module="block_sparse_moe", projections=("w1", "w3", "w2"))
    if kind == "qwen3_moe" and config.num_experts:
        sparse = {at for at in layers if (at + 1) % config.decoder_sparse_step == 0} - set(config.mlp_only_layers or ())
        routing = MoeRouting(config.num_experts_per_tok, config.norm_topk_prob)
        return Mixture(frozenset(sparse), config.num_experts, config.moe_intermediate_size, routing)
    if kind == "llama4_text":
        routing = MoeRouting(config.num_experts_per_tok, normalised=False, sigmoid=True, shared=1, weighs_inputs=True)
        mixture = Mixture(frozenset(config.moe_layers), config.num_local_experts, config.intermediate_size, routing)
        return replace(mixture, module="feed_forward", is_stacked=True)
    if kind.startswith("deepseek") and (sparse := set(layers[config.first_k_dense_replace :])):
        size, routing = config.moe_intermediate_size, _deepseek_routing(config)
        return Mixture(frozenset(sparse), config.n_routed_experts, size, routing, has_bias=routing.sigmoid)
    return None


def _deepseek_routing(config: Any) -> MoeRouting:
    routing = MoeRouting(
        config.num_experts_per_tok, False, scale=config.routed_scaling_factor, shared=config.n_shared_experts or 0
    )
    grouped = replace(routing, groups=config.n_group or 1, kept_groups=config.topk_group or 1)
    if config.model_type == "deepseek_v3":
        return replace(grouped, normalised=bool(config.norm_topk_prob), sigmoid=True, group_leaders=2)
    if config.mlp_bias or config.topk_method not in ("greedy", "group_limited_greedy"):
        raise NotBuiltIn("The model's experts have biases, or a topk_method that is not supported.")
    return routing if config.topk_method == "greedy" else grouped


def load_mixed(mixture: Mixture, layer: str, hidden: int, weights: Weights, backend: Backend) -> Mixed:
    module, routing = f"{layer}.{mixture.module}", mixture.routing
    if f"{layer}.mlp.experts.gate_up_proj" in weights:
        raise Refusal("The checkpoint's experts are fused. Save it again with save_original_format=True.")
    if mixture.has_bias:
        bias = weights.get(f"{module}.gate.e_score_correction_bias", mixture.experts)
        routing = replace(routing, bias=tuple(bias.tolist()))
    router = weights.get(f"{module}.{'router' if mixture.is_stacked else 'gate'}.weight", mixture.experts, hidden)
    return Mixed(backend.router(router), routing, backend.experts(_each(mixture, module, hidden, weights)))


def _each(mixture: Mixture, module: str, hidden: int, weights: Weights) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Gate, up and down. A shared MLP is cut into experts of the usual size, and joins their grouped product."""

    def mlp(name: str, size: int) -> tuple[Tensor, Tensor, Tensor]:
        gate, up, down = (f"{module}.{name}.{each}.weight" for each in mixture.projections)
        return weights.get(gate, size, hidden), weights.get(up, size, hidden), weights.get(down, hidden, size)

    size, shared = mixture.size, mixture.routing.shared
    if mixture.is_stacked:
        gates, ups = weights.halves(f"{module}.experts.gate_up_proj", mixture.experts, hidden, size)
        downs = weights.get(f"{module}.experts.down_proj", mixture.experts, size, hidden)
        for gate, up, down in zip(gates, ups, downs, strict=True):
            yield gate.T.contiguous(), up.T.contiguous(), down.T.contiguous()
    else:
        yield from (mlp(f"experts.{number}", size) for number in range(mixture.experts))
    if shared:
        gate, up, down = mlp("shared_expert" if mixture.is_stacked else "shared_experts", shared * size)
        yield from zip(
            gate.split(size), up.split(size), (each.contiguous() for each in down.split(size, 1)), strict=True
        )
