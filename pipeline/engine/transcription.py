"""The request group of a speech model: one request detects a recording's language, and one transcribes each stretch."""

from copy import copy
from dataclasses import dataclass, replace
from functools import cache, partial
from math import log

from pipeline.core.masks import packed
from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.constraints import Constraints
from pipeline.engine.params import GenerateParams, Prompt, TokenMasks
from pipeline.engine.request import Request
from pipeline.engine.request_group import MakeSampleGroup, RequestGroup, RequestOutput, Rounds
from pipeline.engine.timestamps import Segment, TimestampRules, fit_to_sounds, read_segments
from pipeline.models.families.media import Transcription

# A recording may open with noise, so its language comes from the first stretch this loud, against the loudest.
MIN_LOUDNESS = 0.25
# Cutting at silences leaves a cough or a knock in a stretch of its own, for which the model would invent words. So a
# stretch with no more sound than this is left out if the model finds it this likely that it is not speech.
BRIEF_SECONDS, NO_SPEECH_LOGPROB = 5, log(0.6)


@cache
def _mask(tokens: tuple[int, ...], vocabulary_size: int, allowed: bool) -> bytes:
    """Allow only these tokens, or all but these."""
    named = set(tokens)
    return packed((token in named) == allowed for token in range(vocabulary_size))


@dataclass
class Transcriber:
    rules: Transcription
    vocabulary_size: int

    def transcribe(self, prompt: Prompt, params: GenerateParams, sample_group: MakeSampleGroup) -> Rounds:
        """`prompt` is those of all the recording's stretches joined, with one media item for each."""
        rules, items, end_tokens = self.rules, [item for item, _ in prompt.media], tuple(params.stop.end_tokens)
        is_silent = end_tokens and all(item.is_silent for item in items)
        language, tokens, detection = rules.language, rules.prompt, None
        if not language and not is_silent:
            threshold = max(item.loudness for item in items) * MIN_LOUDNESS
            loud = [index for index, item in enumerate(items) if item.loudness >= threshold]
            if rules.timestamps:  # a stretch between two silences may be a single word
                loud.sort(key=lambda index: items[index].samples[0] - items[index].samples[1])
            masks = TokenMasks(_mask(tuple(rules.languages), self.vocabulary_size, True))
            one_token = GenerateParams(SamplingOptions(max_tokens=1), params.stop, masks=masks)
            group = sample_group(_stretch(prompt, loud[0], rules.detection_prompt), one_token)
            yield [group]
            (request,) = group.output.samples
            if request.error:
                return group.output._replace(samples=[request] * params.sampling.n)
            (token,) = request.generated
            language, tokens = rules.languages[token], rules.prompt_in(token)
            detection = None if group.output.is_duplicate else request

        if is_silent:
            stretch_params = [self._ending_at_once(params)]
        else:
            suppressed = rules.suppressed + rules.suppressed_first, rules.suppressed
            masks = TokenMasks(*(_mask(named, self.vocabulary_size, False) for named in suppressed))
            noise_keys = (f"{params.noise_key}/{index}" for index in range(len(items)))
            stretch_params = [params._replace(noise_key=noise_key, masks=masks) for noise_key in noise_keys]
        make_group = partial(self._timed_group, sample_group) if rules.timestamps and not is_silent else sample_group
        stretches = [make_group(_stretch(prompt, index, tokens), own) for index, own in enumerate(stretch_params)]
        yield stretches

        cached = sum(stretch.output.num_cached_tokens() for stretch in stretches)
        if detection:  # a stretch found its tokens cached, but this row paid for them
            cached = max(0, cached - detection.prompt_length + (detection.cached_tokens or 0))
        by_sample = zip(*(stretch.output.samples for stretch in stretches), strict=True)
        samples = [_join(prompt, params, parts, detection) for parts in by_sample]
        samples[0].cached_tokens = cached
        segments: list[list[Segment]] = [[] for _ in samples]
        for stretch in stretches:
            for whole, part in zip(segments, stretch.output.segments, strict=False):
                whole += part
        return RequestOutput(samples, language=language, segments=segments)

    def _ending_at_once(self, params: GenerateParams) -> GenerateParams:
        masks = TokenMasks(_mask(tuple(params.stop.end_tokens), self.vocabulary_size, True))
        return GenerateParams(params.sampling, params.stop, params.noise_key, masks=masks)

    def _timed_group(self, sample_group: MakeSampleGroup, prompt: Prompt, params: GenerateParams) -> RequestGroup:
        return RequestGroup(self._timed_stretch(sample_group, prompt, params))

    def _timed_stretch(self, sample_group: MakeSampleGroup, prompt: Prompt, params: GenerateParams) -> Rounds:
        """One stretch, with timestamps. A sample that ends before the sound does goes on with what is left of it."""
        timestamps, ((item, runs),) = self.rules.timestamps, prompt.media
        assert timestamps
        rules = TimestampRules(timestamps, len(prompt.tokens), self.rules.suppressed)
        params = params._replace(constraints=Constraints(processor=rules))
        first = RequestGroup(self._pass(sample_group, prompt, params))
        yield [first]

        passes: list[list[Request]] = [[] for _ in first.output.samples]
        segments: list[list[Segment]] = [[] for _ in passes]
        finished = dict(enumerate(first.output.samples))
        while finished:
            groups = {}
            for sample, request in finished.items():
                heard = request.prompt.media[0].item
                reading = read_segments(request.generated, heard, timestamps, request.finish_reason == "stop")
                segments[sample] += reading.segments
                passes[sample].append(_shortened(request, reading.num_tokens) if reading.rest else request)
                if reading.rest:
                    rest = Prompt(prompt.tokens, [MediaPlaceholder(replace(item, samples=reading.rest), runs)])
                    noise_key = f"{params.noise_key}/{sample}/{len(passes[sample])}"
                    one = params._replace(sampling=replace(params.sampling, n=1), noise_key=noise_key)
                    groups[sample] = RequestGroup(self._pass(sample_group, rest, one))
            if groups:
                yield list(groups.values())
            finished = {sample: group.output.samples[0] for sample, group in groups.items()}

        samples = [_join(prompt, params, tuple(parts), None) for parts in passes]
        samples[0].cached_tokens = first.output.parts[0].num_cached_tokens()
        return RequestOutput(samples, segments=[fit_to_sounds(own, item.sounds, timestamps.rate) for own in segments])

    def _pass(self, sample_group: MakeSampleGroup, prompt: Prompt, params: GenerateParams) -> Rounds:
        """Transcribe some audio, unless it is a brief noise. The first of the output's `parts` computed the audio."""
        timestamps, item, parts = self.rules.timestamps, prompt.media[0].item, []
        assert timestamps
        sound = sum(max(end - max(start, item.samples[0]), 0) for start, end in item.sounds)
        if timestamps.no_speech and sound <= BRIEF_SECONDS * timestamps.rate:
            masks = TokenMasks(_mask((timestamps.no_speech,), self.vocabulary_size, True))
            one_token = GenerateParams(SamplingOptions(max_tokens=1, logprobs=0), params.stop, masks=masks)
            question = sample_group(_stretch(prompt, 0, self.rules.detection_prompt), one_token)
            yield [question]
            parts.append(question.output)
            if any((answer.logprob or 0) > NO_SPEECH_LOGPROB for answer in question.output.samples[0].outputs):
                params = self._ending_at_once(params)
        group = sample_group(prompt, params)
        yield [group]
        return group.output._replace(parts=[*parts, group.output])


