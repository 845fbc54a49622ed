"""What a recurrent layer needs of a backend: a pool of states, and the recurrences that advance them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod
from typing import NewType, Protocol

from pipeline.core.step import StateRows

StatePool = NewType("StatePool", object)


@dataclass(frozen=True)
class StateSpec:
    """The cache of a recurrent layer. A slot holds one sequence's state: float32 arrays of these shapes."""

    shapes: tuple[tuple[int, ...], ...]

    @property
    def slot_bytes(self) -> int:
        return 4 * sum(map(prod, self.shapes))


class Recurrence(Protocol):
    def allocate(self, spec: StateSpec, slots: int) -> StatePool:
        """One layer's pool. On the host, a slot takes no memory until it is written."""

    def read(self, pools: Sequence[StatePool], slot: int) -> Callable[[], StateRows]:
        """Start to copy a slot out, as the steps so far leave it. Any thread may call the result to wait for it."""

    def write(self, pools: Sequence[StatePool], slot: int, rows: StateRows) -> None:
        """Fill a slot with what `read` gave, before the next step runs."""
