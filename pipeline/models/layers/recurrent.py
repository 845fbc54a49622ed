"""What the recurrent mixers share: one projection in, a causal convolution, and one projection out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch

from pipeline.backends.protocols import Activations, Backend, Batch, Matrix
from pipeline.backends.recurrence import Convolution, RecurrencePlan, Scan, StatePool, StateSpec
from pipeline.models.layers.loader import LayerLoader, Stack
from pipeline.models.layers.names import WeightNames
from pipeline.models.layers.parts import Project

Mix = Callable[[Activations, StatePool, RecurrencePlan], Activations]  # from the first projection to the second


class RecurrentMixer(NamedTuple):
    input: Matrix
    mix: Mix
    output: Matrix

    def write(self, project: Project, cache: StatePool, plan: RecurrencePlan) -> Sequence[Activations]:
        return [self.mix(project(self.input), cache, plan)]

    def read(self, written: Sequence[Activations], cache: StatePool, plan: RecurrencePlan) -> Activations:
        return written[0]


class RecurrentSpec(ABC):
    """The base of a recurrent mixer's spec."""

    @property
    @abstractmethod
    def cache(self) -> StateSpec: ...

    @abstractmethod
    def stacks(self, hidden: int, names: WeightNames) -> list[Stack]:
        """The projection in, and the projection out."""

    @abstractmethod
    def load_mix(self, loader: LayerLoader) -> Mix: ...

    def load(self, loader: LayerLoader) -> RecurrentMixer:
        mix, (first, second) = self.load_mix(loader), self.stacks(loader.hidden_size, loader.names)
        columns = sum(rows for rows, _ in first.shapes.values())
        loader.backend.recurrence.expect_layer(self.cache, columns, mix)
        return RecurrentMixer(loader.matrix(first), mix, loader.matrix(second))

    def prepare(self, backend: Backend, batch: Batch, only: Sequence[int] | None) -> RecurrencePlan:
        return backend.recurrence.plan(batch.step)


def split_columns(x: Activations, *widths: int) -> list[Activations]:
    return [x[:, start:end] for start, end in pairwise(accumulate(widths, initial=0))]


def load_convolution(loader: LayerLoader, channels: int, taps: int, has_bias: bool) -> Convolution:
    weight, constants = loader.tensor("weight", channels, 1, taps), loader.backend.recurrence.constants
    bias = loader.tensor("bias", channels) if has_bias else torch.zeros(channels)
    return Convolution(constants(weight[:, 0].T), constants(bias))


def load_scan(loader: LayerLoader, key_heads: int, heads: int, norm_size: int, norms: int = 1) -> Scan:
    """The norm's weight has `norm_size` numbers, which serve `norms` times over. It never has the model's offset."""
    rates, step_bias = -loader.tensor("A_log", heads).float().exp(), loader.tensor("dt_bias", heads)
    norm_weight, constants = loader.tensor("norm.weight", norm_size).repeat(norms), loader.backend.recurrence.constants
    return Scan(key_heads, constants(rates), constants(step_bias), constants(norm_weight), loader.norm_epsilon)
