"""The scheduler: decides which tokens of which requests each step computes, and hands them the step's outputs."""

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from pipeline.cache.manager import CacheManager
from pipeline.core.options import SchedulerOptions
from pipeline.core.step import BareTokens, Step, TokenOutput
from pipeline.engine.request import Request, add_steady_tokens
from pipeline.engine.speculative.speculator import Speculator
from pipeline.engine.step_builder import StepBuilder
from pipeline.errors import RowError

# Readies a request's inputs, given all that wait and the length of its cache hit. A `RowError` fails the request.
PrepareInputs = Callable[[Request, Iterable[Request], int], None]


class Scheduler:
    """Continuous batching with chunked prefill. When the cache is full, the newest running request is preempted."""

    def __init__(
        self, cache: CacheManager, options: SchedulerOptions, prepare: PrepareInputs, speculator: Speculator | None
    ) -> None:
        self.cache, self.options, self._prepare, self._speculator = cache, options, prepare, speculator
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # in order of admission, which keeps a prefix's rows together for attention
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
            request.update_rope()
            (self.waiting.appendleft if first else self.waiting.append)(request)
            self.cache.add_waiting(request)

    def schedule(self) -> Step:
        """Spend one budget of tokens, on running requests first and then on waiting ones.

        One step may still be in flight. Steps run in order, so the cache that it reads can be given away already.
        """
        builder, preemptions = StepBuilder(self.cache.pool), self.preemptions
        self.cache.begin_step()
        self._free_fully_scheduled()
        self._schedule_running(builder)
        self._schedule_waiting(builder, self._may_admit(has_preempted=self.preemptions > preemptions))
        self.cache.end_step(builder.step, (request for request in self.waiting if request.admitted_at is None))
        if builder.step.tokens:
            self._in_flight.append(builder)
        return builder.step

    def update(self, outputs: Sequence[TokenOutput]) -> int:
        """Give the outputs of the oldest step in flight to their requests. Returns how many tokens they sampled."""
        requests = self._in_flight.popleft().output_requests()
        tokens = outputs.tokens if isinstance(outputs, BareTokens) else [output.token for output in outputs]
        others = add_steady_tokens(requests, tokens)
        to_requeue, num_sampled = [], len(requests) - len(others)
        for index in others:
            request, output = requests[index], outputs[index]
            if request.finish_reason:  # it had ended by the time that this step ran
                continue
            known = len(request.tokens)
            if self._speculator:
                self._speculator.verify(request, output)
            else:
                request.add_output(output)
            if request.num_unchecked and (output.token < 0 or request.generates or request.finish_reason):
                self.cache.prompt_checked(request, is_finite=output.token >= 0 and not request.error)
            has_grown = len(request.tokens) > known
            if has_grown:
                num_sampled += 1
            if request.finish_reason:
                self._free(request)
                self._finished.append(request)
            elif has_grown and request.node is None and not request.output_placeholders:
                to_requeue.append(request)  # a new fork, or a request that was preempted during the step
        for request in reversed(to_requeue):
            self.add(request, first=True)
        if self._finished:
            self.running = [request for request in self.running if not request.finish_reason]
        return num_sampled

    def take_finished(self) -> list[Request]:
        finished, self._finished = self._finished, []
        return finished

    def _free_fully_scheduled(self) -> None:
        """A request whose last step is in flight makes way now, unless a rejected draft may give it more to do."""
        if unsteady := [request for request in self.running if request.num_computed >= request.steady_until]:
            for request in unsteady:
                if request.is_fully_scheduled and not request.num_draft_tokens and self.cache.can_free_early(request):
                    self._free(request)
            self.running = [request for request in self.running if request.node is not None]

    def _schedule_running(self, builder: StepBuilder) -> None:
        no_prefill = not self.waiting or len(self.running) == self.options.max_running
        drafts = (
            self._speculator.propose(self.running, self.options.chunk_tokens) if self._speculator and no_prefill else {}
        )
        index = 0
        while index < len(self.running) and self._budget(builder.step):
            request = self.running[index]
            if request.steady_until and not drafts and (steady := self._steady_from(index, self._budget(builder.step))):
                builder.add_steady(steady)
                self.cache.advance_steadily(steady, builder.step)
                index += len(steady)
            elif request.output_placeholders and (
                not request.can_overlap or request.num_draft_tokens or request in drafts or request.outgrew_rope
            ):
                index += 1  # it must see the outputs of the step in flight
            elif request.is_fully_scheduled:
                index += 1  # it is here only to keep its tokens cached
            elif request.outgrew_rope:  # none of its KV holds any longer
                self._free(self.running.pop(index))
                self.add(request, first=True)
            elif self.cache.allocate(request, request.length):
                self._schedule_tokens(request, builder)
                if drafts and drafts.get(request):
                    self._schedule_drafts(request, drafts[request], builder)
                index += 1
            else:
                self._preempt(self.running.pop())

    def _steady_from(self, first: int, most: int) -> list[Request]:
        """The running requests from index `first` whose decoding is steady, with room made for each one's token."""
        running, size, end = self.running, self.cache.pool.page_size, min(first + most, len(self.running))
        for index in range(first, end):
            request = running[index]
            position = request.num_computed
            if position >= request.steady_until or not (position % size or self.cache.allocate(request, position + 1)):
                return running[first:index]
        return running[first:end]

    def _schedule_waiting(self, builder: StepBuilder, may_admit: bool) -> None:
        step, capacity = builder.step, self.cache.capacity_tokens
        while self.waiting and self._has_room(step):
            request = self.waiting[0]
            try:
                if request.length > capacity:
                    raise RowError(
                        f"the row needs {request.length} tokens of cache and the pool holds {capacity}; "
                        "run again with a larger cache.device_size and output.retry_failed=true"
                    )
                if not may_admit or not self._admit(request, step):
                    break
            except RowError as error:
                self._fail(self._dequeue(), str(error))
            else:
                self.running.append(self._dequeue())
                self._schedule_tokens(request, builder)

    def _admit(self, request: Request, step: Step) -> bool:
        hit = self.cache.reserve(request, request.length, request.max_cached_tokens(), step, len(self.running))
        if hit is None:
            return False
        self._prepare(request, self.waiting, hit.num_tokens)  # it may fail, so nothing has been put in the step yet
        self.cache.commit(request, hit, step)
        request.admitted_at = request.admitted_at or time.perf_counter()
        return True

    def _schedule_tokens(self, request: Request, builder: StepBuilder) -> None:
        start, length = request.num_computed, request.length
        builder.add_tokens(request, self._chunk_end(start, length, builder.step))
        if start < request.prompt_length or request.forks:
            self.cache.share(request)  # before it is computed, so that later rows of this very step can read it
        self.cache.advance(request, start, builder.step, request.is_fully_scheduled)
        request.steady_until = 0
        if request.num_computed == length:
            if self.cache.is_steady(request):
                request.begin_steady()
            if request.forks:
                request.detach_forks()
            if following := request.on_scheduled():
                self.add(following, first=True)

    def _schedule_drafts(self, request: Request, tokens: list[int], builder: StepBuilder) -> None:
        """Add as many draft tokens as fit without an eviction, if the step has reached the request's last token."""
        if request.output_placeholders:
            count = self.cache.allocate_if_free(request, min(len(tokens), self._budget(builder.step)))
            builder.add_drafts(request, tokens[:count])
            self.cache.advance_tentatively(request, request.num_computed - count, builder.step)

    def _may_admit(self, has_preempted: bool) -> bool:
        return not (has_preempted and self.running)

    def _chunk_end(self, start: int, length: int, step: Step) -> int:
        return min(length, start + self._budget(step), start + self.cache.max_chunk_tokens)

    def _budget(self, step: Step) -> int:
        return max(self.options.chunk_tokens - len(step.tokens), 0)

    def _has_room(self, step: Step) -> bool:
        return len(self.running) < self.options.max_running and self._budget(step) > 0 and self.cache.can_admit(step)

    def _dequeue(self) -> Request:
        self.cache.remove_waiting(self.waiting[0])
        return self.waiting.popleft()

    def _free(self, request: Request) -> None:
        if request.prompt.will_return:
            self.cache.expect(request)
        self.cache.free(request)
        request.embeddings, request.steady_until = {}, 0

    def _preempt(self, request: Request) -> None:
        self._free(request)
        # Otherwise the step in flight decides: `update` finishes it, or queues it once its token is known.
        if not request.output_placeholders and not request.is_fully_scheduled:
            self.add(request, first=True)
        elif not request.is_fully_scheduled:
            self.cache.expect(request)
        self.preemptions += 1

    def _fail(self, request: Request, cause: str) -> None:
        self._free(request)
        for sample in (request, *request.detach_forks()):
            sample.fail(cause)
            self._finished.append(sample)


class StaticScheduler(Scheduler):
    """Static batching, for a model that keeps its own cache: a batch starts together, and prompts are not chunked."""

    def _may_admit(self, has_preempted: bool) -> bool:
        return not self.running

    def _chunk_end(self, start: int, length: int, step: Step) -> int:
        return length
