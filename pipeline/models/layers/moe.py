"""Loads a mixture-of-experts (MoE) layer from a checkpoint."""

from collections.abc import Iterator
from dataclasses import replace

from torch import Tensor

from pipeline.backends.protocols import Experts, WeightLoader
from pipeline.backends.specs import Expert
from pipeline.errors import Refusal
from pipeline.models.architecture import MoeSpec, WeightNames
from pipeline.models.loading.weights import Weights


def load_moe(
    spec: MoeSpec, names: WeightNames, layer: str, hidden: int, weights: Weights, loader: WeightLoader
) -> Experts:
    module, routing = f"{layer}.{names.moe}", spec.routing
    if f"{layer}.mlp.experts.gate_up_proj" in weights:
        raise Refusal("The checkpoint's experts are fused. Save it again with save_original_format=True.")
    if spec.routing_bias:
        bias = weights.get(f"{module}.{names.router}.e_score_correction_bias", spec.experts)
        routing = replace(routing, bias=tuple(bias.tolist()))
    router = weights.get(f"{module}.{names.router}.weight", spec.experts, hidden)
    return loader.experts(router, _experts(spec, names, module, hidden, weights), routing)


def _experts(spec: MoeSpec, names: WeightNames, module: str, hidden: int, weights: Weights) -> Iterator[Expert]:
    """The routed experts, and then the shared MLP cut into experts of the same size, to join their grouped product."""

    def mlp(name: str, size: int) -> Expert:
        gate, up, down = (f"{module}.{name}.{projection}.weight" for projection in names.expert)
        return weights.get(gate, size, hidden), weights.get(up, size, hidden), weights.get(down, hidden, size)

    size = spec.size
    if names.stacks_experts:
        gates, ups = weights.halves(f"{module}.experts.gate_up_proj", spec.experts, hidden, size)
        downs = weights.get(f"{module}.experts.down_proj", spec.experts, size, hidden)
        for gate, up, down in zip(gates, ups, downs, strict=True):
            yield gate.T.contiguous(), up.T.contiguous(), down.T.contiguous()
    else:
        yield from (mlp(f"experts.{number}", size) for number in range(spec.experts))
    if spec.routing.shared:
        gate, up, down = mlp(names.shared_expert, spec.routing.shared * size)
        yield from zip(gate.split(size), up.split(size), map(Tensor.contiguous, down.split(size, 1)), strict=True)
