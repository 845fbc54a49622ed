"""The engine loop, with one door for prompts and one for each question about them."""

import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from itertools import count
from typing import Literal, Protocol

from pipeline.cache.tiers.tiered_radix import TieredCache
from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder, PendingOutputs, Step
from pipeline.engine.choices import Branch, Choices, Choosing, Trie, Walk
from pipeline.engine.choices import trie_tokens as trie_tokens
from pipeline.engine.constrained_request import ConstrainedRequest
from pipeline.engine.constraints import UNCONSTRAINED, Constraints
from pipeline.engine.params import (
    ChooseParams,
    EmbedParams,
    GenerateParams,
    Params,
    ScoreParams,
    TokenMasks,
    WalkParams,
)
from pipeline.engine.readings import LastState, MeanState, Scoring, Trail
from pipeline.engine.request import Prompt, Request, StopConditions
from pipeline.engine.request_group import RequestOutput
from pipeline.engine.scheduler import Scheduler

# Duplicates never join the queue, so a dataset of them would otherwise be read to its end before any step.
MOST_BORROWERS = 2**14
KEPT_TRIES = 16
# Each sample has a copy of its prompt. Past this many tokens in such copies, further samples are made later.
MOST_COPIED_TOKENS = 2**22


class Model(Protocol):
    def run(self, step: Step) -> PendingOutputs: ...

    def close(self) -> None: ...


Answer = RequestOutput


@dataclass
class _Question:
    handles: list[int]
    identity: Hashable | None
    samples: list[Request] = field(default_factory=list)
    unfinished: int = 1


