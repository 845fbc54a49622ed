"""How a caller shapes what a sample generates. A `RowError` from any of these fails that sample alone."""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol


class Constraint(Protocol):
    """One for each sample. Only the scheduler's thread drives it."""

    def allowed(self) -> bytes:
        """A byte for each token of the vocabulary, where zero forbids it. Empty allows them all."""

    def forced(self) -> list[int]:
        """Consume and return the tokens that must come next. Asked before the first choice and after each `accept`."""

    def accept(self, token: int) -> None:
        """Consume a chosen token."""


# From the prompt's and the generated tokens, and a float32 NumPy row of logits, to logits. -inf forbids a token.
Processor = Callable[[list[int], Any], Any]


class Constraints(NamedTuple):
    """Makers of each sample's own constraint and processor. Duplicates merge only if these are equal."""

    constraint: Callable[[], Constraint] | None = None
    processor: Callable[[], Processor] | None = None


UNCONSTRAINED = Constraints()
