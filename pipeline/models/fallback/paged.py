from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from pipeline.backends.protocol import Attention, Backend, LayerCache
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.architecture import Architecture
from pipeline.models.fallback.attention import Call, run_packed
from pipeline.models.fallback.modules import Modules, submit
from pipeline.models.layers.rope import no_rotary
from pipeline.models.paged import PagedModel


@dataclass(frozen=True)
class GeneralLayer:
    attention: Attention


class GeneralDecoder(PagedModel):
    """For a model whose tokens meet only in attention. It has turned its queries and keys before we see them."""

    takes_placeholders = False

    def __init__(self, architecture: Architecture, modules: Modules, layers: list[Attention], backend: Backend) -> None:
        super().__init__(architecture, backend)
        self.layers = list(map(GeneralLayer, layers))
        self._modules = modules

    def _run(self, step: Step, layers: Sequence[GeneralLayer], caches: Sequence[LayerCache]) -> PendingOutputs:
        ops = self.backend
        batch = ops.batch(step, self.architecture.rotary)
        sizes = {layer.attention.head_size for layer in layers}
        unturned = {size: ops.turned(batch, step, no_rotary(size)) for size in sizes}
        arrived = self._arrived(step, batch, layers, caches)

        def attend(call: Call) -> Tensor:
            layer, cache = next(arrived)
            qkv = ops.rows(torch.cat([call.queries, call.keys, call.values], 1).flatten(1))
            queries = ops.write_cache(cache, qkv, unturned[layer.attention.head_size], None, None)
            return ops.tensor(ops.attend(cache, queries, batch, layer.attention))

        lists = (each.tolist() for each in (step.tokens, step.positions, step.logits_indexes, step.state_indexes))
        result = run_packed(self._modules, attend, *lists)
        return submit(ops, batch, step, result.logits, result.states)