class Engine:
    def __init__(self, model: Model, scheduler: Scheduler, overlap_scheduling: bool = False) -> None:
        """With `overlap_scheduling`, each step is planned and handed over while the one before it is running."""
        self.model = model
        self.scheduler = scheduler
        self.steps = 0
        self.prefill_tokens = 0
        self.prefill_seconds = 0.0  # a mixed step's time is divided by tokens
        self.chosen_tokens = 0
        self._overlap_scheduling = overlap_scheduling
        self._in_flight: deque[PendingOutputs] = deque()
        self._handles = count()
        self._borrowers = 0
        self._copied_tokens = 0
        self._deferred: deque[Callable[[], None]] = deque()  # each starts a group of one row's samples
        self._prompts: dict[int, Prompt] = {}
        self._questions: dict[Request, _Question] = {}
        self._parts: dict[int, tuple[int, dict[int, RequestOutput | None]]] = {}
        self._mergeable: dict[Hashable, _Question] = {}
        self._trie = lru_cache(KEPT_TRIES)(Trie)
        self._trails = {Scoring: Trail(), MeanState: Trail()}

    @property
    def busy(self) -> bool:
        return bool(self._questions or self._deferred or self._in_flight)

    @property
    def wants_rows(self) -> bool:
        """Whether the next step could run short of work, and there is room for more rows."""
        has_room = not self._deferred and self._borrowers < MOST_BORROWERS
        return has_room and self.scheduler.backlog < self.scheduler.options.max_running

    def counts(self) -> dict[str, int]:
        scheduler = self.scheduler
        embedder, speculator = scheduler.embedder, scheduler.speculator
        return {
            "steps": self.steps,
            "prefill_tokens": self.prefill_tokens,
            "chosen_tokens": self.chosen_tokens,
            "preemptions": scheduler.preemptions,
            "cached_tokens_host": scheduler.cache.hits["host"],
            "cached_tokens_storage": scheduler.cache.hits["storage"],
            "media_encoded": embedder.encoded if embedder else 0,
            "draft_tokens": speculator.guessed if speculator else 0,
            "draft_tokens_accepted": speculator.accepted if speculator else 0,
        }

    @property
    def prompt_seconds(self) -> float:
        """The time spent on prompts: prefill, and encoding their media."""
        return self.prefill_seconds + (self.scheduler.embedder.seconds if self.scheduler.embedder else 0)

    def add_request(self, prompt: Prompt, params: Params, first: bool = False) -> int:
        """Queue a row, at the front if `first`. Returns the id of the output that a later `step` gives for it."""
        if not prompt.tokens:
            raise ValueError("a prompt needs at least one token")
        self._prompts[handle := next(self._handles)] = prompt
        match params:
            case GenerateParams():
                self.generate(handle, params.sampling, params.stop, params.noise_key, params.constraints, first)
            case ChooseParams():
                self.choose(handle, params.choices, first)
            case WalkParams():
                self.walk(handle, params.choices, first)
            case ScoreParams():
                self.score(handle, first)
            case EmbedParams():
                self.embed(handle, params.pooling, first)
        return handle

    def add_requests(self, requests: Sequence[tuple[Prompt, Params]], first: bool = False) -> int:
        """Queue a row that has several prompts. Its one output has theirs as `parts`."""
        handle = next(self._handles)
        parts: dict[int, RequestOutput | None] = {self.add_request(*request, first): None for request in requests}
        self._parts |= dict.fromkeys(parts, (handle, parts))
        return handle

    def flush_storage(self) -> Literal["stored", "unwritable", "overflowed"]:
        """Wait until the prompts computed so far are in `cache.storage`, and say whether they all are."""
        cache = self.scheduler.cache
        cache.flush()
        store = cache.store if isinstance(cache, TieredCache) else None
        if store and store.unwritten:
            return "unwritable"
        return "overflowed" if store and store.folder.overflowed else "stored"

    def finish(self) -> None:
        """No more rows are coming: finish writing the cache's lower tiers."""
        self.scheduler.cache.finish()

    def submit(self, tokens: Sequence[int], media: Sequence[MediaPlaceholder] = (), adapter: object = None) -> int:
        """Take a prompt, and return its handle. It is computed once something is asked of it."""
        if not tokens:
            raise ValueError("a prompt needs at least one token")
        handle = next(self._handles)
        self._prompts[handle] = Prompt(tokens, media, adapter)
        return handle

    def generate(
        self,
        handle: int,
        sampling: SamplingOptions,
        ending: StopConditions,
        noise_key: str = "",
        constraints: Constraints = UNCONSTRAINED,
        first: bool = False,
    ) -> None:
        """Ask for `sampling.n` continuations. A later `step` returns them together.

        With `first`, this and the other questions go to the front of the queue.
        """
        self._generate(handle, self._prompts.pop(handle), sampling, ending, noise_key, TokenMasks(), constraints, first)

    def choose(self, handle: int, choices: Choices, first: bool = False) -> None:
        """Ask for the summed logprobs of each choice, in the order given."""
        prompt, trie = self._prompts.pop(handle), self._trie(choices)
        if question := self._open(handle, prompt, (Choosing, trie)):
            row = Choosing(prompt, trie)
            self._expect(question, [row])
            self.scheduler.add(Branch(row), first)

    def walk(self, handle: int, choices: Choices, first: bool = False) -> None:
        """Ask for the choice that the likeliest token at each fork leads to."""
        prompt, trie = self._prompts.pop(handle), self._trie(choices)
        if question := self._open(handle, prompt, (Walk, trie)):
            self._expect(question, [request := Walk(prompt, trie)])
            self.scheduler.add(request, first)

    def score(self, handle: int, first: bool = False) -> None:
        """Ask for the logprob of each token of the prompt after the first."""
        self._read(handle, Scoring, first)

    def embed(self, handle: int, pooling: Literal["last", "mean"], first: bool = False) -> None:
        """Ask for the hidden state after the final norm."""
        self._read(handle, MeanState if pooling == "mean" else LastState, first)

    def adapter_of(self, handle: int) -> object:
        return self._prompts[handle].adapter

    def amend(self, handle: int, tokens: Sequence[int]) -> None:
        """Give a prompt other text at its end, before anything is asked of it. `tokens` are the whole prompt's."""
        self._prompts[handle] = Prompt(tokens, self._prompts[handle].media, self._prompts[handle].adapter)

    def drop(self, handle: int) -> None:
        """Forget a prompt of which nothing will be asked."""
        del self._prompts[handle]

    def close(self) -> None:
        self.stop()
        self.scheduler.cache.close()
        self.model.close()

    def stop(self) -> None:
        """Leaves its model and its cache for another engine."""
        if self.scheduler.embedder:
            self.scheduler.embedder.close()
        if self.scheduler.speculator:
            self.scheduler.speculator.drafter.close()

    def step(self) -> list[RequestOutput]:
        outputs = []
        for output in self._step():
            if output.request_id not in self._parts:
                outputs.append(output)
                continue
            handle, parts = self._parts.pop(output.request_id)
            parts[output.request_id] = output
            if len(done := [part for part in parts.values() if part]) == len(parts):
                outputs.append(done[0]._replace(request_id=handle, parts=done))
        return outputs

    def _step(self) -> list[Answer]:
        self._start_deferred()
        step = self.scheduler.schedule()
        start = time.perf_counter()
        if step.tokens:
            self._in_flight.append(self.model.run(step))
            self.steps += 1
            self.prefill_tokens += step.prompt_tokens
        if len(self._in_flight) > (1 if self._overlap_scheduling and step.tokens else 0):
            self.chosen_tokens += self.scheduler.update(self._in_flight.popleft()())
        self.prefill_seconds += (time.perf_counter() - start) * step.prompt_tokens / max(len(step.tokens), 1)

        answers = []
        for finished in self.scheduler.take_finished():
            if request := finished.conclude():
                question = self._questions.pop(request)
                self._copied_tokens -= request.prompt_length
                if request.sampling.n * request.prompt_length > MOST_COPIED_TOKENS:  # it must wait for the others
                    request.drop_prompt_copy()
                question.unfinished -= 1
                if not question.unfinished:
                    answers += self._close(question)
        return answers

    def _generate(
        self,
        handle: int,
        prompt: Prompt,
        sampling: SamplingOptions,
        ending: StopConditions,
        noise_key: str,
        masks: TokenMasks,
        constraints: Constraints,
        first: bool,
    ) -> None:
        question = self._open(handle, prompt, None if sampling.temperature else (sampling, ending, masks, constraints))
        if not question:
            return
        kind = Request if constraints == UNCONSTRAINED else ConstrainedRequest
        queued_at, question.unfinished = time.perf_counter(), sampling.n

        def start(indexes: range) -> None:
            keys = (f"{noise_key}/{index}" for index in indexes)
            samples = [kind(prompt, sampling, ending, key, masks, queued_at=queued_at) for key in keys]
            self._start_samples(question, samples, constraints, first)

        if sampling.n == 1:
            start(range(1))
            return
        size = max(MOST_COPIED_TOKENS // len(prompt.tokens), self.scheduler.options.max_running)
        groups = [partial(start, range(at, min(at + size, sampling.n))) for at in range(0, sampling.n, size)]
        if first:
            self._deferred.extendleft(reversed(groups))
        else:
            self._deferred.extend(groups)
        self._start_deferred()

    def _start_deferred(self) -> None:
        """Whatever their prompts take, there must be enough samples to keep the steps full."""
        enough = 2 * self.scheduler.options.max_running
        while self._deferred and (self._copied_tokens < MOST_COPIED_TOKENS or len(self._questions) < enough):
            self._deferred.popleft()()

    def _start_samples(
        self, question: _Question, samples: list[Request], constraints: Constraints, first: bool
    ) -> None:
        self._expect(question, samples)
        leaders: dict[Hashable, Request] = {}
        for sample in samples:
            if isinstance(sample, ConstrainedRequest):
                sample.start(constraints)
            leader = leaders.setdefault(sample if sample.finish_reason else tuple(sample.generated), sample)
            if leader is sample:
                self.scheduler.add(sample, first)
            else:
                leader.forks.append(sample)

    def _read(self, handle: int, kind: type[Scoring | MeanState | LastState], first: bool) -> None:
        prompt = self._prompts.pop(handle)
        if question := self._open(handle, prompt, (kind,)):
            if issubclass(kind, LastState):
                request: Request = kind(prompt)
            else:
                request = kind(prompt, self._trails[kind] if self.scheduler.cache.reuses else Trail())
            self._expect(question, [request])
            self.scheduler.add(request, first)

    def _open(self, handle: int, prompt: Prompt, asked: tuple[object, ...] | None) -> _Question | None:
        """None if the row joins an identical one in flight. `asked` is None for a question with no one answer."""
        if asked is None or not self.scheduler.options.merge_duplicates:
            return _Question([handle], None)
        identity = (
            prompt.tokens.tobytes(),
            tuple((item.key, runs) for item, runs in prompt.media),
            prompt.adapter,
            asked,
        )
        question = self._mergeable.setdefault(identity, _Question([], identity))
        question.handles.append(handle)
        if len(question.handles) == 1:
            return question
        self._borrowers += 1
        return None

    def _expect(self, question: _Question, samples: list[Request]) -> None:
        embedder, prompt = self.scheduler.embedder, samples[0].prompt
        axes = embedder.mrope_positions(len(prompt.tokens), prompt.media) if embedder and prompt.media else None
        question.samples += samples
        self._copied_tokens += sum(sample.prompt_length for sample in samples)
        for sample in samples:
            sample.axes = axes
            self._questions[sample] = question

    def _close(self, question: _Question) -> list[Answer]:
        self._mergeable.pop(question.identity, None)
        self._borrowers -= len(question.handles) - 1
        samples = question.samples
        return [
            Answer(handle, samples, index > 0, values=samples[0].values, picked=samples[0].picked)
            for index, handle in enumerate(question.handles)
        ]
