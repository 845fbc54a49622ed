"""A sample under a constraint or a processor."""

from functools import partial

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.engine.constraints import Constraint, Constraints, Processor
from pipeline.engine.request import NOT_FINITE, Request
from pipeline.errors import RowError


class ConstrainedRequest(Request):
    """Forced tokens join `tokens` at once. If their logprobs are wanted, the step that computes them reads those."""

    looks_back = True

    _constraint: Constraint | None = None
    _processor: Processor | None = None
    _allowed = b""
    _unread = 0  # forced tokens, at the end of `choices`, whose logprobs have yet to arrive
    _closing: str | None = None  # the reason for which it ends once they have
    _fault: str | None = None  # kept for its next draw, since until then it may be in a queue or lead forks

    def start(self, constraints: Constraints) -> None:
        try:
            self._constraint = constraints.constraint() if constraints.constraint else None
            self._processor = constraints.processor() if constraints.processor else None
            self._force()
        except RowError as error:
            self.fail(str(error))

    @property
    def length(self) -> int:
        return len(self.tokens) - 1 if self._closing else super().length

    def draw(self, position: int) -> SamplingMetadata:
        if position + 1 < len(self.tokens):
            return SamplingMetadata.for_logprobs([self.tokens[position + 1]])
        try:
            self._allowed = self._constraint.allowed() if self._constraint else b""
        except RowError as error:
            self._fault = str(error)
        draw = super().draw(position)
        processor = partial(self._processor, self.tokens.copy()) if self._processor else None
        return draw._replace(allowed=self._allowed or draw.allowed, processor=processor)

    def accept(self, choice: TokenOutput) -> None:
        if self._unread:
            self._accept_read(choice)
            return
        allowed, self._allowed = self._allowed, b""
        if allowed and choice.token >= 0 and not allowed[choice.token]:
            self._fault = self._fault or "the constraint forbids every token"
        super().accept(TokenOutput(-1, error=self._fault) if self._fault else choice)
        if self._constraint and not self.finish_reason:
            try:
                self._constraint.accept(choice.token)
                self._force()
            except RowError as error:
                self.fail(str(error))

    def _force(self) -> None:
        sampling, reason = self.sampling, None
        reads = sampling.logprobs is not None and sampling.logprobs_mode == "raw"
        for token in self._constraint.forced() if self._constraint else ():
            self._unread += reads
            if reason := self._append(TokenOutput(token, 0.0, [(token, 0.0)])):
                break
        if reads:
            self._closing = reason
        elif reason:
            self._finish(reason)
        else:
            self.wanted = len(self.tokens) - 1

    def _accept_read(self, choice: TokenOutput) -> None:
        if choice.token < 0:
            self._fault = NOT_FINITE
        else:
            self.choices[-self._unread] = choice.as_forced(self.tokens[-self._unread])
        self._unread -= 1
        if self._closing and not self._unread:
            self._finish(self._closing, self._fault)
