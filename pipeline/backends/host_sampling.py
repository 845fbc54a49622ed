"""Samples from logits in the host's memory, with the native kernel. A GPU sends here only rows with a processor."""

import numpy as np
import prefold_native as native
from numpy.typing import NDArray

from pipeline.backends.draws import Draws
from pipeline.core.masks import packed, unpacked
from pipeline.core.step import SamplingMetadata, TokenOutput
from pipeline.errors import RowError

Floats = NDArray[np.float32]

LARGEST_SCORE = 1e37  # the kernel gives forbidden tokens a finite score, which must stay the lowest


def sample(kernels: native.Device, logits: Floats, draws: Draws, top: int | None) -> list[TokenOutput]:
    outputs = _sample(kernels, logits, draws, top)
    for row, (metadata, output) in enumerate(zip(draws.rows, outputs, strict=True)):
        if metadata.logprob_tokens and output.token >= 0:
            # The output is the argmax, so this is the kernel's own arithmetic: a token has one logprob, sampled or not.
            values = logits[row].take(metadata.logprob_tokens) - logits[row, output.token] + np.float32(output.logprob)
            outputs[row] = output._replace(values=values.tolist())
        elif (metadata.processor or metadata.biases) and output.token >= 0:
            outputs[row] = process(kernels, logits[row], draws.part(row, 1), top)
    return outputs


def process(kernels: native.Device, logits: Floats, draw: Draws, top: int | None) -> TokenOutput:
    """Sample from one row of finite logits, after running its logit processor and adding its biases."""
    (metadata,) = draw.rows
    try:
        scores, allowed = _processed(logits, metadata, draw.mask(0))
    except RowError as error:
        return TokenOutput(-1, error=str(error))
    plain, masks = metadata._replace(repetition_penalty=1, penalised=()), np.frombuffer(allowed, np.int32)[None]
    (output,) = _sample(kernels, scores[None], Draws([plain], draw.uniforms, masks), top)
    if top is None or metadata.processed:
        return output
    (raw,) = sample(kernels, logits[None], Draws([SamplingMetadata.for_logprobs([output.token])], draw.uniforms), top)
    return raw.as_forced(output.token)


def of_states(states: Floats) -> list[TokenOutput]:
    """An output for each hidden state. One that is not finite is a failure."""
    return [TokenOutput(0, values=state) if np.isfinite(state).all() else TokenOutput(-1) for state in states]


def top_list(tokens: list[int], logprobs: list[float]) -> list[tuple[int, float]]:
    """The top tokens with their logprobs, leaving out those of probability zero."""
    pairs = list(zip(tokens, logprobs, strict=True))
    return pairs[: logprobs.index(-np.inf)] if pairs and logprobs[-1] == -np.inf else pairs


def _sample(kernels: native.Device, logits: Floats, draws: Draws, top: int | None) -> list[TokenOutput]:
    masks, processed = [*map(draws.mask, range(len(logits)))], [row.processed for row in draws.rows]
    noise = zip(draws.rows, draws.uniforms.tolist(), strict=True)
    settings = [(*row[:5], uniform, row.penalised) for row, uniform in noise]
    columns = kernels.sample(logits, settings, min(top or 0, logits.shape[1]), masks, processed)
    rows = zip(*(column.tolist() for column in columns), strict=True)
    return [TokenOutput(token, logprob, top_list(tokens, logprobs)) for token, logprob, tokens, logprobs in rows]


def _processed(logits: Floats, metadata: SamplingMetadata, mask: bytes) -> tuple[Floats, bytes]:
    """Finite scores and a mask, since the kernel takes an infinite logit for a failure."""
    scores, tokens, penalty = logits.copy(), list(metadata.penalised), np.float32(metadata.repetition_penalty)
    scores[tokens] = np.where(logits[tokens] < 0, logits[tokens] * penalty, logits[tokens] / penalty)
    if metadata.processor:
        scores = _checked(metadata.processor(scores), len(logits))
    if metadata.biases:
        np.add.at(scores, np.array(metadata.biases.tokens), np.array(metadata.biases.values))
    allowed = (scores > -np.inf) & unpacked(mask, len(logits))
    if not allowed.any():
        which = " that the constraint allows" if mask else ""
        raise RowError(f"the logit processors forbid every token{which}")
    return scores.clip(-LARGEST_SCORE, LARGEST_SCORE), packed(allowed)


def _checked(returned: object, count: int) -> Floats:
    """A copy of what a processor returned."""
    try:
        scores = np.asarray(returned, np.float32).reshape(count).copy()
    except (TypeError, ValueError):
        raise RowError(f"a logit processor must return {count} numbers, one for each token") from None
    if not (scores < np.inf).all():
        raise RowError("a logit processor returned NaN or +inf; only -inf, which forbids a token, is allowed")
    return scores
