"""From logits and hidden states in the host's memory to choices. A GPU sends here only the rows with a processor."""

from collections.abc import Sequence

import numpy as np
import prefold_native as native
from numpy.typing import NDArray

from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.errors import RowError

Floats = NDArray[np.float32]

LARGEST_SCORE = 1e37  # the kernel gives forbidden tokens a finite score, which must stay the lowest


def sample(
    kernels: native.Device, logits: Floats, draws: Sequence[SamplingMetadata], top: int | None
) -> list[TokenOutput]:
    choices = _sample(kernels, logits, draws, top)
    for row, (draw, choice) in enumerate(zip(draws, choices, strict=True)):
        if draw.logprob_tokens and choice.token >= 0:
            # The kernel's own arithmetic, since the choice is the peak: a token has one logprob, drawn or read.
            values = logits[row].take(draw.logprob_tokens) - logits[row, choice.token] + np.float32(choice.logprob)
            choices[row] = choice._replace(values=values.tolist())
        elif draw.processor and choice.token >= 0:
            choices[row] = process(kernels, logits[row], draw, top)
    return choices


def process(kernels: native.Device, logits: Floats, draw: SamplingMetadata, top: int | None) -> TokenOutput:
    """Choose from one row of finite logits, by way of the draw's processor."""
    try:
        scores, allowed = _processed(logits, draw)
    except RowError as error:
        return TokenOutput(-1, error=str(error))
    masked = draw._replace(repetition_penalty=1, penalised=[], allowed=allowed)
    (choice,) = _sample(kernels, scores[None], [masked], top)
    if top is None or draw.processed:
        return choice
    return sample(kernels, logits[None], [SamplingMetadata.for_logprobs([choice.token])], top)[0].as_forced(
        choice.token
    )


def of_states(states: Floats) -> list[TokenOutput]:
    return [TokenOutput(0, values=state) if np.isfinite(state).all() else TokenOutput(-1) for state in states]


def top_list(tokens: list[int], logprobs: list[float]) -> list[tuple[int, float]]:
    """Without the tokens that have no mass."""
    pairs = list(zip(tokens, logprobs, strict=True))
    return pairs[: logprobs.index(-np.inf)] if pairs and logprobs[-1] == -np.inf else pairs


def _sample(
    kernels: native.Device, logits: Floats, draws: Sequence[SamplingMetadata], top: int | None
) -> list[TokenOutput]:
    masks, processed = [draw.allowed for draw in draws], [draw.processed for draw in draws]
    columns = kernels.sample(logits, [draw[:7] for draw in draws], min(top or 0, logits.shape[1]), masks, processed)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [TokenOutput(token, logprob, top_list(tokens, logprobs)) for token, logprob, tokens, logprobs in rows]


def _processed(logits: Floats, draw: SamplingMetadata) -> tuple[Floats, bytes]:
    """Finite scores and a mask, since the kernel takes an infinite logit for a failure."""
    assert draw.processor
    penalised, seen, penalty = logits.copy(), logits[draw.penalised], np.float32(draw.repetition_penalty)
    penalised[draw.penalised] = np.where(seen < 0, seen * penalty, seen / penalty)
    returned = draw.processor(penalised)
    try:
        scores = np.asarray(returned, np.float32).reshape(logits.shape)
    except (TypeError, ValueError):
        raise RowError(f"a logit processor must return {len(logits)} numbers, one for each token") from None
    if not (scores < np.inf).all():
        raise RowError("a logit processor returned NaN or +inf; only -inf, which forbids a token, is allowed")
    allowed = scores > -np.inf
    if draw.allowed:
        allowed &= np.frombuffer(draw.allowed, np.uint8) > 0
    if not allowed.any():
        raise RowError(f"the logit processors forbid every token{' that the constraint allows' * bool(draw.allowed)}")
    return scores.clip(-LARGEST_SCORE, LARGEST_SCORE), allowed.tobytes()
