"""What a recurrent layer needs of a backend: a pool of states, and the recurrences that advance them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import inf, prod
from typing import Any, NamedTuple, NewType, Protocol, TypeVar

from torch import Tensor

from pipeline.core.step import StateRows, Step

StatePool = NewType("StatePool", object)
RecurrencePlan = NewType("RecurrencePlan", object)
Constants = Any  # a few of a layer's weights, in float32 on the device
Columns = TypeVar("Columns")  # some columns of the `Activations` of a step, which an operation may overwrite

L2_EPSILON = 1e-6  # of Gated DeltaNet's queries and keys, whatever the config gives its other norms


@dataclass(frozen=True)
class StateSpec:
    """The cache of a recurrent layer. A slot holds one sequence's state: float32 arrays of these shapes.

    The first is the convolution's last inputs, [taps - 1, channels]. A layer with a scan has a second, [heads, value
    size, key size]. A backend may order the numbers of each as it likes.
    """

    shapes: tuple[tuple[int, ...], ...]

    @property
    def slot_bytes(self) -> int:
        return 4 * sum(map(prod, self.shapes))


class Convolution(NamedTuple):
    """A causal convolution of each channel by itself."""

    taps: Constants  # [taps, channels], the oldest input's first
    bias: Constants


class Scan(NamedTuple):
    """A recurrence whose state is a matrix for each head.

    At each token the matrix decays, gains the outer product of a value and a key, and is multiplied by a query.
    Neighbouring heads may share their queries and keys. The decay is exp(rate * step), where the step is the softplus
    of a token's `steps` plus the bias, kept within the limits.
    """

    key_heads: int
    rates: Constants  # one for each head, and negative
    step_bias: Constants
    norm_weight: Constants  # one for each column of the result
    norm_epsilon: float
    step_limits: tuple[float, float] = (0.0, inf)


class Recurrence(Protocol):
    """Each operation takes a row for every token of the step, and advances the pool along `Step.recurrent_spans`."""

    slot_copies: int  # how many times a slot may be in memory at once

    def allocate(self, spec: StateSpec, slots: int) -> StatePool:
        """One layer's pool. On the host, a slot takes no memory until it is written."""

    def read(self, pools: Sequence[StatePool], slot: int) -> Callable[[], StateRows]:
        """Start to copy a slot out, as the steps so far leave it. Any thread may call the result to wait for it."""

    def write(self, pools: Sequence[StatePool], slot: int, rows: StateRows) -> None:
        """Fill a slot with what `read` gave, before the next step runs."""

    def constants(self, weight: Tensor) -> Constants: ...

    def expect_layer(self, spec: StateSpec, columns: int, mix: Callable[[Any, Any, Any], Any]) -> None:
        """While the model loads: kernels may be tried on this layer. `mix` runs it on `columns`, a pool and a plan."""

    def plan(self, step: Step) -> RecurrencePlan:
        """Prepare for all recurrent layers. No span may be empty."""

    def convolve(
        self,
        pool: StatePool,
        x: Columns,
        convolution: Convolution,
        plan: RecurrencePlan,
        gates: tuple[Columns, Columns] | None = None,
    ) -> Columns:
        """The SiLU of the convolution. With `gates` there is no SiLU: they multiply the input and the result."""

    def gated_delta(
        self,
        pool: StatePool,
        qkv: tuple[Columns, Columns, Columns],
        steps: Columns,
        strengths: Columns,
        gate: Columns,
        scan: Scan,
        plan: RecurrencePlan,
    ) -> Columns:
        """Gated DeltaNet. Queries and keys are scaled to unit length, and queries then by 1 / sqrt(key size).

        A token writes its value less what the decayed state returns for its key, times the sigmoid of its strength.
        Each head's result is normalised, and then multiplied by the SiLU of `gate`.
        """

    def mamba2(
        self,
        pool: StatePool,
        qkv: tuple[Columns, Columns, Columns],
        steps: Columns,
        skip: Constants,
        gate: Columns,
        scan: Scan,
        plan: RecurrencePlan,
    ) -> Columns:
        """Mamba-2, whose C, B and x are `qkv`. A token writes its value times its step.

        A head's result gains its value times `skip`. It is multiplied by the SiLU of `gate`, and then normalised
        together with the heads that share its key.
        """