def _shortened(request: Request, length: int) -> Request:
    """A copy with only this many of its outputs before the last. Duplicate rows share the request itself."""
    shortened, generated = copy(request), request.generated
    shortened.tokens = request.tokens[: len(request.tokens) - len(generated)] + generated[:length] + generated[-1:]
    shortened.outputs = request.outputs[:length] + request.outputs[-1:]
    return shortened


def _stretch(prompt: Prompt, index: int, tokens: tuple[int, ...]) -> Prompt:
    """One stretch's audio, followed by `tokens`."""
    item, ((start, length),) = prompt.media[index]
    return Prompt([*prompt.tokens[start : start + length], *tokens], [MediaPlaceholder(item, ((0, length),))])


def _join(prompt: Prompt, params: GenerateParams, parts: tuple[Request, ...], detection: Request | None) -> Request:
    """One sample of the whole recording, from that sample of each stretch; or of a stretch, from its passes."""
    whole = Request(prompt, params.sampling, params.stop, cached_tokens=len(prompt.tokens), finish_reason="stop")
    opening = detection or parts[0]
    whole.queued_at, whole.admitted_at = opening.queued_at, opening.admitted_at
    whole.first_token_at, whole.finished_at = parts[0].first_token_at, max(part.finished_at or 0 for part in parts)
    for part in parts:
        ended = part.finish_reason == "stop" and part.tokens[-1] in whole.stop.end_tokens
        kept = slice(-1 if ended and part is not parts[-1] else None)
        whole.tokens += part.generated[kept]
        whole.outputs += part.outputs[kept]
        if part.finish_reason != "stop":
            whole.finish_reason, whole.error = part.finish_reason, part.error
        if not ended and part.finish_reason not in ("length", "repetition"):  # an error, or a stop string
            break
    return whole
