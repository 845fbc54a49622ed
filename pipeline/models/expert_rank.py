"""One rank's part of an expert-parallel model: some of the routed experts of each layer, and all the rest."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from pipeline.backends.protocols import Backend, Experts
from pipeline.backends.specs import ExpertBiases, MoeRouting
from pipeline.backends.torch.exchange import ExpertExchange
from pipeline.backends.torch.group import Group
from pipeline.core.options import Options
from pipeline.core.step import PendingOutputs, Step
from pipeline.errors import Refusal
from pipeline.models.adapted_decoder import AdaptedDecoder
from pipeline.models.architecture import Architecture
from pipeline.models.layers.loader import LayerLoader
from pipeline.models.layers.mlp_and_moe import MlpAndMoeSpec
from pipeline.models.layers.moe import MoeSpec
from pipeline.models.layers.parts import FeedForwardSpec
from pipeline.models.loading.sources import StoredTensor
from pipeline.models.loading.weights import Weights


def check_experts(whole: Architecture, ranks: int) -> None:
    specs = (layer.mlp.moe if isinstance(layer.mlp, MlpAndMoeSpec) else layer.mlp for layer in whole.layers)
    counts = [spec.experts for spec in specs if isinstance(spec, MoeSpec)]
    if not counts:
        fix = "Use hardware.tensor_parallel to divide it, or executor=ray for a copy on each GPU"
        raise Refusal(f"hardware.expert_parallel needs a model with experts, and this one is dense. {fix}.")
    if min(counts) < ranks:
        raise Refusal(f"hardware.expert_parallel={ranks} is more than the model's {min(counts)} experts. Lower it.")


def capacity_for(steps: Sequence[Step]) -> int:
    """The most rows that any of these steps gives to a layer. With forks, the last layer may get the most."""
    return max(max(len(step.tokens), len(step.output_indexes)) for step in steps)


class ExpertRank(AdaptedDecoder):
    """A rank's decoder, on torch. It attends and samples for its own rows, and its experts serve every rank's."""

    def __init__(self, whole: Architecture, weights: Weights, backend: Backend, rank: int, options: Options) -> None:
        self.fuses_gate = not options.model.is_adapted
        self.exchange = ExpertExchange(cast(Any, backend), rank, options.hardware.ranks)
        layers = (replace(layer, mlp=_shared_out(layer.mlp, self.exchange)) for layer in whole.layers)
        super().__init__(replace(whole, layers=tuple(layers)), weights, backend)

    def join(self, store: Any) -> Group:
        with self.backend.active():
            return self.exchange.join(store)

    def run_part(self, step: Step, capacity: int | None) -> PendingOutputs:
        """Run its own step, which may be empty, while the other ranks run theirs. `capacity` is the exchange's."""
        self.exchange.begin_step(capacity)
        outputs = super().run(step) if step.tokens else list
        with self.backend.active():
            self.exchange.end_step()
        return outputs

    def profile_run(self, steps: Iterable[Step], slots: int, states: int = 0) -> None:
        """Profile with fixed-size exchanges, which take as much memory as the most uneven routing."""

        def begun() -> Iterator[Step]:
            for step in steps:
                self.exchange.begin_step(capacity_for([step]))
                yield step

        super().profile_run(begun(), slots, states)

    def start_graphs(self, rows: int, page_size: int) -> str:
        return "the exchanges of hardware.expert_parallel are not captured"


@dataclass(frozen=True)
class MoeShareSpec(MoeSpec):
    """An MoE layer of which this rank loads only its share of the routed experts."""

    exchange: ExpertExchange = field(kw_only=True)

    @property
    def held(self) -> range:
        return self.exchange.share_of(self.experts)

    def load_experts(self, loader: LayerLoader) -> Experts:
        module = loader.within(loader.names.moe).module
        stacks = [f"{module}.{name}{ending}" for name in loader.names.fused_experts for ending in ("", "_bias")]
        return super().load_experts(replace(loader, weights=_SlicedWeights(loader.weights, stacks, self)))

    def _place(self, loader: LayerLoader, router: Tensor, routing: MoeRouting, biases: ExpertBiases | None) -> Experts:
        return cast(Experts, self.exchange.load(router, self._experts(loader), routing, self.activation, biases))


def _shared_out(spec: FeedForwardSpec, exchange: ExpertExchange) -> FeedForwardSpec:
    if isinstance(spec, MlpAndMoeSpec):
        return replace(spec, moe=MoeShareSpec(**vars(spec.moe), exchange=exchange))
    return MoeShareSpec(**vars(spec), exchange=exchange) if isinstance(spec, MoeSpec) else spec


class _SlicedWeights(Weights):
    """Weights that give only the held experts of each of these `stacks`."""

    def __init__(self, whole: Weights, stacks: Iterable[str], spec: MoeSpec) -> None:
        vars(self).update(vars(whole))
        self.tensors = self.tensors | {name: _held_of(self.tensors[name], spec) for name in stacks if name in self}


def _held_of(stack: StoredTensor, spec: MoeSpec) -> StoredTensor:
    held = slice(spec.held.start, spec.held.stop)
    if stack.shape[:1] != (spec.experts,):
        raise Refusal(f"The weight {stack.name} has shape {stack.shape}, but config.json has {spec.experts} experts.")

    def read() -> Tensor:
        if not stack.unstack:
            return cast(Tensor, stack.read())[held]
        return torch.stack([cast(Tensor, expert.read()) for expert in stack.slices()[held]])

    return stack._replace(shape=(len(spec.held), *stack.shape[1:]), read=read)
