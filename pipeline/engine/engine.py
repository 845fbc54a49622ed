"""The engine: takes rows with `add_request`, and runs the model one `step` at a time until each has its output."""

import time
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, count
from typing import TYPE_CHECKING, Any, Protocol

from pipeline.core.options import SchedulerOptions
from pipeline.core.step import PendingOutputs, Step
from pipeline.engine.choice_trie import Trie
from pipeline.engine.choices import WalkRequest, score_choices, search_choices
from pipeline.engine.params import (
    NO_LIMIT,
    ChooseParams,
    EmbedParams,
    GenerateParams,
    Params,
    Prompt,
    ScoreParams,
    SearchParams,
    WalkParams,
)
from pipeline.engine.parts import EngineCache, SchedulerClass
from pipeline.engine.prompt_requests import (
    EveryPositionRequest,
    LastPoolingRequest,
    MeanPoolingRequest,
    PoolingRequest,
    PreviousPrompt,
    ScoreRequest,
)
from pipeline.engine.request import Request
from pipeline.engine.request_group import (
    RequestGroup,
    RequestOutput,
    Rounds,
    sample_group,
    several_prompts,
    single_request,
)
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.speculative.speculator import Speculator

if TYPE_CHECKING:  # these import torch
    from pipeline.engine.embedder import MediaEmbedder
    from pipeline.engine.transcription import Transcriber
    from pipeline.models.paged import PagedModel

# Duplicates never join the queue, so a dataset of them would otherwise be read to its end before any step.
MAX_DUPLICATES = 2**14
CACHED_TRIES = 16
# Each request has a copy of its prompt. Past this many tokens in such copies, further samples are made later.
MAX_COPIED_TOKENS = 2**22


class Observer(Protocol):
    """Is told of each prompt that an engine is given, and of each step once the engine is done with it."""

    def added(self, prompt: Prompt, params: Params) -> None: ...
    def stepped(self, step: Step, started_at: float) -> None: ...


