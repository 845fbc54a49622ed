"""A gated short convolution as a token mixer."""

from dataclasses import dataclass

from pipeline.backends.protocols import Activations
from pipeline.backends.recurrence import RecurrencePlan, StatePool, StateSpec
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.recurrent import Mix, RecurrentSpec, load_convolution, split_columns


@dataclass(frozen=True)
class ShortConvSpec(RecurrentSpec):
    channels: int
    taps: int
    bias: bool  # of the projections and of the convolution

    @property
    def cache(self) -> StateSpec:
        return StateSpec(((self.taps - 1, self.channels),))

    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        first = Stack({"conv.in_proj": 3 * self.channels}, hidden, self.bias)
        return [first, Stack({"conv.out_proj": hidden}, self.channels, self.bias)]

    def load_mix(self, loader: LayerLoader) -> Mix:
        recurrence = loader.backend.recurrence
        convolution = load_convolution(loader.within("conv.conv"), self.channels, self.taps, self.bias)

        def mix(projected: Activations, pool: StatePool, plan: RecurrencePlan) -> Activations:
            input_gate, output_gate, x = split_columns(projected, *[self.channels] * 3)
            return recurrence.convolve(pool, x, convolution, plan, (input_gate, output_gate))

        return mix
