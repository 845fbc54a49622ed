"""Constrained decoding: a request whose tokens a grammar masks or forces, or that has biases or a logit processor."""

from functools import partial

from pipeline.core.masks import forbids_all
from pipeline.core.step import LazyMask, Mask, SamplingMetadata, TokenOutput
from pipeline.engine.biases import BiasTracker
from pipeline.engine.constraints import Constraint, Constraints, Processor
from pipeline.engine.request import NOT_FINITE, Request
from pipeline.errors import RowError


class ConstrainedRequest(Request):
    """Forced tokens take no step of their own. If logprobs are wanted, the step that computes their KV reads those.

    With overlap scheduling, a step is launched on its last token before that is known. If forced tokens turn out to
    follow it, that step samples nothing, and they go in the next.
    """

    can_be_steady = False

    _constraint: Constraint | None = None
    _processor: Processor | None = None
    _biases: BiasTracker | None = None
    _unsettled: SamplingMetadata | None = None
    _lazy_mask: LazyMask | None = None  # of its next output
    _is_overtaken = False  # its next output is for a position whose token was forced, and is of no use
    _num_unscored = 0  # forced tokens, at the end of `outputs`, whose logprobs have yet to arrive
    _pending_finish: str | None = None  # the reason to finish with, once they have
    _pending_error: str | None = None  # raised at its next output, since until then it may be queued or have forks

    def start(self, constraints: Constraints) -> None:
        """Make its own constraint and processor, and append the tokens that are forced from the start."""
        self.can_overlap = not constraints.processor  # its token is then picked on the host, after the step
        self._biases = BiasTracker(constraints.adjustment) if constraints.adjustment else None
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
        if self._unsettled and self.fixed_metadata and not self._processor:
            return self._unsettled
        processor = partial(self._processor, self.tokens.copy()) if self._processor else None
        self._unsettled = super().sampling_metadata(position)._replace(processor=processor, settle=self._settle)
        return self._unsettled

    def add_output(self, output: TokenOutput) -> None:
        if self._is_overtaken:
            self._is_overtaken = False
            return
        if self._num_unscored:
            self._add_forced_logprob(output)
            return
        self._check_mask()
        super().add_output(TokenOutput(-1, error=self._pending_error) if self._pending_error else output)
        if self._constraint and not self.finish_reason:
            try:
                self._constraint.accept(output.token)
                self._append_forced()
            except RowError as error:
                self.fail(str(error))

    def _settle(self, metadata: SamplingMetadata) -> tuple[SamplingMetadata, Mask]:
        """The sampling metadata and the token mask. Called once the outputs of all earlier steps are known."""
        if self.finish_reason or not self.output_placeholders:  # it has ended, or forced tokens have overtaken the step
            unscored = self._num_unscored
            return SamplingMetadata.for_logprobs([self.tokens[-unscored]] if unscored else ()), b""
        if self._biases and self._biases.biases.tokens:
            metadata = metadata._replace(biases=self._biases.biases)
        try:
            mask = self._constraint.allowed() if self._constraint else b""
        except RowError as error:
            self._pending_error, mask = str(error), b""
        if not isinstance(mask, bytes):
            self._lazy_mask = mask
            return metadata, mask
        if forbids_all(mask):
            self._pending_error = "the constraint forbids every token"
        return metadata, mask or metadata.allowed

    def _check_mask(self) -> None:
        mask, self._lazy_mask = self._lazy_mask, None
        try:
            if mask:
                mask.check()
        except RowError as error:
            self._pending_error = str(error)

    def _finish(self, reason: str, error: str | None = None) -> None:
        super()._finish(reason, error)
        self._unsettled = None  # no cycle is left for the garbage collector

    def _append_token(self, token: int) -> None:
        super()._append_token(token)
        if self._biases:
            self._biases.add(token)

    def _append_forced(self) -> None:
        sampling, reason = self.sampling, None
        if not (forced := self._constraint.forced() if self._constraint else []):
            return
        wants_logprobs = sampling.logprobs is not None and sampling.logprobs_mode == "raw"
        is_launched = bool(self.output_placeholders)
        self.output_placeholders.clear()
        for token in forced:
            self._num_unscored += wants_logprobs
            if reason := self._append(TokenOutput(token, 0.0, [(token, 0.0)])):
                break
        # The step in flight can score the first forced token, unless they have made the sequence too long for its RoPE.
        self._is_overtaken = is_launched and (not wants_logprobs or self.outgrew_rope)
        if wants_logprobs:
            self._pending_finish = reason
            self.next_output -= self._is_overtaken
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
