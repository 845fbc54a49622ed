"""Combines one scheduler for each rank. Each step of the engine is a step of every rank."""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest
from weakref import WeakKeyDictionary

from pipeline.core.options import SchedulerOptions
from pipeline.core.step import Step, TokenOutput
from pipeline.engine.parallel.experts.caches import RankCaches
from pipeline.engine.parallel.experts.placement import Placement
from pipeline.engine.prompt_requests import EveryPositionRequest, PreviousPrompt
from pipeline.engine.request import Request
from pipeline.engine.request_group import RequestGroup
from pipeline.engine.scheduler import PrepareInputs, Scheduler
from pipeline.engine.speculative.speculator import Speculator


@dataclass
class JointStep(Step):
    """The steps that the ranks run together. Only the fields that metrics count are filled, with all ranks' values."""

    ranks: Sequence[Step] = ()

    @classmethod
    def of(cls, steps: Sequence[Step]) -> "JointStep":
        joint = cls(steps[0].page_size, prompt_tokens=sum(step.prompt_tokens for step in steps), ranks=steps)
        for step in steps:
            joint.tokens += step.tokens
            joint.positions += step.positions
        return joint

    @property
    def distinct_outputs(self) -> int:
        return sum(step.distinct_outputs for step in self.ranks)

    @property
    def distinct_pages(self) -> int:
        return sum(step.distinct_pages for step in self.ranks)


class Queues(Iterable[Request]):
    """The ranks' waiting requests, interleaved, so that prefetching sees what comes next on every rank."""

    def __init__(self) -> None:
        self.ranks: list[deque[Request]] = []

    def __iter__(self) -> Iterator[Request]:
        return (request for turn in zip_longest(*self.ranks) for request in turn if request is not None)


class RankScheduler:
    """An `EngineScheduler` over the ranks. A row's requests all run on one rank, and the options apply per rank."""

    def __init__(
        self, cache: RankCaches, options: SchedulerOptions, prepare: PrepareInputs, speculator: Speculator | None
    ) -> None:
        self.waiting = Queues()
        prepare = partial(_prepare_among, self.waiting, prepare)
        self.ranks = [Scheduler(own, options, prepare, speculator) for own in cache.ranks]
        self.waiting.ranks = [rank.waiting for rank in self.ranks]
        self._placement = Placement(self.ranks)
        self._rank_of: WeakKeyDictionary[RequestGroup, int] = WeakKeyDictionary()  # by row
        self._unplaced: list[tuple[Request, bool]] = []  # and whether it goes to the front of its queue
        self._in_flight: deque[Sequence[Step]] = deque()
        self._previous = defaultdict[tuple[int, type], PreviousPrompt](PreviousPrompt)

    @property
    def backlog(self) -> int:
        """The backlog of the rank that would first run short of work."""
        return min(rank.backlog for rank in self.ranks) + len(self._unplaced) // len(self.ranks)

    @property
    def preemptions(self) -> int:
        return sum(rank.preemptions for rank in self.ranks)

    def add(self, request: Request, first: bool = False) -> None:
        """Queue a request. A new row gets its rank at the next `schedule`, when later rows are known too."""
        if (rank := self._rank_of.get(_row_of(request))) is None:
            self._placement.add(request)
            self._unplaced.append((request, first))
        else:
            self._add_to(rank, request, first)

    def schedule(self) -> JointStep:
        for request, first in self._unplaced:
            if (row := _row_of(request)) not in self._rank_of:
                self._rank_of[row] = self._placement.rank_for(request, follows_up=first)
            self._add_to(self._rank_of[row], request, first)
        self._unplaced.clear()
        step = JointStep.of([rank.schedule() for rank in self.ranks])
        if step.tokens:
            self._in_flight.append(step.ranks)
        return step

    def update(self, outputs: Sequence[TokenOutput]) -> int:
        """The outputs are in the order of the ranks."""
        start = num_sampled = 0
        for rank, step in zip(self.ranks, self._in_flight.popleft(), strict=True):
            end = start + len(step.output_indexes)
            if step.tokens:
                num_sampled += rank.update(outputs[start:end])
            start = end
        return num_sampled

    def take_finished(self) -> list[Request]:
        finished = [request for rank in self.ranks for request in rank.take_finished()]
        for request in finished:
            self._placement.remove(request)
        return finished

    def _add_to(self, rank: int, request: Request, first: bool) -> None:
        if isinstance(request, EveryPositionRequest) and self.ranks[rank].cache.reuse:
            request.previous = self._previous[rank, type(request)]  # its neighbour in the sort is on its own rank
        self.ranks[rank].add(request, first)


def _prepare_among(
    queues: Queues, prepare: PrepareInputs, request: Request, own_queue: Iterable[Request], num_cached: int
) -> None:
    """Call `prepare` with all ranks' queues. With only one, it would discard media prefetched for the others."""
    prepare(request, queues, num_cached)


def _row_of(request: Request) -> RequestGroup:
    row: RequestGroup = request.group
    while row.group:
        row = row.group
    return row
