"""The sources of draft tokens: n-gram lookup in the request itself, and a small draft model."""

from collections.abc import Callable, Sequence

from pipeline.core.options import SamplingOptions
from pipeline.engine.engine import Engine
from pipeline.engine.params import GenerateParams, Prompt, StopConditions
from pipeline.engine.request import Request

NGRAM_LENGTHS = (8, 4, 2)


class NgramDrafter:
    """Drafts what followed the last time that the request's final tokens appeared in it."""

    def draft(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        return [_continuation(request.tokens, count) for request, count in zip(requests, counts, strict=True)]

    def close(self) -> None:
        pass


def _continuation(tokens: list[int], count: int) -> list[int]:
    text = "".join(map(chr, tokens))  # a string, because that is searched in C
    for length in NGRAM_LENGTHS:
        if (at := text.rfind(text[-length:], 0, -1)) >= 0:
            return tokens[at + length : at + length + count]
    return []


class ModelDrafter:
    """A small model in an engine of its own. Its prefix cache has each request so far, so it computes only the rest."""

    def __init__(self, engine: Engine, context_length: int, vocabulary_size: int, close: Callable[[], None]) -> None:
        """`vocabulary_size` counts the tokens that both models have."""
        self.close = close
        self._engine, self._stop, self._vocabulary_size = engine, StopConditions(context_length), vocabulary_size

    def draft(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        engine, indexes = self._engine, {}
        for index, (request, count) in enumerate(zip(requests, counts, strict=True)):
            fits = len(request.tokens) < self._stop.context_length and max(request.tokens) < self._vocabulary_size
            if fits and not request.prompt.media:
                params = GenerateParams(SamplingOptions(max_tokens=count), self._stop)
                prompt = Prompt(request.tokens)
                prompt.is_continued = True
                indexes[engine.add_request(prompt, params)] = index
        drafts: list[list[int]] = [[] for _ in requests]
        while engine.busy:
            for output in engine.step():
                if max(tokens := output.samples[0].generated, default=0) < self._vocabulary_size:
                    drafts[indexes[output.request_id]] = tokens
        return drafts
