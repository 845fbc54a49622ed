"""Asking for a prompt's own logprobs or hidden states.

The cache holds neither. So a reading takes those of the positions that it shares with the reading before it, which
in sorted rows are all that any earlier row shares.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from pipeline.cache.radix import shared_length
from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.engine.request import NOT_FINITE, Prompt, Request


@dataclass
class Trail:
    """Of the last reading whose steps have all been planned, so its results arrive before those of the next."""

    keys: list[int] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)


class Reading(Request, ABC):
    """Wants a result at every position."""

    generates = False

    def __init__(self, prompt: Prompt, trail: Trail) -> None:
        super().__init__(prompt)
        self._trail = trail
        self._results: list[Any] = []  # one for each position, up to the first that was not finite
        self._lender: list[Any] | None = None
        self._heard = self.wanted = 0

    def reusable(self) -> int:
        if self.admitted_at is None:
            shared = shared_length(self.keys, self._trail.keys)
            self._heard = self.wanted = min(self._borrowable(shared), self.length - 1)
            self._lender = self._trail.results
        return self.wanted

    def scheduled(self) -> None:
        self._trail.keys, self._trail.results = self.keys, self._results

    def accept(self, choice: TokenOutput) -> None:
        if self._lender is not None:
            self._results += self._lender[: self._heard]
            self._lender = None
        if choice.token >= 0 and len(self._results) == self._heard:
            self._results.append(self._result(choice))
        self._heard += 1
        if self._heard == self.length:
            sound = len(self._results) == self.length
            self.values, self._results = self._values() if sound else None, []
            self._finish("stop", None if sound else NOT_FINITE)

    @abstractmethod
    def _borrowable(self, shared: int) -> int:
        """How many results are the same for prompts that share this many tokens."""

    @abstractmethod
    def _result(self, choice: TokenOutput) -> Any: ...

    @abstractmethod
    def _values(self) -> list[float]: ...


class Scoring(Reading):
    """A position's result is the logprob of the token after it, so the last token is never computed."""

    def __init__(self, prompt: Prompt, trail: Trail) -> None:
        super().__init__(prompt, trail)
        self.lasting = self.length
        if not self.length:
            self.values = []
            self._finish("stop")

    @property
    def length(self) -> int:
        return self.prompt_length - 1

    def draw(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([self.tokens[position + 1]])

    def _borrowable(self, shared: int) -> int:
        return max(shared - 1, 0)

    def _result(self, choice: TokenOutput) -> Any:
        return choice.values[0]

    def _values(self) -> list[float]:
        return self._results.copy()


class MeanState(Reading):
    """A position's result is the sum of the states so far, which neither chunks nor borrowing can reorder."""

    wants_states = True

    def _borrowable(self, shared: int) -> int:
        return shared

    def _result(self, choice: TokenOutput) -> Any:
        return choice.values + (self._results[-1] if self._results else 0)

    def _values(self) -> list[float]:
        return list((self._results[-1] / self.length).tolist())


class LastState(Request):
    generates = False
    wants_states = True

    def accept(self, choice: TokenOutput) -> None:
        if choice.token < 0:
            self.fail(NOT_FINITE)
        else:
            self.values = choice.values.tolist()
            self._finish("stop")
