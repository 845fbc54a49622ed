"""A request: one sequence of tokens that the scheduler runs, with its progress and its outputs."""

import hashlib
import time
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

from pipeline.cache.sequence import CachedSequence
from pipeline.core.options import SamplingOptions
from pipeline.core.step import MRopePosition, SamplingMetadata, TokenOutput
from pipeline.engine.noise import uniforms
from pipeline.engine.params import Prompt, StopConditions, TokenMasks
from pipeline.engine.repetition import LoopDetector

NOT_FINITE = "the model's logits are not finite; try float32 as hardware.dtype and cache.dtype"
_GREEDY, _NEVER_STOP = SamplingOptions(max_tokens=2**31 - 1), StopConditions(2**31)


@dataclass(eq=False, slots=True)  # a step visits a thousand of these, so they should be small
class Request(CachedSequence):
    """One sample of one row. There is no prefill or decode phase: each step brings `num_computed` closer to `length`.

    Subclasses want other outputs from the same positions, and the scheduler treats them all alike.
    """

    wants_states: ClassVar[bool] = False  # its outputs are hidden states, not logits
    can_overlap = True  # its next step can be scheduled before its last token is known
    can_be_steady: ClassVar[bool] = True  # it needs one token after another, whatever they are

    prompt: Prompt
    sampling: SamplingOptions = _GREEDY
    stop: StopConditions = _NEVER_STOP
    noise_key: str = ""
    masks: TokenMasks = field(default_factory=TokenMasks)
    group: Any = None  # its `RequestGroup`, until it finishes
    # Further samples with the same tokens. They take their first token from this request's logits, then run alone.
    forks: list["Request"] = field(default_factory=list)

    # One for each token that a step in flight is sampling: ~i for that step's i-th output, or a draft token.
    output_placeholders: list[int] = field(default_factory=list)
    num_draft_tokens: int = 0  # in that step
    num_stale_outputs: int = 0  # outputs of that step which follow a rejected draft token
    # While `num_computed` is below this, its decoding is steady: a step takes its last token, and samples one more.
    steady_until: int = 0
    is_plain: bool = True  # a steady step needs no logprobs for it, and no adapter or RoPE of its own

    embeddings: dict[int, Any] = field(default_factory=dict)  # by key, of the media items still to be prefilled
    bidirectional: bool = False  # the tokens of a run of media placeholders all attend to each other
    mrope_positions: list[MRopePosition] | None = None  # of the prompt's tokens
    has_long_rope: bool = False  # its keys and its KV are those of a sequence longer than `Prompt.long_rope_after`

    outputs: list[TokenOutput] = field(default_factory=list)  # one for each generated token, if it wants logprobs
    has_generated: bool = False
    values: list[float] | None = None  # as in `RequestOutput`
    picked: int | None = None
    finish_reason: str | None = None
    error: str | None = None

    queued_at: float = field(default_factory=time.perf_counter)
    admitted_at: float | None = None
    first_token_at: float | None = None
    finished_at: float | None = None

    tokens: list[int] = field(init=False)
    prompt_length: int = field(init=False)
    next_output: int = field(init=False)  # the first position whose output is wanted and not yet scheduled
    fixed_metadata: SamplingMetadata | None = field(init=False)  # if it is the same at every position
    noise_seed: bytes = field(init=False)  # empty if it is greedy
    needs_only_tokens: bool = field(init=False)  # it wants no logprobs, and has no stop string or loop to look for
    _first_generated: int = field(init=False)
    _max_length: int = field(init=False)
    _loop_detector: LoopDetector | None = field(init=False)
    _seen: "array[int] | None" = field(init=False)  # the first `_num_seen` tokens, for the repetition penalty
    _num_seen: int = field(init=False)

    def __post_init__(self) -> None:
        self.tokens = self.prompt.token_list.copy()  # not an array: they double as cache keys, of up to 256 bits
        self.prompt_length = self.num_unchecked = self._first_generated = len(self.tokens)
        self.next_output = self.prompt_length - 1
        self.continued_length = self.prompt_length if self.prompt.is_continued else 0
        sampling = self.sampling
        self._max_length = min(self.prompt_length + sampling.max_tokens, self.stop.context_length)
        self._loop_detector = LoopDetector() if sampling.stop_repetition else None
        self.needs_only_tokens = sampling.logprobs is None and not (self.stop.reached_stop or self._loop_detector)
        self.fixed_metadata = (
            None if sampling.repetition_penalty != 1 or any(self.masks) else _shared(_metadata_of(sampling))
        )
        self.noise_seed = f"{sampling.seed}/{self.noise_key}/".encode() if sampling.temperature else b""
        self._seen, self._num_seen = None, 0
        self.keys = self.tokens.copy() if self.prompt.media or self.prompt.adapter else self.tokens
        for item, runs in self.prompt.media:
            for start, length in runs:
                self.keys[start : start + length] = [item.key] * length
        if self.prompt.adapter:
            self.keys[0] = self.prompt.adapter.mixed_into(self.keys[0])

    @property
    def generated(self) -> list[int]:
        return self.tokens[self._first_generated :]

    @property
    def length(self) -> int:
        """The number of positions to compute."""
        return len(self.tokens) + len(self.output_placeholders)

    @property
    def tokens_left(self) -> int:
        """How many tokens it may still generate."""
        return self._max_length - len(self.tokens)

    @property
    def is_fully_scheduled(self) -> bool:
        """Whether the steps in flight are the last that it needs."""
        return self.length >= self._max_length if self.output_placeholders else self.next_output == self.length

    @property
    def outgrew_rope(self) -> bool:
        return len(self.tokens) + len(self.output_placeholders) > self.prompt.long_rope_after and not self.has_long_rope

    def update_rope(self) -> None:
        """Switch to long RoPE if needed. That changes every position, so no KV is shared with short sequences."""
        if self.outgrew_rope:
            first = ~int.from_bytes(hashlib.sha256(f"long RoPE/{self.keys[0]}".encode()).digest())
            self.keys, self.has_long_rope = [first, *self.keys[1:]], True

    def begin_steady(self) -> None:
        """Mark the request as in steady decoding, which lasts up to its last position or a change of RoPE."""
        if self.can_be_steady:
            last, prompt = self._max_length - 2, self.prompt
            self.steady_until = last if self.has_long_rope else min(last, prompt.long_rope_after)
            has_own = self.mrope_positions or self.has_long_rope or prompt.adapter
            self.is_plain = not has_own and self.sampling.logprobs is None

    def fork_points(self) -> list[int]:
        return [len(self.tokens)] if self.forks and self.tokens_left > 1 else []

    def max_cached_tokens(self) -> int:
        """How many positions may come from the cache, which holds no outputs. Called at each admission."""
        return self.next_output

    def on_scheduled(self) -> "Request | None":
        """Called when all its known tokens have been scheduled. Returns a request to admit next, if it has one."""
        return None

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        """What the sampler should do with the logits at this position."""
        if self.fixed_metadata:
            return self.fixed_metadata
        penalised = () if self.sampling.repetition_penalty == 1 else self._penalised()
        return _metadata_of(self.sampling, penalised, self.masks[position >= self.prompt_length])

    def uniform(self) -> float:
        """The random number for its next token."""
        return uniforms([self.noise_seed], [self.length - 1])[0] if self.noise_seed else 0.0

    def add_output(self, output: TokenOutput) -> None:
        """Take the oldest of its outputs in flight."""
        del self.output_placeholders[0]
        self.first_token_at = self.first_token_at or time.perf_counter()
        if output.token < 0:
            self.fail(output.error or NOT_FINITE)
        elif reason := self._append(output):
            self._finish(reason)

    def reject_drafts(self) -> None:
        """Roll back to the first rejected draft token. That position and later ones are computed again."""
        self.num_stale_outputs, self.output_placeholders = len(self.output_placeholders), []
        self.next_output = len(self.tokens) - 1
        self.num_computed = min(self.num_computed, self.next_output)

    def detach_forks(self) -> list["Request"]:
        """Let go of its forks, for which its whole prompt counts as a cache hit."""
        forks, self.forks = self.forks, []
        for fork in forks:
            fork.cached_tokens, fork.admitted_at, fork.num_unchecked = self.prompt_length, self.admitted_at, 0
        return forks

    def drop_prompt_copy(self) -> None:
        """Save memory once it has finished. `tokens` then has only the generated ones."""
        self.tokens = self.keys = self.generated
        self._first_generated = 0

    def fail(self, cause: str) -> None:
        self._finish("error", cause)

    def seconds(self) -> tuple[float, float, float]:
        """The time spent queued, in prefill and in decode."""
        finished = self.finished_at or time.perf_counter()
        admitted, first_token = self.admitted_at or finished, self.first_token_at or finished
        return admitted - self.queued_at, first_token - admitted, finished - first_token

    def _append_token(self, token: int) -> None:
        self.tokens.append(token)
        if self.keys is not self.tokens:
            self.keys.append(token)

    def _append(self, output: TokenOutput) -> str | None:
        """Add a generated token. Returns the finish reason, if it ends the sample."""
        token, stop = output.token, self.stop
        self._append_token(token)
        self.has_generated = True
        if self.sampling.logprobs is not None:
            self.outputs.append(output)
        if token in stop.end_tokens or (stop.reached_stop and stop.reached_stop(self.generated)):
            return "stop"
        if self._loop_detector and self._loop_detector.add(token):
            return "repetition"
        return "length" if len(self.tokens) >= self._max_length else None

    def _finish(self, reason: str, error: str | None = None) -> None:
        self.finish_reason, self.finished_at = "error" if error is not None else reason, time.perf_counter()
        if error is not None:
            self.error = f"{'decode' if self.has_generated else 'prefill'}: {error}"

    def _penalised(self) -> "array[int]":
        """The tokens that its repetition penalty applies to. Those of its prompt come only once."""
        if self._seen is None:
            self._seen = array("i", set(self.tokens))
        else:
            self._seen.extend(self.tokens[self._num_seen :])
        self._num_seen = len(self.tokens)
        return self._seen + array("i", self.output_placeholders)


def add_steady_tokens(requests: list[Request], tokens: list[int]) -> list[int]:
    """`add_output` in one pass, where decoding is steady and the token ends nothing. Returns the others' indexes."""
    others = []
    for index, (request, token) in enumerate(zip(requests, tokens, strict=True)):
        is_steady = request.num_computed < request.steady_until and request.has_generated
        if is_steady and request.needs_only_tokens and token >= 0 and token not in request.stop.end_tokens:
            del request.output_placeholders[0]
            request.tokens.append(token)
            if request.keys is not request.tokens:
                request.keys.append(token)
        else:
            others.append(index)
    return others


def _metadata_of(sampling: SamplingOptions, penalised: Sequence[int] = (), allowed: bytes = b"") -> SamplingMetadata:
    cuts = sampling.top_k or 0, sampling.top_p, sampling.min_p
    processed = sampling.logprobs is not None and sampling.logprobs_mode == "processed"
    return SamplingMetadata(sampling.temperature, *cuts, sampling.repetition_penalty, penalised, allowed, processed)


@lru_cache
def _shared(metadata: SamplingMetadata) -> SamplingMetadata:
    """Intern equal settings, so that the sampler can tell by identity that a step's rows are alike."""
    return metadata
