import hashlib
import time
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pipeline.cache.radix import Node
from pipeline.options import SamplingOptions
from pipeline.step import Axes, Choice, Draw, Placed


class Prompt(NamedTuple):
    tokens: tuple[int, ...]
    media: tuple[Placed, ...] = ()


class Masks(NamedTuple):
    """The tokens that a request may choose first, and later, as in `Draw.allowed`."""

    first: bytes = b""
    later: bytes = b""


@dataclass(frozen=True)
class Ending:
    """What ends a sample before `max_tokens`."""

    context_length: int
    end_tokens: frozenset[int] = frozenset()
    reached_stop: Callable[[list[int]], bool] | None = None


@dataclass(eq=False)
class Request:
    """One sample of one row. A step closes the gap between its known `tokens` and the `computed` ones."""

    prompt: Prompt
    sampling: SamplingOptions
    ending: Ending
    noise_key: str = ""
    masks: Masks = field(default_factory=Masks)
    axes: list[Axes] | None = None  # of the prompt's tokens
    # Further samples of the same prompt. They take their first token from this request's logits.
    forks: list["Request"] = field(default_factory=list)

    computed: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    lock: Node | None = None
    # A placeholder for each token that a running step is choosing: ~i for that step's i-th output.
    awaited: list[int] = field(default_factory=list)

    embeddings: dict[int, Any] = field(default_factory=dict)  # by key, of the items that it has yet to compute

    choices: list[Choice] = field(default_factory=list)
    cached_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None

    queued_at: float = field(default_factory=time.perf_counter)
    admitted_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None

    def __post_init__(self) -> None:
        self.tokens = list(self.prompt.tokens)
        self.prompt_length = len(self.tokens)
        # What the cache knows each position by: its token, or its item.
        self.keys = self.tokens.copy() if self.prompt.media else self.tokens
        for item, runs in self.prompt.media:
            for start, length in runs:
                self.keys[start : start + length] = [item.key] * length

    @property
    def generated(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def length(self) -> int:
        return len(self.tokens) + len(self.awaited)

    @property
    def at_limit(self) -> bool:
        """Whether it has, or awaits, the last token that it may generate."""
        return self._is_limit(self.length)

    def axes_of(self, start: int, end: int) -> list[Axes]:
        """Generated tokens go on from the prompt's largest position."""
        assert self.axes
        shift = max(self.axes[-1]) + 1 - self.prompt_length
        return self.axes[start:end] + [(at + shift,) * 3 for at in range(max(start, self.prompt_length), end)]

    def draw(self) -> Draw:
        sampling = self.sampling
        return Draw(
            sampling.temperature,
            sampling.top_k or 0,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            self._uniform() if sampling.temperature else 0.0,
            [] if sampling.repetition_penalty == 1 else [*set(self.tokens), *self.awaited],
            self.masks[self.length > self.prompt_length],
        )

    def accept(self, choice: Choice) -> None:
        self.first_token_at = self.first_token_at or time.perf_counter()
        if choice.token < 0:
            self.fail("the model's logits are not finite; try float32 as hardware.dtype and cache.dtype")
            return
        self.tokens.append(choice.token)
        if self.keys is not self.tokens:
            self.keys.append(choice.token)
        self.choices.append(choice)
        ending = self.ending
        if choice.token in ending.end_tokens or (ending.reached_stop and ending.reached_stop(self.generated)):
            self._finish("stop")
        elif self._is_limit(len(self.tokens)):
            self._finish("length")

    def fail(self, cause: str) -> None:
        self.error = f"{'decode' if self.choices else 'prefill'}: {cause}"
        self._finish("error")

    def seconds(self) -> tuple[float, float, float]:
        """The time spent queued, in prefill and in decode."""
        finished = self.finished_at or time.perf_counter()
        admitted, first_token = self.admitted_at or finished, self.first_token_at or finished
        return admitted - self.queued_at, first_token - admitted, finished - first_token

    def _is_limit(self, length: int) -> bool:
        return length >= min(self.prompt_length + self.sampling.max_tokens, self.ending.context_length)

    def _finish(self, reason: str) -> None:
        self.finish_reason, self.finished_at = reason, time.perf_counter()

    def _uniform(self) -> float:
        """A hash, not a generator's stream, so that no other row and no order of work can change it."""
        message = f"{self.sampling.seed}/{self.noise_key}/{self.length}".encode()
        return (int.from_bytes(hashlib.blake2b(message, digest_size=8).digest()) >> 11) / 2**53
