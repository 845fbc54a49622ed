"""What a caller gives `Engine.add_request`: a prompt, and a frozen description of what to compute for it."""

from array import array
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pipeline.cache.prefixes import shared_length
from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder, Pooling
from pipeline.engine.constraints import UNCONSTRAINED, Constraints

Choices = tuple[tuple[int, ...], ...]  # the token ids of each choice
NO_LIMIT = 2**31


class Prompt:
    """Token ids, with the media that their placeholders stand for, and the LoRA adapter to run them with."""

    is_continued = False  # a later turn will go on from it, or from its reply
    will_return = False  # a later task of the job is sure to have a prompt that starts like it
    long_rope_after = NO_LIMIT  # set by the engine: a longer sequence has the model's long RoPE

    def __init__(
        self,
        tokens: Iterable[Any],
        media: Iterable[MediaPlaceholder] = (),
        adapter: Any = None,
        token_types: Iterable[int] = (),
    ) -> None:
        """A NumPy array of int32 is copied as bytes, with no Python object for each token.

        `token_types` tell an encoder which text of a pair each token is from. Without them, all are of the first.
        """
        is_int32 = getattr(tokens, "dtype", None) == "int32"
        self.tokens = array("i", memoryview(tokens).tobytes() if is_int32 else tokens)  # type: ignore[arg-type]
        self.media, self.adapter = tuple(media), adapter
        self.token_types = bytes(map(int, token_types))

    @cached_property
    def token_list(self) -> list[int]:
        """The tokens as a list. Requests copy it and so share its int objects, which take most of the memory."""
        return self.tokens.tolist()

    def share_start_with(self, tokens: Sequence[int], token_list: list[int]) -> None:
        """Reuse another prompt's ints for their common prefix. Lists of the same objects are quicker to compare."""
        shared = shared_length(self.tokens, tokens)
        self.token_list = token_list[:shared] + self.tokens[shared:].tolist()

    def identity(self) -> Hashable:
        """A value that is equal for prompts which give the same outputs."""
        media = tuple((item.key, runs) for item, runs in self.media)
        return self.tokens.tobytes(), media, self.adapter, self.token_types


@dataclass(frozen=True)
class StopConditions:
    """What ends a sample before `max_tokens`."""

    context_length: int
    end_tokens: frozenset[int] = frozenset()
    reached_stop: Callable[[list[int]], bool] | None = None


class TokenMasks(NamedTuple):
    """The tokens allowed as a sample's first, and as its later ones, in the form of `SamplingMetadata.allowed`."""

    first: bytes = b""
    later: bytes = b""


class GenerateParams(NamedTuple):
    """Generate `sampling.n` continuations. `noise_key` names the row, and with the seed fixes its random numbers."""

    sampling: SamplingOptions
    stop: StopConditions
    noise_key: str = ""
    constraints: Constraints = UNCONSTRAINED
    masks: TokenMasks = TokenMasks()


@dataclass(frozen=True)
class ChooseParams:
    """Sum the logprobs of each choice's tokens. The output's `values` are in the order of `choices`."""

    choices: Choices


@dataclass(frozen=True)
class SearchParams:
    """Find the choice with the highest logprob, over its entry of `lengths` if given. It is the output's `picked`."""

    choices: Choices
    lengths: tuple[int, ...] = ()


@dataclass(frozen=True)
class WalkParams:
    """Follow the likeliest token wherever the choices differ. The output's `picked` is the choice reached."""

    choices: Choices


@dataclass(frozen=True)
class ScoreParams:
    """Compute prompt logprobs. The output's `values` has one for each token after the first."""


@dataclass(frozen=True)
class EmbedParams:
    """Pool the hidden states after the final norm. The output's `values` is the embedding."""

    pooling: Pooling
    skip: int = 0  # the first tokens, such as an instruction's, that are left out. The last is always kept


Params = GenerateParams | ChooseParams | SearchParams | WalkParams | ScoreParams | EmbedParams
