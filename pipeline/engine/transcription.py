"""The request group of a speech model: one request detects a recording's language, and one transcribes each segment."""

from dataclasses import dataclass
from functools import cache

from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.params import GenerateParams, Prompt, TokenMasks
from pipeline.engine.request import Request
from pipeline.engine.request_group import MakeSampleGroup, RequestOutput, Rounds
from pipeline.models.families.media import Transcription

# A recording may open with noise, so its language comes from the first segment this loud, against the loudest.
MIN_LOUDNESS = 0.25


@cache
def _mask(tokens: tuple[int, ...], vocabulary_size: int, allowed: bool) -> bytes:
    """Allow only these tokens, or all but these."""
    named = set(tokens)
    return bytes((token in named) == allowed for token in range(vocabulary_size))


@dataclass
class Transcriber:
    rules: Transcription
    vocabulary_size: int

    def transcribe(self, prompt: Prompt, params: GenerateParams, sample_group: MakeSampleGroup) -> Rounds:
        """`prompt` is those of all the recording's segments joined, with one media item for each."""
        rules, items, end_tokens = self.rules, [item for item, _ in prompt.media], tuple(params.stop.end_tokens)
        is_silent = end_tokens and all(item.is_silent for item in items)
        language, tokens, detection = rules.language, rules.prompt, None
        if not language and not is_silent:
            threshold = max(item.loudness for item in items) * MIN_LOUDNESS
            loud = next(index for index, item in enumerate(items) if item.loudness >= threshold)
            masks = TokenMasks(_mask(tuple(rules.languages), self.vocabulary_size, True))
            one_token = GenerateParams(SamplingOptions(max_tokens=1), params.stop, masks=masks)
            group = sample_group(_segment(prompt, loud, rules.detection_prompt), one_token)
            yield [group]
            (request,) = group.output.samples
            if request.error:
                return group.output._replace(samples=[request] * params.sampling.n)
            (token,) = request.generated
            language, tokens = rules.languages[token], rules.prompt_in(token)
            detection = None if group.output.is_duplicate else request

        if is_silent:  # its transcript ends at once
            masks = TokenMasks(_mask(end_tokens, self.vocabulary_size, True))
            segment_params = [GenerateParams(params.sampling, params.stop, params.noise_key, masks=masks)]
        else:
            suppressed = rules.suppressed + rules.suppressed_first, rules.suppressed
            masks = TokenMasks(*(_mask(named, self.vocabulary_size, False) for named in suppressed))
            noise_keys = (f"{params.noise_key}/{index}" for index in range(len(items)))
            segment_params = [params._replace(noise_key=noise_key, masks=masks) for noise_key in noise_keys]
        segments = [sample_group(_segment(prompt, index, tokens), own) for index, own in enumerate(segment_params)]
        yield segments

        cached = sum(segment.output.num_cached_tokens() for segment in segments)
        if detection:  # a segment found its tokens cached, but this row paid for them
            cached = max(0, cached - detection.prompt_length + (detection.cached_tokens or 0))
        by_sample = zip(*(segment.output.samples for segment in segments), strict=True)
        samples = [_join(prompt, params, parts, detection) for parts in by_sample]
        samples[0].cached_tokens = cached
        return RequestOutput(samples, language=language)


def _segment(prompt: Prompt, index: int, tokens: tuple[int, ...]) -> Prompt:
    """One segment's audio, followed by `tokens`."""
    item, ((start, length),) = prompt.media[index]
    return Prompt([*prompt.tokens[start : start + length], *tokens], [MediaPlaceholder(item, ((0, length),))])


def _join(prompt: Prompt, params: GenerateParams, parts: tuple[Request, ...], detection: Request | None) -> Request:
    """One sample of the whole recording, from that sample of each segment."""
    whole = Request(prompt, params.sampling, params.stop, cached_tokens=len(prompt.tokens), finish_reason="stop")
    opening = detection or parts[0]
    whole.queued_at, whole.admitted_at = opening.queued_at, opening.admitted_at
    whole.first_token_at, whole.finished_at = parts[0].first_token_at, max(part.finished_at or 0 for part in parts)
    for part in parts:
        ended = part.finish_reason == "stop" and part.tokens[-1] in whole.stop.end_tokens
        whole.outputs += part.outputs[:-1] if ended and part is not parts[-1] else part.outputs
        if part.finish_reason != "stop":
            whole.finish_reason, whole.error = part.finish_reason, part.error
        if not ended and part.finish_reason not in ("length", "repetition"):  # an error, or a stop string
            break
    whole.tokens += [output.token for output in whole.outputs]
    return whole
