"""Request groups: the requests that answer one row, and the one output that they add up to.

A group says which members it needs and how their results combine. A member is a request or another group. The engine
queues the members, counts them as they finish, and merges identical groups.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from pipeline.engine.constrained_request import ConstrainedRequest
from pipeline.engine.constraints import UNCONSTRAINED
from pipeline.engine.params import GenerateParams, Prompt
from pipeline.engine.request import Request


class RequestOutput(NamedTuple):
    """The result of one row."""

    request_id: int
    samples: list[Request]  # finished requests: `sampling.n` when generating, and otherwise one
    is_duplicate: bool = False  # an identical row was in flight, and this is that row's result
    values: list[float] | None = None  # the logprobs of choices or of a prompt, or an embedding
    picked: int | None = None  # the index of the choice that a walk reached
    language: str | None = None  # of a transcript
    parts: Sequence["RequestOutput"] = ()  # of `Engine.add_requests`: the output for each prompt

    def num_cached_tokens(self, sample: int = 0) -> int:
        """How many prompt tokens were not computed for this sample."""
        request = self.samples[sample]
        return request.prompt_length if self.is_duplicate else request.cached_tokens or 0


class RequestGroup(ABC):
    """Groups in flight with the same prompt and the same `merge_key` are computed once. A key of None never merges."""

    has_deferred = False  # it has members left that the engine should ask for when there is memory for them
    output: RequestOutput  # once it has finished

    def __init__(self, prompt: Prompt, merge_key: Hashable | None = None) -> None:
        self.prompt, self.merge_key = prompt, merge_key
        self.request_id = self.num_unfinished = 0
        self.first = False  # its members go to the front of the queue
        self.group: RequestGroup | None = None  # the group that it is a member of
        self.duplicates: list[RequestGroup] = []  # the groups that wait for its output

    @abstractmethod
    def next_members(self, limit: int) -> Sequence["Request | RequestGroup"]:
        """Called at the start, and again whenever all its members have finished. An empty result ends the group.

        It is also called while `has_deferred` holds, and then makes at most `limit` requests.
        """

    @abstractmethod
    def result(self) -> RequestOutput:
        """Combine the results of its members."""

    def adopt(self, member: "Request | RequestGroup") -> None:
        """Count a new member, which must finish before the group does."""
        member.group = self
        self.num_unfinished += 1


class SingleRequestGroup(RequestGroup):
    """A row that one request answers. The request is not made if the row turns out to be a duplicate."""

    def __init__(self, prompt: Prompt, merge_key: Hashable, make: Callable[[], Request]) -> None:
        super().__init__(prompt, merge_key)
        self._make, self._requests = make, list[Request]()

    def next_members(self, limit: int) -> list[Request]:
        if self._requests:
            return []
        self._requests = [self._make()]
        return self._requests

    def result(self) -> RequestOutput:
        (request,) = self._requests
        return RequestOutput(self.request_id, [request], values=request.values, picked=request.picked)


class SampleGroup(RequestGroup):
    """The `sampling.n` continuations of a prompt. Those made together fork from one request, and share its prefill."""

    def __init__(self, prompt: Prompt, params: GenerateParams) -> None:
        super().__init__(prompt, None if params.sampling.temperature else params._replace(noise_key=""))
        self.has_deferred = params.sampling.n > 1
        self._params, self._samples, self._queued_at = params, list[Request](), time.perf_counter()

    def next_members(self, limit: int) -> list[Request]:
        sampling, stop, noise_key, constraints, masks = self._params
        kind = Request if constraints == UNCONSTRAINED else ConstrainedRequest
        leaders: dict[Hashable, Request] = {}
        for index in range(len(self._samples), min(len(self._samples) + limit, sampling.n)):
            sample = kind(self.prompt, sampling, stop, f"{noise_key}/{index}", masks, queued_at=self._queued_at)
            self._samples.append(sample)
            if isinstance(sample, ConstrainedRequest):
                sample.start(constraints)  # this may force tokens, or finish the sample
            leader = leaders.setdefault(sample if sample.finish_reason else tuple(sample.generated), sample)
            if leader is not sample:
                leader.forks.append(sample)
        self.has_deferred = len(self._samples) < sampling.n
        return list(leaders.values())

    def result(self) -> RequestOutput:
        return RequestOutput(self.request_id, self._samples)


class MultiPromptGroup(RequestGroup):
    """A row with several prompts, such as a line of an OpenAI batch file. Each has a group of its own."""

    def __init__(self, parts: Sequence[RequestGroup]) -> None:
        super().__init__(parts[0].prompt)
        self._parts = self._unstarted = parts

    def next_members(self, limit: int) -> Sequence[RequestGroup]:
        members, self._unstarted = self._unstarted, ()
        return members

    def result(self) -> RequestOutput:
        parts = [part.output for part in self._parts]
        return parts[0]._replace(request_id=self.request_id, parts=parts)
