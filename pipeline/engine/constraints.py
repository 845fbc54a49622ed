"""The interfaces of constrained decoding and logit processors. A `RowError` from one fails that sample alone."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from pipeline.core.step import Mask
from pipeline.engine.biases import LogitAdjustment


class Constraint(Protocol):
    """The state of a grammar for one sample. Only the scheduler's thread calls it."""

    def allowed(self) -> Mask:
        """The mask for the next token."""

    def forced(self) -> list[int]:
        """Consume and return the tokens that must come next. Called at the start and after each `accept`."""

    def accept(self, token: int) -> None:
        """Consume a sampled token."""


# Takes all tokens so far and a float32 NumPy row of logits, and returns new logits. -inf forbids a token.
Processor = Callable[[list[int], Any], Any]


class Constraints(NamedTuple):
    """Factories of each sample's own constraint and processor. Identical rows merge only if these are equal."""

    constraint: Callable[[], Constraint] | None = None
    processor: Callable[[], Processor] | None = None
    adjustment: LogitAdjustment | None = None  # applied after the processor


UNCONSTRAINED = Constraints()