class Engine:
    """Runs one model. With `overlap_scheduling`, each step is handed to it while the step before is still running."""

    def __init__(
        self,
        model: "PagedModel",
        cache: EngineCache,
        options: SchedulerOptions,
        overlap_scheduling: bool = False,
        embedder: "MediaEmbedder | None" = None,
        speculator: Speculator | None = None,
        scheduler_class: SchedulerClass = Scheduler,
        transcriber: "Transcriber | None" = None,
        long_rope_after: int | None = None,
    ) -> None:
        self.model, self.cache, self.embedder, self.speculator = model, cache, embedder, speculator
        self.scheduler = scheduler_class(cache, options, partial(_encode_media, embedder), speculator)
        self.steps = self.prefill_tokens = self.sampled_tokens = 0
        self.overlap_scheduling = overlap_scheduling
        self.observer: Observer | None = None
        self._options, self._transcriber = options, transcriber
        self._long_rope_after = long_rope_after or NO_LIMIT
        self._prefill_seconds = 0.0  # a mixed step's time is divided by tokens
        self._in_flight: deque[PendingOutputs] = deque()
        self._ids = count()
        self._last_tokens: tuple[Sequence[int], list[int]] = (), []  # of the last prompt
        self._rows: dict[RequestGroup, int] = {}  # the id of each unfinished row
        self._num_duplicates = self._copied_tokens = 0
        self._copies: dict[Request, int] = {}  # the prompt length of each unfinished request that was queued here
        self._deferred: deque[tuple[RequestGroup, bool]] = deque()  # and whether it goes to the front of the queue
        self._mergeable: dict[Hashable, RequestGroup] = {}
        self._trie = lru_cache(CACHED_TRIES)(Trie)
        self._previous = defaultdict[type[EveryPositionRequest], PreviousPrompt](PreviousPrompt)

    @property
    def local(self) -> "Engine":
        """The engine itself. A `JobEngine` that wraps another returns the wrapped one."""
        return self

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._in_flight)

    @property
    def wants_rows(self) -> bool:
        """Whether the next step could run short of work, and there is room for more rows."""
        has_room = not self._deferred and self._num_duplicates < MAX_DUPLICATES
        return has_room and self.scheduler.backlog < max(self._options.max_running, self.cache.rows_to_foresee)

    @property
    def prompt_seconds(self) -> float:
        """The time spent on prompts: prefill, and encoding their media."""
        return self._prefill_seconds + (self.embedder.seconds if self.embedder else 0)

    def counts(self) -> dict[str, int]:
        """Its counters, under their names in metrics.json."""
        return {
            "steps": self.steps,
            "prefill_tokens": self.prefill_tokens,
            "chosen_tokens": self.sampled_tokens,
            "preemptions": self.scheduler.preemptions,
            "cached_tokens_host": self.cache.hits["host"],
            "cached_tokens_storage": self.cache.hits["storage"],
            "media_encoded": self.embedder.encoded if self.embedder else 0,
            "draft_tokens": self.speculator.num_drafted if self.speculator else 0,
            "draft_tokens_accepted": self.speculator.num_accepted if self.speculator else 0,
        }

    def add_request(self, prompt: Prompt, params: Params, first: bool = False) -> int:
        """Queue a row, at the front if `first`. Returns the id of the output that a later `step` gives for it."""
        return self._add_row(self._make_group(prompt, params), first)

    def add_requests(self, requests: Sequence[tuple[Prompt, Params]], first: bool = False) -> int:
        """Queue a row that has several prompts. Its output is the first prompt's, with all of theirs as `parts`."""
        return self._add_row(RequestGroup(several_prompts([self._make_group(*request) for request in requests])), first)

    def step(self) -> list[RequestOutput]:
        """Schedule and run one forward pass, and return the outputs of the rows that have finished."""
        started_at = time.perf_counter()
        self._start_deferred()
        step = self.scheduler.schedule()
        if self.embedder:
            self.embedder.expect(_upcoming_items(self.scheduler.waiting))
        start = time.perf_counter()
        if step.tokens:
            step.catch_up = self._update if self._in_flight else None
            self._in_flight.append(self.model.run(step))
            self.steps += 1
            self.prefill_tokens += step.prompt_tokens
        if len(self._in_flight) > (1 if self.overlap_scheduling and step.tokens else 0):
            self._update()
        self._prefill_seconds += (time.perf_counter() - start) * step.prompt_tokens / max(len(step.tokens), 1)
        outputs = self._collect(self.scheduler.take_finished())
        if self._in_flight and not self._rows:  # it was launched in vain, and would leave the engine `busy`
            self._update()
        if self.observer:
            self.observer.stepped(step, started_at)
        return outputs

    def stop(self) -> None:
        """Close everything but the model and the cache, which may serve another engine."""
        self.observer = None
        if self.embedder:
            self.embedder.close()
        if self.speculator:
            self.speculator.drafter.close()

    def close(self) -> None:
        self.stop()
        self.cache.close()
        self.model.close()

    def _update(self) -> None:
        """Wait for the oldest step in flight, and give its requests their outputs."""
        self.sampled_tokens += self.scheduler.update(self._in_flight.popleft()())

    def _make_group(self, prompt: Prompt, params: Params) -> RequestGroup:
        if not prompt.tokens:
            raise ValueError("a prompt needs at least one token")
        if self.observer:
            self.observer.added(prompt, params)
        prompt.share_start_with(*self._last_tokens)
        self._last_tokens = prompt.tokens, prompt.token_list
        return self._group_for(prompt, params)

    def _group_for(self, prompt: Prompt, params: Params) -> RequestGroup:
        prompt.long_rope_after = self._long_rope_after
        key: Hashable = params
        match params:
            case GenerateParams() if self._transcriber:
                return RequestGroup(self._transcriber.transcribe(prompt, params, self._sample_group))
            case GenerateParams():
                return self._sample_group(prompt, params)
            case ChooseParams(choices) | WalkParams(choices):
                trie, is_walk = self._trie(choices), isinstance(params, WalkParams)
                key = trie, is_walk  # a long list of choices is slow to hash
                rounds = single_request(WalkRequest, prompt, trie) if is_walk else score_choices(prompt, trie)
            case SearchParams(choices, lengths):
                trie = self._trie(choices, lengths)
                key, rounds = trie, search_choices(prompt, trie)
            case EmbedParams("last"):
                rounds = single_request(LastPoolingRequest, prompt)
            case EmbedParams("mean", 0):
                rounds = self._at_every_position(MeanPoolingRequest, prompt)
            case EmbedParams():
                rounds = self._at_every_position(PoolingRequest, prompt, params)
            case ScoreParams():
                rounds = self._at_every_position(ScoreRequest, prompt)
        return RequestGroup(rounds, (prompt.identity(), key))

    def _at_every_position(self, kind: type[EveryPositionRequest], prompt: Prompt, *arguments: object) -> Rounds:
        return single_request(kind, prompt, self._previous[kind] if self.cache.reuse else PreviousPrompt(), *arguments)

    def _sample_group(self, prompt: Prompt, params: GenerateParams) -> RequestGroup:
        return sample_group(prompt, params, max(MAX_COPIED_TOKENS // len(prompt.tokens), self._options.max_running))

    def _add_row(self, group: RequestGroup, first: bool) -> int:
        self._rows[group] = next(self._ids)
        self._start(group, first)
        return self._rows[group]

    def _start(self, group: RequestGroup, first: bool) -> None:
        """Queue a group's first round, unless an identical group is in flight."""
        may_merge = group.merge_key is not None and self._options.merge_duplicates
        original = self._mergeable.setdefault(group.merge_key, group) if may_merge else group
        if original is group:
            self._queue_round(group, next(group.rounds), first)
        else:
            original.duplicates.append(group)
            self._num_duplicates += 1
            del group.rounds, group.merge_key  # they hold its prompt, and thousands of duplicates may be waiting

    def _queue_round(self, group: RequestGroup, members: Sequence[Request | RequestGroup], first: bool) -> None:
        for member in reversed(members) if first else members:
            if isinstance(member, Request):
                for request in (member, *member.forks):
                    group.adopt(request)
                    self._copies[request] = request.prompt_length
                    self._copied_tokens += request.prompt_length
                self.scheduler.add(member, first)
                continue
            group.adopt(member)
            if group.defers_members:
                (self._deferred.appendleft if first else self._deferred.append)((member, first))
            else:
                self._start(member, first)
        if group.defers_members:
            self._start_deferred()

    def _start_deferred(self) -> None:
        """Start deferred groups while memory allows. However long their prompts, enough must exist to fill a step."""
        enough = 2 * self._options.max_running
        while self._deferred and (self._copied_tokens < MAX_COPIED_TOKENS or len(self._copies) < enough):
            self._start(*self._deferred.popleft())

    def _collect(self, requests: list[Request]) -> list[RequestOutput]:
        """Report finished requests to their groups, and finished groups to theirs. Returns the finished rows."""
        if not requests:
            return []
        for request in requests:
            self._copied_tokens -= self._copies.pop(request, 0)
            if request.sampling.n * request.prompt_length > MAX_COPIED_TOKENS:  # it must wait for the other samples
                request.drop_prompt_copy()
        finished, outputs = deque[Request | RequestGroup](requests), []
        while finished:
            member = finished.popleft()
            group, member.group = member.group, None  # no cycle is left for the garbage collector
            if group:
                group.num_unfinished -= 1
                if not group.num_unfinished:
                    finished.extendleft(reversed(self._resume(group)))  # rows end in the order of their last requests
            elif isinstance(member, RequestGroup):
                outputs.append(member.output._replace(request_id=self._rows.pop(member)))
        return outputs

    def _resume(self, group: RequestGroup) -> list[RequestGroup]:
        """Queue the group's next round. If there is none, return the group and its duplicates as finished."""
        try:
            members = next(group.rounds)
        except StopIteration as end:
            group.output = end.value
        else:
            self._queue_round(group, members, first=True)  # while the last round's prefix is still cached
            return []
        self._mergeable.pop(group.merge_key, None)
        self._num_duplicates -= len(group.duplicates)
        for duplicate in group.duplicates:
            duplicate.output = group.output._replace(is_duplicate=True)
        return [group, *group.duplicates]


def _encode_media(
    embedder: "MediaEmbedder | None", request: Request, waiting: Iterable[Request], num_cached: int
) -> None:
    """Encode the items of a waiting request that its cache hit does not cover. May raise `RowError`."""
    prompt = request.prompt
    if not (embedder and prompt.media):
        return
    if request.admitted_at is None:
        positions = embedder.mrope_positions(len(prompt.tokens), prompt.media)
        for sample in (request, *request.forks):
            sample.mrope_positions = positions
    request.bidirectional = embedder.bidirectional
    items = [item for item, runs in prompt.media if sum(runs[-1]) > num_cached]
    for index, item in enumerate(items):
        others = (other for other in waiting if other is not request)
        embedder.expect(chain(items[index:], _upcoming_items(others)))
        request.embeddings[item.key] = embedder.rows(item)


def _upcoming_items(waiting: Iterable[Request]) -> Iterator[Any]:
    """The items of the requests that have never run. Those of the others are likely to be in the KV cache."""
    return (item for request in waiting if request.admitted_at is None for item, _ in request.prompt.media)
