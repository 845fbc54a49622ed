"""One pass through the model, and its result, as plain data."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


def _integers() -> "array[int]":
    return array("i")


class Draw(NamedTuple):
    """How to choose one token from one position's logits, or which of its logprobs to read."""

    temperature: float
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    repetition_penalty: float
    uniform: float  # in [0, 1)
    penalised: list[int]
    allowed: bytes = b""  # a byte for each token, where zero forbids it
    processed: bool = False  # logprobs are of the distribution that is drawn from
    processor: Callable[[Any], Any] | None = None  # of the penalised logits, on the host. It may raise `RowError`
    read: Sequence[int] = ()  # only for a draw made by `reading`

    @staticmethod
    def reading(tokens: Sequence[int]) -> "Draw":
        return Draw(0, 0, 1, 0, 1, 0, [], read=tokens)

    @property
    def is_argmax(self) -> bool:
        return not (self.temperature or self.penalised or self.allowed or self.processor or self.read)


class Choice(NamedTuple):
    token: int  # negative for a failure
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None
    values: Any = None  # a list of the logprobs that were read, or a hidden state as a NumPy row
    error: str | None = None  # for a failure other than numbers that are not finite

    def as_read(self, token: int) -> "Choice":
        """As if the one token that was read had been drawn."""
        return Choice(token, self.values[0], self.top)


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


Rows = Any  # one layer's keys and values as a NumPy array of bytes, with a row for each token
Axes = tuple[int, int, int]  # a rotary position in time, height and width
Outcome = Callable[[], list[Choice]]  # waits for a step, and returns a choice for each of its `kept`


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

    two_way: list[tuple[int, int]] = field(default_factory=list)  # the index and count of tokens that see each other

    adapters: dict[Any, list[int]] = field(default_factory=dict)  # the indexes into `tokens` of each

    # Slots that the lower tiers fill, before a layer writes. `arrival` waits for that layer's rows.
    loaded: "array[int]" = field(default_factory=_integers)
    arrival: Callable[[int], Any] | None = None

    # Slots to copy after this step's keys and values are written, and before they are read.
    copy_from: "array[int]" = field(default_factory=_integers)
    copy_to: "array[int]" = field(default_factory=_integers)

    # One entry for each token to choose, or row of logits to read. Samples of one prompt repeat an index into `tokens`.
    outputs: "array[int]" = field(default_factory=_integers)
    draws: list[Draw] = field(default_factory=list)
    top_logprobs: int | None = None  # None when no logprob is wanted

    states: "array[int]" = field(default_factory=_integers)  # indexes of the tokens whose final state is wanted

    prompt_tokens: int = 0

    @property
    def kept(self) -> "array[int]":
        """The tokens that must go through the last layer."""
        return self.outputs + self.states
