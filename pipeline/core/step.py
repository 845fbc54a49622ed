"""One forward pass and its outputs, as plain data. The scheduler fills a `Step`, and a model runs it."""

import struct
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, Self

_COUNTING = array("i", range(2**13))


def _no_integers() -> "array[int]":
    return array("i")


def packed_integers(values: list[int]) -> "array[int]":
    """A list as an array. This is quicker than the array's own conversion."""
    return array("i", struct.pack(f"{len(values)}i", *values))


def consecutive(start: int, end: int) -> "array[int]":
    """A range as an array. Slicing a ready-made array is much faster than building one."""
    return _COUNTING[start:end] if end <= len(_COUNTING) else array("i", range(start, end))


class LazyMask(Protocol):
    """A mask that is yet to be computed, which is quicker for many at once."""

    def __bytes__(self) -> bytes:
        """Compute it alone. Raises `RowError`."""

    def fill(self, masks: Mapping[int, Self], rows: Any) -> None:
        """Compute each of `masks`, of which this is one, into the row of `MaskRows` that is its key."""

    def check(self) -> None:
        """Raise `RowError` if `fill` could not compute it."""


Mask = bytes | LazyMask


class Biases(NamedTuple):
    """Numbers to add to the logits of some tokens, after the repetition penalty. A token comes at most twice."""

    tokens: "array[int]"
    values: "array[float]"


Settle = Callable[["SamplingMetadata"], tuple["SamplingMetadata", Mask]]


class SamplingMetadata(NamedTuple):
    """How to sample one token from one position's logits, or which of its logprobs to return."""

    temperature: float
    top_k: int  # 0 is off
    top_p: float
    min_p: float
    repetition_penalty: float
    penalised: Sequence[int] = ()  # the tokens that the repetition penalty applies to, once however often they come
    allowed: bytes = b""  # a mask, as in `pipeline.core.masks`
    processed: bool = False  # report logprobs after the penalty, temperature and cut-offs
    processor: Callable[[Any], Any] | None = None  # a logit processor, run on the host. It may raise `RowError`
    logprob_tokens: Sequence[int] = ()
    biases: Biases | None = None
    # For a constrained row: gives its true metadata and its mask, which depend on the token of the step before.
    settle: Settle | None = None

    @staticmethod
    def for_logprobs(tokens: Sequence[int]) -> "SamplingMetadata":
        """Ask for the logprobs of these tokens, and not for a sample."""
        return SamplingMetadata(0, 0, 1, 0, 1, logprob_tokens=tokens)

    @property
    def is_argmax(self) -> bool:
        """Whether sampling is just the argmax of the logits that the mask allows."""
        return not (self.temperature or self.penalised or self.biases or self.processor or self.logprob_tokens)


class TokenOutput(NamedTuple):
    """What a step returns for one position: a sampled token, the logprobs asked for, or a hidden state."""

    token: int  # negative for a failure
    logprob: float | None = None
    top: list[tuple[int, float]] | None = None
    values: Any = None  # the logprobs of `logprob_tokens` as a list, or a hidden state as a NumPy row
    error: str | None = None  # for a failure other than logits that are not finite

    def as_forced(self, token: int) -> "TokenOutput":
        """The output as if `token`, the only one whose logprob was asked for, had been sampled."""
        return TokenOutput(token, self.values[0], self.top)


@dataclass(frozen=True)
class BareTokens(Sequence[TokenOutput]):
    """The outputs of a step that only sampled. An object for each row would cost more than the rest of its update."""

    tokens: list[int]

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, index: Any) -> Any:
        return BareTokens(self.tokens[index]) if isinstance(index, slice) else TokenOutput(self.tokens[index])

    def __iter__(self) -> Iterator[TokenOutput]:
        return map(TokenOutput, self.tokens)


class MediaPlaceholder(NamedTuple):
    """A media item, and the placeholder tokens that stand for it in a prompt."""

    item: Any  # with a `key`, by which the prefix cache knows its positions
    runs: tuple[tuple[int, int], ...]  # the start and length of each run of placeholders


class InputEmbeddings(NamedTuple):
    """An encoder's `rows[first:end]`, which replace the embeddings of the step's tokens from index `at`."""

    at: int
    rows: Any
    first: int
    end: int


# "mean_sqrt_length" divides the sum by the root of the count, and "weighted_mean" weighs the n-th token by n.
Pooling = Literal["first", "last", "mean", "max", "mean_sqrt_length", "weighted_mean"]


