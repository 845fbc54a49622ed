import hashlib
import time
from array import array
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pipeline.cache.radix import Node
from pipeline.core.options import SamplingOptions
from pipeline.core.step import MRopePosition, SamplingMetadata, TokenOutput
from pipeline.engine.params import Prompt as Prompt
from pipeline.engine.params import StopConditions as StopConditions
from pipeline.engine.params import TokenMasks
from pipeline.engine.repetition import LoopWatch

NOT_FINITE = "the model's logits are not finite; try float32 as hardware.dtype and cache.dtype"


_GREEDY, _NO_ENDING = SamplingOptions(max_tokens=2**31 - 1), StopConditions(2**31)


@dataclass(eq=False)
class Request:
    """One sample of one row. A step closes the gap between its known `tokens` and the `computed` ones.

    Subclasses ask other things of the same positions, and the scheduler treats them all alike.
    """

    generates: ClassVar[bool] = True  # the output at its last known token gives it another
    wants_states: ClassVar[bool] = False  # and not logits
    looks_back: ClassVar[bool] = False  # its next step depends on the token that it awaits

    prompt: Prompt
    sampling: SamplingOptions = _GREEDY
    ending: StopConditions = _NO_ENDING
    noise_key: str = ""
    masks: TokenMasks = field(default_factory=TokenMasks)
    axes: list[MRopePosition] | None = None  # of the prompt's tokens
    # Further samples with the same tokens. Up to their first choice, they read this request's logits.
    forks: list["Request"] = field(default_factory=list)

    computed: int = 0
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    lock: Node | None = None
    # A placeholder for each token that a running step is choosing: ~i for that step's i-th output. Or else a guess at
    # it, on which the outputs after it rest.
    awaited: list[int] = field(default_factory=list)
    guesses: int = 0  # in that step
    void: int = 0  # outputs of that step that rest on a wrong guess

    embeddings: dict[int, Any] = field(default_factory=dict)  # by key, of the items that it has yet to compute

    choices: list[TokenOutput] = field(default_factory=list)
    values: list[float] | None = None
    picked: int | None = None
    cached_tokens: int | None = None
    finish_reason: str | None = None
    error: str | None = None

    queued_at: float = field(default_factory=time.perf_counter)
    admitted_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None

    def __post_init__(self) -> None:
        self.tokens = self.prompt.tokens.tolist()
        self.prompt_length = len(self.tokens)
        self._first_generated = self.prompt_length  # in `tokens`
        self.wanted = self.prompt_length - 1  # the first position whose output no step has been asked for
        self.lasting = self.prompt_length  # positions that the lower tiers have yet to be told of
        sampling = self.sampling
        self._limit = min(self.prompt_length + sampling.max_tokens, self.ending.context_length)
        self._loop_watch = LoopWatch() if sampling.stop_repetition else None
        self._draw_varies = bool(sampling.temperature or sampling.repetition_penalty != 1 or any(self.masks))
        self._draw: SamplingMetadata | None = None
        # What the cache knows each position by: its token, or its item.
        self.keys = self.tokens.copy() if self.prompt.media or self.prompt.adapter else self.tokens
        for item, runs in self.prompt.media:
            for start, length in runs:
                self.keys[start : start + length] = [item.key] * length
        if self.prompt.adapter:
            self.keys[0] = self.prompt.adapter.mixed_into(self.keys[0])

    @property
    def outputs(self) -> list[TokenOutput]:
        return self.choices

    @property
    def generated(self) -> list[int]:
        return self.tokens[self._first_generated :]

    @property
    def length(self) -> int:
        """The positions to compute."""
        return len(self.tokens) + len(self.awaited)

    @property
    def room(self) -> int:
        """The tokens that it may still generate."""
        return self._limit - len(self.tokens)

    @property
    def spent(self) -> bool:
        """Whether the steps in flight are the last that it needs."""
        return self.length >= self._limit if self.awaited else self.wanted == self.length

    def reusable(self) -> int:
        """How many positions may come from the cache. Asked at each admission."""
        return self.wanted

    def scheduled(self) -> "Request | None":
        """Told when steps have been planned for all its known tokens. Returns a request to admit next."""
        return None

    def conclude(self) -> "Request | None":
        """Told once it has finished. Returns the request that the caller knows, if that has finished too."""
        return self

    def mrope_positions_of(self, start: int, end: int) -> list[MRopePosition]:
        """Later tokens go on from the prompt's largest position."""
        assert self.axes
        shift = max(self.axes[-1]) + 1 - len(self.axes)
        return self.axes[start:end] + [(at + shift,) * 3 for at in range(max(start, len(self.axes)), end)]

    def draw(self, position: int) -> SamplingMetadata:
        if self._draw and not self._draw_varies:
            return self._draw
        sampling = self.sampling
        self._draw = SamplingMetadata(
            sampling.temperature,
            sampling.top_k or 0,
            sampling.top_p,
            sampling.min_p,
            sampling.repetition_penalty,
            self._uniform() if sampling.temperature else 0.0,
            [] if sampling.repetition_penalty == 1 else [*set(self.tokens), *self.awaited],
            self.masks[position >= self.prompt_length],
            sampling.logprobs is not None and sampling.logprobs_mode == "processed",
        )
        return self._draw

    def accept(self, choice: TokenOutput) -> None:
        """Take the result of its oldest output in flight."""
        del self.awaited[0]
        self.first_token_at = self.first_token_at or time.perf_counter()
        if choice.token < 0:
            self.fail(choice.error or NOT_FINITE)
        elif reason := self._append(choice):
            self._finish(reason)

    def discard_guesses(self) -> None:
        """Its last token was not the one guessed, so that position and those after it are computed again."""
        self.void, self.awaited, self.wanted = len(self.awaited), [], len(self.tokens) - 1
        self.computed = min(self.computed, self.wanted)

    def drop_prompt_copy(self) -> None:
        """Once it has finished. `tokens` then has only the generated ones."""
        self.tokens = self.keys = self.generated
        self._first_generated = 0

    def fail(self, cause: str) -> None:
        self._finish("error", cause)

    def seconds(self) -> tuple[float, float, float]:
        """The time spent queued, in prefill and in decode."""
        finished = self.finished_at or time.perf_counter()
        admitted, first_token = self.admitted_at or finished, self.first_token_at or finished
        return admitted - self.queued_at, first_token - admitted, finished - first_token

    def _extend(self, token: int) -> None:
        self.tokens.append(token)
        if self.keys is not self.tokens:
            self.keys.append(token)

    def _append(self, choice: TokenOutput) -> str | None:
        """Returns the reason to finish, if this token gives one."""
        token, ending = choice.token, self.ending
        self._extend(token)
        self.choices.append(choice)
        if token in ending.end_tokens or (ending.reached_stop and ending.reached_stop(self.generated)):
            return "stop"
        if self._loop_watch and self._loop_watch.caught(token):
            return "repetition"
        return "length" if len(self.tokens) >= self._limit else None

    def _finish(self, reason: str, fault: str | None = None) -> None:
        self.finish_reason, self.finished_at = "error" if fault is not None else reason, time.perf_counter()
        if fault is not None:
            self.error = f"{'decode' if self.choices else 'prefill'}: {fault}"

    def _uniform(self) -> float:
        """A hash, not a generator's stream, so that no other row and no order of work can change it."""
        message = f"{self.sampling.seed}/{self.noise_key}/{self.length}".encode()
        return (int.from_bytes(hashlib.blake2b(message, digest_size=8).digest()) >> 11) / 2**53
