"""The output of a row."""

from collections.abc import Sequence
from typing import NamedTuple

from pipeline.engine.request import Request


class RequestOutput(NamedTuple):
    """The result of one `Engine.add_request`."""

    request_id: int
    samples: list[Request]  # finished requests: `sampling.n` when generating, and otherwise one
    is_duplicate: bool = False  # an identical row was in flight, and this is that row's result
    values: list[float] | None = None
    picked: int | None = None
    language: str | None = None  # of a transcript
    parts: Sequence["RequestOutput"] = ()  # of `Engine.add_requests`: the output for each prompt

    def num_cached_tokens(self, sample: int = 0) -> int:
        """How many prompt tokens were not computed for this sample."""
        request = self.samples[sample]
        return request.prompt_length if self.is_duplicate else request.cached_tokens or 0

    @property
    def handle(self) -> int:
        return self.request_id

    @property
    def borrowed(self) -> bool:
        return self.is_duplicate
