"""The paged route, for a model whose tokens interact only in attention. It gets our attention and our prefix cache."""

import torch
from torch import Tensor

from pipeline.backends.protocols import AttentionPlan, Backend, Batch, RopeTable
from pipeline.backends.specs import Attention
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.architecture import Architecture
from pipeline.models.fallback.attention import Call, run_packed
from pipeline.models.fallback.modules import Modules, submit
from pipeline.models.layers.rope import no_rope
from pipeline.models.paged import PagedModel

Inputs = tuple[Step, Batch, dict[Attention, tuple[RopeTable, AttentionPlan]]]


class PagedDecoder(PagedModel):
    takes_placeholders = False  # transformers' modules need real token ids

    def __init__(self, architecture: Architecture, modules: Modules, layers: list[Attention], backend: Backend) -> None:
        super().__init__(architecture, backend)
        self.layers, self._modules = layers, modules

    def prepare(self, step: Step) -> Inputs:
        """The model applies its own RoPE before we see its queries and keys, so our tables rotate nothing."""
        attention, batch, by_kind = self.backend.attention, self.backend.attention.prepare(step), {}
        for kind in set(self.layers):
            by_kind[kind] = attention.rope_table(batch, no_rope(kind.cache.head_size)), attention.plan(batch, kind)
        return step, batch, by_kind

    def forward(self, inputs: Inputs) -> PendingOutputs:
        (step, batch, by_kind), ops, attention = inputs, self.backend.ops, self.backend.attention
        layers = self._loaded_layers(batch, step.wait_for_layer)

        def attend(call: Call) -> Tensor:
            layer, cache = next(layers)
            rope, plan = by_kind[layer]
            qkv = ops.from_torch(torch.cat([call.queries, call.keys, call.values], 1).flatten(1))
            return ops.to_torch(attention.attend(cache, attention.write_kv(cache, qkv, batch, rope), plan))

        lists = (ints.tolist() for ints in (step.tokens, step.positions, step.logits_indexes, step.state_indexes))
        result = run_packed(self._modules, attend, *lists)
        return submit(self.backend, batch, step, result.logits, result.states)
