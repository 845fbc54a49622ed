"""The engine for a speech model. A row is a request for its language, and then one for each stretch of its sound."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from pipeline.core.options import SamplingOptions
from pipeline.core.step import MediaPlaceholder
from pipeline.engine.constraints import UNCONSTRAINED, Constraints
from pipeline.engine.engine import Answer, Engine, Model
from pipeline.engine.params import TokenMasks
from pipeline.engine.request import Prompt, Request, StopConditions
from pipeline.engine.scheduler import Scheduler
from pipeline.models.families.family import Speech

# A recording may open with noise, so its language comes from the first stretch this loud, against the loudest.
QUIET = 0.25


@dataclass
class _Row:
    handle: int
    prompt: Prompt  # those of all its stretches, joined
    sampling: SamplingOptions
    ending: StopConditions
    noise_key: str
    constraints: Constraints
    language: str | None
    detection: Request | None = None
    stretches: dict[int, Answer] = field(default_factory=dict)


class Transcriber(Engine):
    def __init__(
        self, model: Model, scheduler: Scheduler, overlap_scheduling: bool, speech: Speech, vocabulary: int
    ) -> None:
        super().__init__(model, scheduler, overlap_scheduling)
        self._speech = speech
        self._rows: dict[int, tuple[_Row, int | None]] = {}  # by a request's handle: its row, and its stretch

        def mask(tokens: Iterable[int], allowed: bool) -> bytes:
            named = set(tokens)
            return bytes((token in named) == allowed for token in range(vocabulary))

        self._words = TokenMasks(mask(speech.never + speech.never_first, False), mask(speech.never, False))
        self._languages = TokenMasks(mask(speech.languages, True))
        self._only = cache(lambda tokens: TokenMasks(mask(tokens, True)))

    def generate(
        self,
        handle: int,
        sampling: SamplingOptions,
        ending: StopConditions,
        noise_key: str = "",
        constraints: Constraints = UNCONSTRAINED,
        first: bool = False,
    ) -> None:
        row = _Row(handle, self._prompts.pop(handle), sampling, ending, noise_key, constraints, self._speech.language)
        if ending.end_tokens and all(item.is_silent for item, _ in row.prompt.media):  # its transcript ends at once
            prompt, masks = _stretch(row, 0, self._speech.prompt), self._only(ending.end_tokens)
            self._generate(self._handle(row, 0), prompt, sampling, ending, noise_key, masks, UNCONSTRAINED, first)
        elif row.language:
            self._transcribe(row, self._speech.prompt, first)
        else:
            levels = [item.loudness for item, _ in row.prompt.media]
            heard = next(index for index, level in enumerate(levels) if level >= max(levels) * QUIET)
            prompt, greedy = _stretch(row, heard, self._speech.prompt[:1]), SamplingOptions(max_tokens=1)
            self._generate(self._handle(row, None), prompt, greedy, ending, "", self._languages, UNCONSTRAINED, first)

    def _step(self) -> list[Answer]:
        answers = []
        for answer in super()._step():
            row, stretch = self._rows.pop(answer.handle)
            if stretch is not None:
                row.stretches[stretch] = answer
                if len(row.stretches) == len(row.prompt.media):
                    answers.append(_joined(row))
            elif (detection := answer.samples[0]).error:
                answers.append(Answer(row.handle, [detection] * row.sampling.n, answer.borrowed))
            else:
                (token,), (start, _, *rest) = detection.generated, self._speech.prompt
                row.detection, row.language = None if answer.borrowed else detection, self._speech.languages[token]
                self._transcribe(row, (start, token, *rest), first=True)  # while its sound is still in the cache
        return answers

    def _transcribe(self, row: _Row, tokens: tuple[int, ...], first: bool) -> None:
        stretches = range(len(row.prompt.media))
        for index in reversed(stretches) if first else stretches:
            handle, prompt = self._handle(row, index), _stretch(row, index, tokens)
            noise_key = f"{row.noise_key}/{index}"
            self._generate(handle, prompt, row.sampling, row.ending, noise_key, self._words, row.constraints, first)

    def _handle(self, row: _Row, stretch: int | None) -> int:
        handle = next(self._handles)
        self._rows[handle] = row, stretch
        return handle


def _stretch(row: _Row, index: int, tokens: tuple[int, ...]) -> Prompt:
    item, ((start, length),) = row.prompt.media[index]
    return Prompt((*row.prompt.tokens[start : start + length], *tokens), (MediaPlaceholder(item, ((0, length),)),))


def _joined(row: _Row) -> Answer:
    answers = [row.stretches[index] for index in sorted(row.stretches)]
    cached = sum(
        each.samples[0].prompt_length if each.borrowed else each.samples[0].cached_tokens or 0 for each in answers
    )
    if row.detection:  # what it computed was not reused, though a stretch found it
        cached = max(0, cached - row.detection.prompt_length + (row.detection.cached_tokens or 0))
    samples = [_join(row, parts) for parts in zip(*(each.samples for each in answers), strict=True)]
    for sample in samples:
        sample.cached_tokens = cached if sample is samples[0] else sample.prompt_length
    return Answer(row.handle, samples, is_duplicate=False, language=row.language)


def _join(row: _Row, parts: tuple[Request, ...]) -> Request:
    whole, opening = Request(row.prompt, row.sampling, row.ending), row.detection or parts[0]
    whole.queued_at, whole.admitted_at, whole.first_token_at = (
        opening.queued_at,
        opening.admitted_at,
        parts[0].first_token_at,
    )
    whole.finished_at, whole.finish_reason = max(part.finished_at or 0 for part in parts), "stop"
    for part in parts:
        ended = part.finish_reason == "stop" and part.tokens[-1] in row.ending.end_tokens
        whole.choices += part.choices[:-1] if ended and part is not parts[-1] else part.choices
        if part.finish_reason != "stop":
            whole.finish_reason, whole.error = part.finish_reason, part.error
        if not ended and part.finish_reason not in ("length", "repetition"):  # an error, or a stop string
            break
    whole.tokens += [choice.token for choice in whole.choices]
    return whole
