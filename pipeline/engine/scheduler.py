"""Decides what each step computes. Only the scheduler and its step builder change requests."""

import time
from array import array
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, Protocol

from pipeline.cache.radix import RadixCache
from pipeline.core.options import SchedulerOptions
from pipeline.core.step import MediaPlaceholder, MRopePosition, Step, TokenOutput
from pipeline.engine.request import Request
from pipeline.engine.speculative.speculator import Speculator
from pipeline.engine.step_builder import StepBuilder
from pipeline.errors import RowError


class Embedder(Protocol):
    encoded: int
    seconds: float
    bidirectional: bool

    def mrope_positions(self, length: int, media: Sequence[MediaPlaceholder]) -> list[MRopePosition] | None: ...

    def expect(self, items: Iterable[Any]) -> None: ...

    def rows(self, item: Any) -> Any:
        """Raises `RowError` for an item that cannot be encoded."""

    def close(self) -> None: ...


class Scheduler:
    def __init__(
        self,
        cache: RadixCache,
        options: SchedulerOptions,
        embedder: Embedder | None = None,
        speculator: Speculator | None = None,
        in_waves: bool = False,
    ) -> None:
        """`in_waves`, prompts are not cut, and rows are admitted only when none is running."""
        self.in_waves = in_waves
        self.speculator = speculator
        self.embedder = embedder
        self.cache = cache
        self.pool = cache.pool
        self.options = options
        self.waiting: deque[Request] = deque()
        # In order of admission, which keeps rows over one prefix side by side for attention.
        self.running: list[Request] = []
        self.preemptions = 0
        self._in_flight: deque[StepBuilder] = deque()
        self._finished: list[Request] = []

    @property
    def backlog(self) -> int:
        return len(self.waiting) + len(self._finished)

    def add(self, request: Request, first: bool = False) -> None:
        if request.finish_reason:  # its answer needs no model
            self._finished.append(request)
        else:
            (self.waiting.appendleft if first else self.waiting.append)(request)
            self.cache.plan.add(request.keys)

    def schedule(self) -> Step:
        """Spend one budget of tokens, on running requests first and then on waiting ones.

        One step may still be in flight. Steps run in order, so the pages that it reads can be given away already.
        """
        builder = StepBuilder(self.pool.page_size)
        step = builder.step
        self.cache.begin_step()
        self._retire()
        preemptions = self.preemptions
        guessing = self.speculator.candidates(self.running) if self.speculator and self._is_quiet() else []
        guesses = self.speculator.guess([each for each in guessing if not each.awaited]) if self.speculator else {}
        index = 0
        while index < len(self.running) and self._budget(step):
            request = self.running[index]
            needs_token = request.awaited and (request.looks_back or request.guesses or request in guessing)
            if needs_token or (request.lasting and request.spent):
                index += 1
            elif self._grow(request):
                self._advance(request, builder)
                if guesses and guesses.get(request):
                    self._try_guesses(request, guesses[request], builder)
                index += 1
            else:
                self._preempt(self.running.pop())

        must_wait = (self.in_waves or self.preemptions > preemptions) and bool(self.running)
        while self.waiting and self._has_room(step):
            request = self.waiting[0]
            if request.length > self.pool.capacity_tokens:
                self._reject(self._too_large(request))
                continue
            try:
                if must_wait or not self._admit(request, step):
                    break
            except RowError as error:
                self._reject(str(error))
                continue
            self.running.append(self._dequeue())
            self._advance(request, builder)
        self.cache.end_step(step, (request.keys for request in self.waiting if request.admitted_at is None))
        if self.embedder:
            self.embedder.expect(self._items_ahead())
        if step.tokens:
            self._in_flight.append(builder)
        return step

    def update(self, choices: list[TokenOutput]) -> int:
        """Take the results of the oldest step in flight, and return how many of them chose a token."""
        unseated = []  # new forks, and requests that were preempted meanwhile
        chosen = 0
        for request, choice in zip(self._in_flight.popleft().askers(), choices, strict=True):
            if request.finish_reason:  # it had ended by the time that this step ran
                continue
            if request.void:
                request.void -= 1
                continue
            known = len(request.tokens)
            if request.guesses and self.speculator:
                self.speculator.accept(request, choice)
            else:
                request.accept(choice)
            if request.lasting and (choice.token < 0 or request.generates or request.finish_reason):
                if choice.token >= 0 and not request.error:
                    self.cache.keep(request.keys, request.lasting, min(request.cached_tokens or 0, request.lasting))
                request.lasting = 0
            grew = len(request.tokens) > known
            chosen += grew
            if request.finish_reason:
                self._release(request)
                self._finished.append(request)
            elif grew and request.lock is None and not request.awaited:
                unseated.append(request)
        self.waiting.extendleft(reversed(unseated))
        self.running = [request for request in self.running if not request.finish_reason]
        return chosen

    def take_finished(self) -> list[Request]:
        finished, self._finished = self._finished, []
        return finished

    def _retire(self) -> None:
        for request in self.running:
            # A prompt stays until it is known to be sound, and so has gone to the lower tiers.
            if request.spent and not request.guesses and not (request.lasting and self.cache.has_tiers):
                self._release(request)
        self.running = [request for request in self.running if request.lock is not None]

    def _budget(self, step: Step) -> int:
        return max(self.options.chunk_tokens - len(step.tokens), 0)

    def _is_quiet(self) -> bool:
        """No prompt is about to fill the step."""
        return not self.waiting or len(self.running) == self.options.max_running

    def _try_guesses(self, request: Request, guesses: list[int], builder: StepBuilder) -> None:
        """After its last known token, which the step has just been given. Nothing is evicted for a guess."""
        size, pages, start = self.pool.page_size, request.pages, request.computed
        room = min(self._budget(builder.step), (len(pages) + self.pool.free_pages) * size - start)
        guesses = guesses[: room * bool(request.awaited)]
        while len(pages) * size < start + len(guesses):
            pages.append(self.pool.take())
        if guesses:
            builder.add_guesses(request, guesses)
        request.guesses = len(guesses)

    def _has_room(self, step: Step) -> bool:
        has_seat = len(self.running) < self.options.max_running
        return has_seat and self._budget(step) > 0 and len(step.load_slots) < self.cache.most_loaded

    def _dequeue(self) -> Request:
        request = self.waiting.popleft()
        self.cache.plan.discard(request.keys)
        return request

    def _grow(self, request: Request, spare_pages: int = 0) -> bool:
        """Give every known token a slot."""
        missing = self.pool.pages_for(request.length) - len(request.pages)
        if missing and not self.cache.make_room(missing + spare_pages):
            return False
        for _ in range(missing):
            request.pages.append(self.pool.take())
        return True

    def _admit(self, request: Request, step: Step) -> bool:
        size, reusable = self.pool.page_size, request.reusable()
        request.lock = self.cache.match(request.keys, reusable)
        slots = self.cache.slots(request.lock)
        request.pages = array("i", [slot // size for slot in slots[size - 1 :: size]])
        self.pool.retain(request.pages)
        shared_pages = len(request.pages)

        # A spare page for each running request keeps the newcomer from being preempted at once.
        if not self._grow(request, spare_pages=len(self.running)):
            self._release(request)
            if self.running:
                return False
            # Its match pins more pages than it saves, and nothing will ever free them.
            self.cache.evict_all()
            return self._admit(request, step)

        below, pages = self.cache.below(request.lock, request.keys, reusable), request.pages
        cached = len(slots) + len(below.host_slots) + below.stored_tokens
        self._embed(request, cached)
        if cached > len(slots):
            self.cache.load(below, (pages[at // size] * size + at % size for at in range(len(slots), cached)), step)
            if request.admitted_at is None:
                self.cache.hits.update(host=len(below.host_slots), storage=below.stored_tokens)
        head = slots[shared_pages * size :]
        step.copy_from += head
        step.copy_to.extend(pages[shared_pages] * size + offset for offset in range(len(head)))
        request.computed = cached
        if request.cached_tokens is None:
            request.cached_tokens, request.admitted_at = request.computed, time.perf_counter()
        return True

    def _embed(self, request: Request, cached: int) -> None:
        """Before any of its tokens is offered to the cache, since an item may fail. A cached item is not encoded."""
        items = [item for item, runs in request.prompt.media if sum(runs[-1]) > cached]
        for index, item in enumerate(items):
            assert self.embedder
            self.embedder.expect(chain(items[index:], self._items_ahead(skip=1)))
            request.embeddings[item.key] = self.embedder.rows(item)

    def _items_ahead(self, skip: int = 0) -> Iterator[Any]:
        """Not those of requests that have run before, which the cache is likely to hold."""
        fresh = (request for request in islice(self.waiting, skip, None) if request.admitted_at is None)
        return (item for request in fresh for item, _ in request.prompt.media)

    def _advance(self, request: Request, builder: StepBuilder) -> None:
        start, length, step = request.computed, request.length, builder.step
        end = length if self.in_waves else min(length, start + self._budget(step))
        if self.embedder and request.embeddings:
            end = builder.add_embeddings(request, end, self.embedder.bidirectional)
            if end >= request.prompt_length:
                request.embeddings = {}
        builder.add_tokens(request, end)
        if start < request.prompt_length or request.forks:
            step.prompt_tokens += max(min(end, request.prompt_length) - start, 0)
            # Offered before it is computed, so that later rows of this very step can read it.
            self._offer(request)
        if end == length:
            if request.forks:
                self._detach_forks(request)
            if following := request.scheduled():
                self.waiting.appendleft(following)

    def _detach_forks(self, request: Request) -> list[Request]:
        forks, request.forks = request.forks, []
        for fork in forks:
            fork.cached_tokens, fork.admitted_at, fork.lasting = request.prompt_length, request.admitted_at, 0
        return forks

    def _offer(self, request: Request) -> None:
        assert request.lock is not None
        known = min(request.computed, len(request.keys))
        request.lock = self.cache.insert(request.lock, request.keys, known, request.pages)

    def _release(self, request: Request) -> None:
        if request.lock is not None:
            self._offer(request)
            self.cache.unlock(request.lock)
            self.pool.release(request.pages)
            request.lock, request.pages, request.computed, request.embeddings = None, array("i"), 0, {}

    def _preempt(self, request: Request) -> None:
        self._release(request)
        if not request.awaited:
            self.waiting.appendleft(request)
        self.preemptions += 1

    def _reject(self, cause: str) -> None:
        """Fail the first request that waits."""
        request = self._dequeue()
        self._release(request)
        for sample in (request, *self._detach_forks(request)):
            sample.fail(cause)
            self._finished.append(sample)

    def _too_large(self, request: Request) -> str:
        return (
            f"the row needs {request.length} tokens of cache and the pool holds {self.pool.capacity_tokens}; "
            "run again with a larger cache.device_size and output.retry_failed=true"
        )
