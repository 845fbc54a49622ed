"""One pass through the model, and its result, as plain data."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


def _integers() -> "array[int]":
    return array("i")


class Draw(NamedTuple):
    """How to choose one token from one position's logits."""

    temperature: float
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    repetition_penalty: float
    uniform: float  # in [0, 1)
    penalised: list[int]
    allowed: bytes = b""  # a byte for each token, where zero forbids it

    @property
    def is_argmax(self) -> bool:
        return self.temperature == 0 and not self.penalised and not self.allowed


class Choice(NamedTuple):
    token: int  # negative when the logits were not finite
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None


class Placed(NamedTuple):
    """A media item in a prompt."""

    item: Any  # with a `key`, by which the cache knows its positions
    runs: tuple[tuple[int, int], ...]  # the start and length of each run of its placeholders


class Embedded(NamedTuple):
    """Tokens of a step, from `at`, whose input is `rows[first:end]` and not their row of the table."""

    at: int
    rows: Any
    first: int
    end: int


Axes = tuple[int, int, int]  # a rotary position in time, height and width
Outcome = Callable[[], list[Choice]]  # waits for a step, and returns a choice for each of its outputs


@dataclass
class Step:
    page_size: int

    # One entry for each token. A slot is page * page_size + offset.
    # While the step before is still running, ~i stands for its i-th choice, here and in `Draw.penalised`.
    tokens: "array[int]" = field(default_factory=_integers)
    positions: "array[int]" = field(default_factory=_integers)
    slots: "array[int]" = field(default_factory=_integers)
    table_starts: "array[int]" = field(default_factory=_integers)  # where its page table starts in `pages`

    pages: "array[int]" = field(default_factory=_integers)

    embeddings: list[Embedded] = field(default_factory=list)
    # From an index into `tokens`, the rotary positions that differ from `positions`.
    axes: list[tuple[int, list[Axes]]] = field(default_factory=list)

    # Slots to copy after this step's keys and values are written, and before they are read.
    copy_from: "array[int]" = field(default_factory=_integers)
    copy_to: "array[int]" = field(default_factory=_integers)

    # One entry for each token to choose. Samples of one prompt repeat an index into `tokens`.
    outputs: "array[int]" = field(default_factory=_integers)
    draws: list[Draw] = field(default_factory=list)
    top_logprobs: int | None = None  # None when no logprob is wanted

    prompt_tokens: int = 0
