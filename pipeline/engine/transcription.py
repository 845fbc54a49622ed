"""The request group of a speech model: one request detects a recording's language, and one transcribes each segment."""

from functools import cache

from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.params import GenerateParams, Prompt, TokenMasks
from pipeline.engine.request import Request
from pipeline.engine.request_group import RequestGroup, RequestOutput, SampleGroup
from pipeline.models.families.media import Transcription

# A recording may open with noise, so its language comes from the first segment this loud, against the loudest.
MIN_LOUDNESS = 0.25


@cache
def _mask(tokens: tuple[int, ...], vocabulary_size: int, allowed: bool) -> bytes:
    """Allow only these tokens, or all but these."""
    named = set(tokens)
    return bytes((token in named) == allowed for token in range(vocabulary_size))


class TranscriptionGroup(RequestGroup):
    """Its prompt is those of all the recording's segments joined, with one media item for each."""

    def __init__(self, rules: Transcription, vocabulary_size: int, prompt: Prompt, params: GenerateParams) -> None:
        super().__init__(prompt)
        self._rules, self._vocabulary_size, self._params, self._language = (
            rules,
            vocabulary_size,
            params,
            rules.language,
        )
        self._detection: SampleGroup | None = None
        self._segments: list[SampleGroup] = []

    def next_members(self, limit: int) -> list[SampleGroup]:
        rules, stop, items = self._rules, self._params.stop, [item for item, _ in self.prompt.media]
        if self._segments or (self._detection and self._detection.output.samples[0].error):
            return []
        if self._detection:
            (token,) = self._detection.output.samples[0].generated
            self._language, self.first = rules.languages[token], True  # first, while its audio is still cached
            self._segments = self._transcribe(rules.prompt_in(token))
        elif stop.end_tokens and all(item.is_silent for item in items):  # its transcript ends at once
            params = GenerateParams(*self._params[:3], masks=self._first_among(tuple(stop.end_tokens)))
            self._segments = [self._segment(0, rules.prompt, params)]
        elif self._language:
            self._segments = self._transcribe(rules.prompt)
        else:
            threshold = max(item.loudness for item in items) * MIN_LOUDNESS
            index = next(index for index, item in enumerate(items) if item.loudness >= threshold)
            params = GenerateParams(
                SamplingOptions(max_tokens=1), stop, masks=self._first_among(tuple(rules.languages))
            )
            self._detection = self._segment(index, rules.detection_prompt, params)
            return [self._detection]
        return self._segments

    def result(self) -> RequestOutput:
        detection, outputs = None, [segment.output for segment in self._segments]
        cached = sum(output.num_cached_tokens() for output in outputs)
        if self._detection and not outputs:  # it failed
            failed = self._detection.output
            return failed._replace(request_id=self.request_id, samples=failed.samples * self._params.sampling.n)
        if self._detection and not self._detection.output.is_duplicate:
            (detection,) = (
                self._detection.output.samples
            )  # a segment found its tokens cached, but this row paid for them
            cached = max(0, cached - detection.prompt_length + (detection.cached_tokens or 0))
        samples = [self._join(parts, detection) for parts in zip(*(output.samples for output in outputs), strict=True)]
        for sample in samples:
            sample.cached_tokens = cached if sample is samples[0] else sample.prompt_length
        return RequestOutput(self.request_id, samples, language=self._language)

    def _first_among(self, tokens: tuple[int, ...]) -> TokenMasks:
        return TokenMasks(_mask(tokens, self._vocabulary_size, True))

    def _transcribe(self, tokens: tuple[int, ...]) -> list[SampleGroup]:
        suppressed = self._rules.suppressed + self._rules.suppressed_first, self._rules.suppressed
        masks = TokenMasks(*(_mask(named, self._vocabulary_size, False) for named in suppressed))
        params = self._params._replace(masks=masks)
        return [
            self._segment(index, tokens, params._replace(noise_key=f"{params.noise_key}/{index}"))
            for index in range(len(self.prompt.media))
        ]

    def _segment(self, index: int, tokens: tuple[int, ...], params: GenerateParams) -> SampleGroup:
        """Generate from one segment's audio, followed by `tokens`."""
        item, ((start, length),) = self.prompt.media[index]
        prompt = Prompt(
            [*self.prompt.tokens[start : start + length], *tokens], [MediaPlaceholder(item, ((0, length),))]
        )
        return SampleGroup(prompt, params)

    def _join(self, parts: tuple[Request, ...], detection: Request | None) -> Request:
        """One sample of the whole recording, from that sample of each segment."""
        whole, opening = Request(self.prompt, self._params.sampling, self._params.stop), detection or parts[0]
        whole.queued_at, whole.admitted_at = opening.queued_at, opening.admitted_at
        whole.first_token_at, whole.finished_at = parts[0].first_token_at, max(part.finished_at or 0 for part in parts)
        whole.finish_reason = "stop"
        for part in parts:
            ended = part.finish_reason == "stop" and part.tokens[-1] in whole.stop.end_tokens
            whole.outputs += part.outputs[:-1] if ended and part is not parts[-1] else part.outputs
            if part.finish_reason != "stop":
                whole.finish_reason, whole.error = part.finish_reason, part.error
            if not ended and part.finish_reason not in ("length", "repetition"):  # an error, or a stop string
                break
        whole.tokens += [output.token for output in whole.outputs]
        return whole
