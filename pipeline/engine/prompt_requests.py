"""Requests that generate nothing: prompt logprobs, and pooled hidden states.

The KV cache holds neither logprobs nor states. So a request that needs them at every position copies those of the
prefix that it shares with the request before it. With sorted rows, no earlier row shares a longer one.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from pipeline.cache.prefixes import shared_length
from pipeline.core.pooling import pool
from pipeline.core.step import PooledText, SamplingMetadata, TokenOutput
from pipeline.engine.params import EmbedParams, Prompt
from pipeline.engine.request import NOT_FINITE, Request


@dataclass
class PreviousPrompt:
    """The last prompt to be fully scheduled. Its results are filled in before the next request gets any output."""

    keys: list[int] = field(default_factory=list)
    results: list[Any] = field(default_factory=list)


class EveryPositionRequest(Request, ABC):
    """A request with a result at every position of its prompt."""

    generates = False
    can_be_steady = False

    def __init__(self, prompt: Prompt, previous: PreviousPrompt) -> None:
        super().__init__(prompt)
        self.previous = previous
        self._results: list[Any] = []  # one for each position, up to the first that was not finite
        self._copy_from: list[Any] | None = None
        self._num_outputs = self.next_output = 0
        self.num_unchecked = self.length
        if not self.length:
            self.values = []
            self._finish("stop")

    @property
    def length(self) -> int:
        return self.prompt_length - self.lookahead

    def max_cached_tokens(self) -> int:
        if self.admitted_at is None:
            shared = max(shared_length(self.keys, self.previous.keys) - self.lookahead, 0)
            self._num_outputs = self.next_output = min(shared, self.length - 1)
            self._copy_from = self.previous.results
        return self.next_output

    def on_scheduled(self) -> None:
        self.previous.keys, self.previous.results = self.keys, self._results

    def add_output(self, output: TokenOutput) -> None:
        if self._copy_from is not None:
            self._results += self._copy_from[: self._num_outputs]
            self._copy_from = None
        if output.token >= 0 and len(self._results) == self._num_outputs:
            self._results.append(self._result(output))
        self._num_outputs += 1
        if self._num_outputs == self.length:
            is_finite = len(self._results) == self.length
            self.values, self._results = self._values() if is_finite else None, []
            self._finish("stop", None if is_finite else NOT_FINITE)

    @abstractmethod
    def _result(self, output: TokenOutput) -> Any: ...

    @abstractmethod
    def _values(self) -> list[float]: ...


class ScoreRequest(EveryPositionRequest):
    """Prompt logprobs. A position's result is the logprob of the token after it, so the last is never computed."""

    lookahead = 1

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        return SamplingMetadata.for_logprobs([self.tokens[position + 1]])

    def _result(self, output: TokenOutput) -> Any:
        return output.values[0]

    def _values(self) -> list[float]:
        return self._results.copy()


class MeanPoolingRequest(EveryPositionRequest):
    """The mean hidden state. A position's result is the running sum, so chunks and copies cannot reorder additions.

    A row thus adds only its own positions, where a `PoolingRequest` would add up a shared prefix again for every row.
    """

    wants_states = True

    def _result(self, output: TokenOutput) -> Any:
        return output.values + (self._results[-1] if self._results else 0)

    def _values(self) -> list[float]:
        return list((self._results[-1] / self.length).tolist())


class PoolingRequest(EveryPositionRequest):
    """Any other pooling. A position's result is its hidden state."""

    wants_states = True

    def __init__(self, prompt: Prompt, previous: PreviousPrompt, params: EmbedParams) -> None:
        super().__init__(prompt, previous)
        self._text = PooledText(self.length, params.pooling, params.skip)

    def _result(self, output: TokenOutput) -> Any:
        return output.values.copy()  # or it would keep all the states of its step

    def _values(self) -> list[float]:
        return list(pool([self._results[at] for at in self._text.pooled_positions], self._text).tolist())


class LastPoolingRequest(Request):
    """The hidden state of the last token."""

    generates = False
    can_be_steady = False
    wants_states = True

    def add_output(self, output: TokenOutput) -> None:
        if output.token < 0:
            self.fail(NOT_FINITE)
        else:
            self.values = output.values.tolist()
            self._finish("stop")