class PooledText(NamedTuple):
    """A whole text, and how its hidden states are pooled. The first `skip` are left out, but never the last."""

    length: int
    pooling: Pooling
    skip: int = 0

    @property
    def pooled_positions(self) -> range:
        first = self.length - 1 if self.pooling == "last" else min(self.skip, self.length - 1)
        return range(first, first + 1 if self.pooling == "first" else self.length)


NO_STATE = -1


class RecurrentSpan(NamedTuple):
    """The step's tokens from `first` up to `end`, which take a recurrent layer from one state slot to another.

    A `source` of `NO_STATE` is the state before any token, and such a `target` keeps nothing. The two may be one slot.
    """

    first: int
    end: int
    source: int
    target: int


StateRows = Sequence[Any]  # one recurrent state, as a flat NumPy array of bytes for each recurrent layer
KvRows = Any  # one layer's KV cache entries as a NumPy array of bytes, with a row for each token
FillRows = Callable[[KvRows], object]  # writes such rows into the array that it is given
MRopePosition = tuple[int, int, int]  # a multimodal RoPE position: time, height and width
PendingOutputs = Callable[[], Sequence[TokenOutput]]  # waits for a step. There is one for each of its `output_indexes`


@dataclass
class Step:
    """The input of one forward pass: the scheduled tokens of all requests, packed with no padding."""

    page_size: int

    # One entry for each token. A slot is page * page_size + offset. With overlap scheduling, ~i is a placeholder for
    # the i-th output of the step before, here and in `SamplingMetadata.penalised`.
    tokens: "array[int]" = field(default_factory=_no_integers)
    positions: "array[int]" = field(default_factory=_no_integers)
    slots: "array[int]" = field(default_factory=_no_integers)
    table_starts: "array[int]" = field(default_factory=_no_integers)  # where its page table starts in `pages`
    pages: "array[int]" = field(default_factory=_no_integers)
    # If sliding-window layers have a pool of their own, their page for each page of the main one. Read it at once.
    window_pages: "array[int] | None" = None
    prompt_tokens: int = 0  # how many of the tokens are prefill

    embeddings: list[InputEmbeddings] = field(default_factory=list)
    # From an index into `tokens`, the RoPE positions that differ from `positions`.
    mrope_positions: list[tuple[int, list[MRopePosition]]] = field(default_factory=list)
    bidirectional: list[tuple[int, int]] = field(default_factory=list)  # index and count of tokens that see each other
    adapters: dict[Any, list[int]] = field(default_factory=dict)  # each LoRA adapter's indexes into `tokens`
    long_context: list[tuple[int, int]] = field(default_factory=list)  # index and count of tokens with long RoPE

    # For a text encoder, which has no slots or pages. The texts cover the tokens in order, and each has one output.
    texts: list[PooledText] = field(default_factory=list)
    token_types: bytearray = field(default_factory=bytearray)

    # For a model with recurrent layers, spans that cover the tokens in order. They must act as if run one by one: a
    # span may read a slot that an earlier one wrote, or write a slot that an earlier one read or wrote.
    recurrent_spans: list[RecurrentSpan] = field(default_factory=list)
    state_loads: list[tuple[int, StateRows]] = field(default_factory=list)  # slots to fill before any span runs

    # Slots to fill from the host or storage, before a layer writes. `wait_for_layer` returns that layer's rows.
    load_slots: "array[int]" = field(default_factory=_no_integers)
    wait_for_layer: Callable[[int], Any] | None = None
    # Slots to copy after this step's KV is written, and before it is read.
    copy_from: "array[int]" = field(default_factory=_no_integers)
    copy_to: "array[int]" = field(default_factory=_no_integers)

    # Indexes of the tokens whose logits are wanted, and what to do with each. Samples of one prompt repeat an index.
    logits_indexes: "array[int]" = field(default_factory=_no_integers)
    sampling: list[SamplingMetadata] = field(default_factory=list)
    uniforms: "array[float]" = field(default_factory=lambda: array("d"))  # the noise of each, in [0, 1). Empty is zeros
    # Waits for the step before, and gives its requests their outputs. It must come before any `settle`.
    catch_up: Callable[[], None] | None = None
    top_logprobs: int | None = None  # None when no logprob is wanted
    state_indexes: "array[int]" = field(default_factory=_no_integers)  # of the tokens whose last hidden state is wanted

    @property
    def output_indexes(self) -> "array[int]":
        """The tokens that must go through the whole last layer."""
        return self.logits_indexes + self.state_indexes

    @property
    def distinct_outputs(self) -> int:
        return len(set(self.output_indexes))

    @property
    def distinct_pages(self) -> int:
        return len(set(self.pages))
