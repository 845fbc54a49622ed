"""Decides which requests get draft tokens and how many, and verifies them. A `Drafter` supplies the tokens.

A draft token is accepted only if it is the very token that the request then samples, so no answer changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from pipeline.core.step import TokenOutput
from pipeline.engine.request import Request

FIRST_DRAFT_LENGTH = 2
LONGEST_PAUSE = 32  # tokens
DRAFTS_PER_ROW = 4  # a step has room for this many draft tokens for each of the rows that keep it memory-bound


class Drafter(Protocol):
    def draft(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        """Predict the next tokens of each request, up to its count."""

    def close(self) -> None: ...


@dataclass
class _History:
    """How a request's drafts have fared."""

    draft_length: int = FIRST_DRAFT_LENGTH
    failures: int = 0  # consecutive drafts with no token accepted
    paused_until: int = 0  # it gets no draft before it has this many tokens


class Speculator:
    """Proposes drafts while at most `max_rows` run. With more, a step is compute-bound and a wrong draft is costly."""

    def __init__(self, drafter: Drafter, max_tokens: int, max_rows: int) -> None:
        self.drafter, self._max_tokens, self._max_rows = drafter, max_tokens, max_rows
        self.num_drafted = self.num_accepted = 0
        self._history: WeakKeyDictionary[Request, _History] = WeakKeyDictionary()

    def propose(self, running: Sequence[Request], budget: int) -> dict[Request, list[int]]:
        """The draft tokens of the requests that should have some, in a step of at most `budget` tokens.

        Those whose last token is in flight get none yet.
        """
        if len(running) > self._max_rows or not all(request.has_generated for request in running):
            return {}
        room = min(max(DRAFTS_PER_ROW * self._max_rows, self._max_tokens), budget - len(running))
        lengths = self._draft_lengths([request for request in running if self._is_eligible(request)], room)
        drafts: dict[Request, list[int]] = {request: [] for request in running if lengths.get(request)}
        if ready := [request for request in drafts if not request.output_placeholders]:
            drafts.update(zip(ready, self.drafter.draft(ready, [lengths[request] for request in ready]), strict=True))
        return drafts

    def verify(self, request: Request, output: TokenOutput) -> None:
        """Give a request its next output, and check that against its draft token, if it has one."""
        if request.num_stale_outputs:
            request.num_stale_outputs -= 1
            return
        drafts = request.output_placeholders[:-1] if request.num_draft_tokens else []
        request.add_output(output)
        is_accepted = bool(drafts) and drafts[0] == output.token
        if drafts and not is_accepted:
            request.reject_drafts()
        if request.num_draft_tokens and (not is_accepted or request.finish_reason):
            num_left = len(drafts) - 1 if is_accepted else len(drafts)
            self._adapt(request, request.num_draft_tokens, request.num_draft_tokens - num_left)
            request.num_draft_tokens = 0

    def _is_eligible(self, request: Request) -> bool:
        """Only plain generation is drafted for: the sampling metadata of a subclass may depend on the last token."""
        if type(request) is not Request or _room(request) < 1:
            return False
        return len(request.tokens) >= self._history.setdefault(request, _History()).paused_until

    def _draft_lengths(self, requests: list[Request], room: int) -> dict[Request, int]:
        """Each request's draft length by its acceptance so far, capped at a fair share of the step's `room`."""
        lengths = {
            request: min(self._history[request].draft_length, self._max_tokens, _room(request)) for request in requests
        }
        for done, request in enumerate(sorted(requests, key=lengths.__getitem__)):
            lengths[request] = min(lengths[request], max(room, 0) // (len(requests) - done))
            room -= lengths[request]
        return lengths

    def _adapt(self, request: Request, drafted: int, accepted: int) -> None:
        """Double the draft length after a full success, and pause for ever longer after failures."""
        self.num_drafted += drafted
        self.num_accepted += accepted
        history = self._history[request]
        history.draft_length = min(2 * history.draft_length, self._max_tokens) if accepted == drafted else accepted + 1
        history.failures = 0 if accepted else history.failures + 1
        history.paused_until = len(request.tokens) + min(2**history.failures // 4, LONGEST_PAUSE)


def _room(request: Request) -> int:
    """How many draft tokens fit before its last token, and before its RoPE changes."""
    if request.has_long_rope:
        return request.tokens_left - 1
    return min(request.tokens_left - 1, request.prompt.long_rope_after - len(request.tokens))
