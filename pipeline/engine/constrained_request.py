"""Constrained decoding: a request whose tokens are masked or forced by a grammar, or shaped by a logit processor."""

from functools import partial

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.engine.constraints import Constraint, Constraints, Processor
from pipeline.engine.request import NOT_FINITE, Request
from pipeline.errors import RowError


class ConstrainedRequest(Request):
    """Forced tokens take no step of their own. If logprobs are wanted, the step that computes their KV reads those."""

    can_overlap = False

    _constraint: Constraint | None = None
    _processor: Processor | None = None
    _allowed = b""
    _num_unscored = 0  # forced tokens, at the end of `outputs`, whose logprobs have yet to arrive
    _pending_finish: str | None = None  # the reason to finish with, once they have
    _pending_error: str | None = None  # raised at its next output, since until then it may be queued or have forks

    def start(self, constraints: Constraints) -> None:
        """Make its own constraint and processor, and append the tokens that are forced from the start."""
        try:
            self._constraint = constraints.constraint() if constraints.constraint else None
            self._processor = constraints.processor() if constraints.processor else None
            self._append_forced()
        except RowError as error:
            self.fail(str(error))

    @property
    def length(self) -> int:
        return len(self.tokens) - 1 if self._pending_finish else super().length

    def sampling_metadata(self, position: int) -> SamplingMetadata:
        if position + 1 < len(self.tokens):
            return SamplingMetadata.for_logprobs([self.tokens[position + 1]])
        try:
            self._allowed = self._constraint.allowed() if self._constraint else b""
        except RowError as error:
            self._pending_error = str(error)
        metadata = super().sampling_metadata(position)
        processor = partial(self._processor, self.tokens.copy()) if self._processor else None
        return metadata._replace(allowed=self._allowed or metadata.allowed, processor=processor)

    def add_output(self, output: TokenOutput) -> None:
        if self._num_unscored:
            self._add_forced_logprob(output)
            return
        allowed, self._allowed = self._allowed, b""
        if allowed and output.token >= 0 and not allowed[output.token]:
            self._pending_error = self._pending_error or "the constraint forbids every token"
        super().add_output(TokenOutput(-1, error=self._pending_error) if self._pending_error else output)
        if self._constraint and not self.finish_reason:
            try:
                self._constraint.accept(output.token)
                self._append_forced()
            except RowError as error:
                self.fail(str(error))

    def _append_forced(self) -> None:
        sampling, reason = self.sampling, None
        wants_logprobs = sampling.logprobs is not None and sampling.logprobs_mode == "raw"
        for token in self._constraint.forced() if self._constraint else ():
            self._num_unscored += wants_logprobs
            if reason := self._append(TokenOutput(token, 0.0, [(token, 0.0)])):
                break
        if wants_logprobs:
            self._pending_finish = reason
        elif reason:
            self._finish(reason)
        else:
            self.next_output = len(self.tokens) - 1

    def _add_forced_logprob(self, output: TokenOutput) -> None:
        if output.token < 0:
            self._pending_error = NOT_FINITE
        else:
            self.outputs[-self._num_unscored] = output.as_forced(self.tokens[-self._num_unscored])
        self._num_unscored -= 1
        if self._pending_finish and not self._num_unscored:
            self._finish(self._pending_finish, self._pending_error)
