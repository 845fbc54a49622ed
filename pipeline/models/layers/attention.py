"""Attention as a token mixer. Its projections are the usual ones of `qkv`, or those of `mla`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pipeline.backends.protocols import (
    Activations,
    AttentionPlan,
    Backend,
    Batch,
    Buffer,
    LayerCache,
    Matrix,
    RopeTable,
    Sinks,
)
from pipeline.backends.specs import Attention, CacheSpec, Rope
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.mla import Mla, MlaSpec
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import Project
from pipeline.models.layers.qkv import Qkv, QkvSpec

MODULE = "self_attn"


class AttentionTemperature(NamedTuple):
    """Multiplies a query by 1 + scale * log(1 + (position + offset) // period)."""

    scale: float
    period: int
    offset: int = 0

    def prepare(self, backend: Backend, positions: Sequence[int]) -> Buffer | None:
        """The factor for each position, or None if they are all one."""
        periods = (np.array(positions) + self.offset) // self.period
        return backend.ops.upload((np.log1p(periods) * self.scale + 1).astype(np.float32)) if periods.any() else None


class AttentionInputs(NamedTuple):
    batch: Batch
    rope: RopeTable
    query_factors: Buffer | None
    plan: AttentionPlan | None  # None if no token attends


@dataclass(frozen=True)
class AttentionSpec:
    attention: Attention
    rope: Rope
    projections: QkvSpec | MlaSpec
    output_bias: bool = False
    temperature: AttentionTemperature | None = None
    sinks: bool = False  # each head has a learnt score that joins the softmax, and has no value
    input_size: int | None = None  # if it is not that of the residual stream

    @property
    def cache(self) -> CacheSpec | None:
        shares_kv = isinstance(self.projections, QkvSpec) and self.projections.only_queries
        return None if shares_kv else self.attention.cache

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        stacks = [self._output_stack(hidden, names)]
        if isinstance(self.projections, QkvSpec):
            stacks.append(self.projections.stack(self.attention, self.input_size or hidden, names))
        return [stack.within(MODULE) for stack in stacks]

    def load(self, loader: LayerLoader) -> "AttentionMixer":
        loader, backend = loader.within(MODULE), loader.backend
        inputs = self.input_size or loader.hidden_size
        projections = self.projections.load(self.attention, replace(loader, hidden_size=inputs))
        output = loader.matrix(self._output_stack(loader.hidden_size, loader.names))
        sinks = backend.weights.sinks(loader.tensor("sinks", self.attention.heads)) if self.sinks else None
        return AttentionMixer(projections, output, sinks, backend)

    def prepare(self, backend: Backend, batch: Batch, only: Sequence[int] | None) -> AttentionInputs:
        positions, written = batch.step.positions, None if self.cache else only
        factors = None
        if self.temperature:
            factors = self.temperature.prepare(backend, positions if only is None else [positions[at] for at in only])
        plan = backend.attention.plan(batch, self.attention, only) if only is None or only else None
        return AttentionInputs(batch, backend.attention.rope_table(batch, self.rope, written), factors, plan)

    def _output_stack(self, hidden: int, names: WeightNames) -> Stack:
        size = self.projections.value_size if isinstance(self.projections, MlaSpec) else self.attention.cache.head_size
        return Stack({names.attention_output: hidden}, self.attention.heads * size, self.output_bias)


class AttentionMixer(NamedTuple):
    projections: Qkv | Mla
    output: Matrix
    sinks: Sinks | None
    backend: Backend

    def write(self, project: Project, cache: LayerCache, inputs: AttentionInputs) -> Sequence[Activations]:
        """The queries, and then any gates."""
        return self.projections.write_cache(cache, project(self.projections.matrix), inputs.batch, inputs.rope)

    def read(self, written: Sequence[Activations], cache: LayerCache, inputs: AttentionInputs) -> Activations:
        assert inputs.plan is not None
        ops, (queries, *gates) = self.backend.ops, written
        if inputs.query_factors is not None:
            queries = ops.scale_rows(queries, inputs.query_factors)
        values = self.projections.values(self.backend.attention.attend(cache, queries, inputs.plan, self.sinks))
        return ops.gate(gates[0], "sigmoid", values) if gates else values
