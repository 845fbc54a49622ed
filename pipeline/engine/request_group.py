"""Request groups: the requests that answer one row, and the one output that they add up to.

A group's work is a generator. It yields a round of members, is resumed once they have all finished, and returns the
output. A member is a request or another group. The engine queues the members, counts them, and merges identical groups.
"""

import time
from collections.abc import Callable, Generator, Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from pipeline.engine.constrained_request import ConstrainedRequest
from pipeline.engine.constraints import UNCONSTRAINED
from pipeline.engine.params import GenerateParams, Prompt
from pipeline.engine.request import Request

if TYPE_CHECKING:  # this imports torch
    from pipeline.engine.timestamps import Segment


class RequestOutput(NamedTuple):
    """The result of one row."""

    samples: list[Request]  # finished requests: `sampling.n` when generating, and otherwise one
    request_id: int = 0  # as `Engine.add_request` returned it
    is_duplicate: bool = False  # an identical row was in flight, and this is that row's result
    values: list[float] | None = None  # the logprobs of choices or of a prompt, or an embedding
    picked: int | None = None  # the index of the choice that a search or a walk reached
    choice_tokens: int = 0  # the distinct tokens of choices that were computed
    language: str | None = None  # of a transcript
    segments: Sequence[Sequence["Segment"]] = ()  # of each sample of a transcript with timestamps
    parts: Sequence["RequestOutput"] = ()  # of `Engine.add_requests`: the output for each prompt

    def num_cached_tokens(self, sample: int = 0) -> int:
        """How many prompt tokens were not computed for this sample."""
        request = self.samples[sample]
        return request.prompt_length if self.is_duplicate else request.cached_tokens or 0


Rounds = Generator[Sequence["Request | RequestGroup"], None, RequestOutput]


@dataclass(eq=False)
class RequestGroup:
    rounds: Rounds  # never started if the group turns out to be a duplicate
    merge_key: Hashable | None = None  # groups in flight with the same key are computed once. None never merges
    defers_members: bool = False  # its members are groups, and each starts only when there is memory for its requests
    num_unfinished: int = 0  # members of the present round
    group: "RequestGroup | None" = None  # the group that it is a member of
    duplicates: list["RequestGroup"] = field(default_factory=list)  # the groups that wait for its output
    output: RequestOutput = field(init=False)  # once it has finished

    def adopt(self, member: "Request | RequestGroup") -> None:
        """Count a new member, which must finish before the round does."""
        member.group = self
        self.num_unfinished += 1


MakeSampleGroup = Callable[[Prompt, GenerateParams], RequestGroup]


def single_request(make: Callable[..., Request], *arguments: object) -> Rounds:
    """A row that one request answers."""
    request = make(*arguments)
    yield [request]
    return RequestOutput([request], values=request.values, picked=request.picked)


def several_prompts(parts: Sequence[RequestGroup]) -> Rounds:
    """A row with a group for each of its prompts, such as a line of an OpenAI batch file."""
    yield parts
    return parts[0].output._replace(parts=[part.output for part in parts])


def sample_group(prompt: Prompt, params: GenerateParams, max_together: int) -> RequestGroup:
    """The `sampling.n` continuations of a prompt, of which at most `max_together` are made at once."""
    count, queued_at = params.sampling.n, time.perf_counter()
    merge_key = None if params.sampling.temperature else (prompt.identity(), params._replace(noise_key=""))
    if count == 1:
        return RequestGroup(_forked_samples(prompt, params, range(1), queued_at), merge_key)

    def in_batches() -> Rounds:
        ranges = (range(start, min(start + max_together, count)) for start in range(0, count, max_together))
        batches = [RequestGroup(_forked_samples(prompt, params, indexes, queued_at)) for indexes in ranges]
        yield batches
        return RequestOutput([sample for batch in batches for sample in batch.output.samples])

    return RequestGroup(in_batches(), merge_key, defers_members=True)


def _forked_samples(prompt: Prompt, params: GenerateParams, indexes: range, queued_at: float) -> Rounds:
    """Samples that start with the same tokens fork from one request, and share its prefill."""
    sampling, stop, noise_key, constraints, masks = params
    kind = Request if constraints == UNCONSTRAINED else ConstrainedRequest
    samples = [kind(prompt, sampling, stop, f"{noise_key}/{index}", masks, queued_at=queued_at) for index in indexes]
    leaders: dict[Hashable, Request] = {}
    for sample in samples:
        if isinstance(sample, ConstrainedRequest):
            sample.start(constraints)  # this may force tokens, or finish the sample
        leader = leaders.setdefault(sample if sample.finish_reason else tuple(sample.generated), sample)
        if leader is not sample:
            leader.forks.append(sample)
    yield list(leaders.values())
    return RequestOutput(samples)
