"""Mamba-2 as a token mixer: a state-space layer with one decay for each head."""

from dataclasses import dataclass

from pipeline.backends.protocols import Activations
from pipeline.backends.recurrence import RecurrencePlan, StatePool, StateSpec
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.recurrent import Mix, RecurrentSpec, load_convolution, load_scan, split_columns

MODULE = "mamba"


@dataclass(frozen=True)
class Mamba2Spec(RecurrentSpec):
    """Its first projection gives the gate, the values (x), the keys (B), the queries (C) and the steps."""

    groups: int  # of heads that share B and C
    heads: int
    state_size: int
    head_size: int
    taps: int
    step_limits: tuple[float, float]
    bias: bool  # of the projections
    convolution_bias: bool

    @property
    def cache(self) -> StateSpec:
        return StateSpec(((self.taps - 1, sum(self._xbc)), (self.heads, self.head_size, self.state_size)))

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        inner = self.heads * self.head_size
        first = Stack({"in_proj": inner + sum(self._xbc) + self.heads}, hidden, self.bias)
        return [first.within(MODULE), Stack({"out_proj": hidden}, inner, self.bias).within(MODULE)]

    def load_mix(self, loader: LayerLoader) -> Mix:
        loader, recurrence, widths = loader.within(MODULE), loader.backend.recurrence, self._xbc
        convolution = load_convolution(loader.within("conv1d"), sum(widths), self.taps, self.convolution_bias)
        scan = load_scan(loader, self.groups, self.heads, widths[0])._replace(step_limits=self.step_limits)
        skip = recurrence.constants(loader.tensor("D", self.heads))

        def mix(projected: Activations, pool: StatePool, plan: RecurrencePlan) -> Activations:
            gate, xbc, steps = split_columns(projected, widths[0], sum(widths), self.heads)
            values, keys, queries = split_columns(recurrence.convolve(pool, xbc, convolution, plan), *widths)
            return recurrence.mamba2(pool, (queries, keys, values), steps, skip, gate, scan, plan)

        return mix

    @property
    def _xbc(self) -> tuple[int, int, int]:
        return self.heads * self.head_size, self.groups * self.state_size, self.groups * self.state_size
