"""Gated DeltaNet as a token mixer: linear attention whose state decays, and corrects what it holds for a key."""

from dataclasses import dataclass

import torch

from pipeline.backends.protocols import Activations
from pipeline.backends.recurrence import RecurrencePlan, StatePool, StateSpec
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.recurrent import Mix, RecurrentSpec, load_convolution, load_scan, split_columns

MODULE = "linear_attn"


@dataclass(frozen=True)
class GatedDeltaSpec(RecurrentSpec):
    """Its first projection gives queries, keys, values, the gate, the strengths of the writes, and the steps."""

    key_heads: int
    heads: int
    key_size: int
    value_size: int
    taps: int
    grouped_by_key: bool = False  # the checkpoint fuses those projections into two, whose rows go key head by key head

    @property
    def cache(self) -> StateSpec:
        return StateSpec(((self.taps - 1, sum(self._qkv)), (self.heads, self.value_size, self.key_size)))

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        qkv, values, heads = self._qkv, self.heads * self.value_size, self.heads
        if self.grouped_by_key:
            rows = {"in_proj_qkvz": sum(qkv) + values, "in_proj_ba": 2 * heads}
            order = self._ungrouped(0, *qkv, values) + self._ungrouped(sum(qkv) + values, heads, heads)
            first = Stack(rows, hidden, order=order)
        else:
            first = Stack(
                {"in_proj_qkv": sum(qkv), "in_proj_z": values, "in_proj_b": heads, "in_proj_a": heads}, hidden
            )
        return [first.within(MODULE), Stack({"out_proj": hidden}, values).within(MODULE)]

    def load_mix(self, loader: LayerLoader) -> Mix:
        loader, recurrence, widths = loader.within(MODULE), loader.backend.recurrence, self._qkv
        convolution = load_convolution(loader.within("conv1d"), sum(widths), self.taps, has_bias=False)
        scan = load_scan(loader, self.key_heads, self.heads, self.value_size, norms=self.heads)

        def mix(projected: Activations, pool: StatePool, plan: RecurrencePlan) -> Activations:
            qkv, gate, strengths, steps = split_columns(projected, sum(widths), widths[2], self.heads, self.heads)
            queries, keys, values = split_columns(recurrence.convolve(pool, qkv, convolution, plan), *widths)
            return recurrence.gated_delta(pool, (queries, keys, values), steps, strengths, gate, scan, plan)

        return mix

    @property
    def _qkv(self) -> tuple[int, int, int]:
        return self.key_heads * self.key_size, self.key_heads * self.key_size, self.heads * self.value_size

    def _ungrouped(self, start: int, *widths: int) -> list[int]:
        """The order of rows that puts each of these parts together, where every key head has its share of each."""
        by_key = torch.arange(start, start + sum(widths)).reshape(self.key_heads, -1)
        parts = by_key.split([width // self.key_heads for width in widths], 1)
        return torch.cat([part.flatten() for part in parts]).tolist()
