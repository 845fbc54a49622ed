"""Samples from logits in the host's memory, with the native kernel. A GPU sends here only rows with a processor."""

from collections.abc import Sequence

import numpy as np
import prefold_native as native
from numpy.typing import NDArray

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.errors import RowError

Floats = NDArray[np.float32]

LARGEST_SCORE = 1e37  # the kernel gives forbidden tokens a finite score, which must stay the lowest


def sample(
    kernels: native.Device, logits: Floats, sampling: Sequence[SamplingMetadata], top: int | None
) -> list[TokenOutput]:
    outputs = _sample(kernels, logits, sampling, top)
    for row, (metadata, output) in enumerate(zip(sampling, outputs, strict=True)):
        if metadata.logprob_tokens and output.token >= 0:
            # The output is the argmax, so this is the kernel's own arithmetic: a token has one logprob, sampled or not.
            values = logits[row].take(metadata.logprob_tokens) - logits[row, output.token] + np.float32(output.logprob)
            outputs[row] = output._replace(values=values.tolist())
        elif metadata.processor and output.token >= 0:
            outputs[row] = process(kernels, logits[row], metadata, top)
    return outputs


def process(kernels: native.Device, logits: Floats, metadata: SamplingMetadata, top: int | None) -> TokenOutput:
    """Sample from one row of finite logits, after running its logit processor."""
    try:
        scores, allowed = _processed(logits, metadata)
    except RowError as error:
        return TokenOutput(-1, error=str(error))
    masked = metadata._replace(repetition_penalty=1, penalised=[], allowed=allowed)
    (output,) = _sample(kernels, scores[None], [masked], top)
    if top is None or metadata.processed:
        return output
    (raw,) = sample(kernels, logits[None], [SamplingMetadata.for_logprobs([output.token])], top)
    return raw.as_forced(output.token)


def of_states(states: Floats) -> list[TokenOutput]:
    """An output for each hidden state. One that is not finite is a failure."""
    return [TokenOutput(0, values=state) if np.isfinite(state).all() else TokenOutput(-1) for state in states]


def top_list(tokens: list[int], logprobs: list[float]) -> list[tuple[int, float]]:
    """The top tokens with their logprobs, leaving out those of probability zero."""
    pairs = list(zip(tokens, logprobs, strict=True))
    return pairs[: logprobs.index(-np.inf)] if pairs and logprobs[-1] == -np.inf else pairs


def _sample(
    kernels: native.Device, logits: Floats, sampling: Sequence[SamplingMetadata], top: int | None
) -> list[TokenOutput]:
    masks, processed = [row.allowed for row in sampling], [row.processed for row in sampling]
    columns = kernels.sample(logits, [row[:7] for row in sampling], min(top or 0, logits.shape[1]), masks, processed)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [TokenOutput(token, logprob, top_list(tokens, logprobs)) for token, logprob, tokens, logprobs in rows]


def _processed(logits: Floats, metadata: SamplingMetadata) -> tuple[Floats, bytes]:
    """The processor's result as finite scores and a mask, since the kernel takes an infinite logit for a failure."""
    assert metadata.processor
    penalised, seen, penalty = logits.copy(), logits[metadata.penalised], np.float32(metadata.repetition_penalty)
    penalised[metadata.penalised] = np.where(seen < 0, seen * penalty, seen / penalty)
    returned = metadata.processor(penalised)
    try:
        scores = np.asarray(returned, np.float32).reshape(logits.shape)
    except (TypeError, ValueError):
        raise RowError(f"a logit processor must return {len(logits)} numbers, one for each token") from None
    if not (scores < np.inf).all():
        raise RowError("a logit processor returned NaN or +inf; only -inf, which forbids a token, is allowed")
    allowed = scores > -np.inf
    if metadata.allowed:
        allowed &= np.frombuffer(metadata.allowed, np.uint8) > 0
    if not allowed.any():
        which = " that the constraint allows" if metadata.allowed else ""
        raise RowError(f"the logit processors forbid every token{which}")
    return scores.clip(-LARGEST_SCORE, LARGEST_SCORE), allowed.tobytes()
