from collections.abc import Callable, Sequence

from pipeline.core.options import SamplingOptions
from pipeline.engine.engine import Engine
from pipeline.engine.request import Request, StopConditions


class ModelDrafter:
    """A small model in an engine of its own. Its cache has each row so far, so it computes only what is new."""

    def __init__(self, engine: Engine, context_length: int, vocabulary_size: int, close: Callable[[], None]) -> None:
        """`vocabulary_size` is of the tokens that both models have."""
        self.close = close
        self._engine, self._ending, self._vocabulary_size = engine, StopConditions(context_length), vocabulary_size

    def guess(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        engine, places = self._engine, {}
        for at, (request, count) in enumerate(zip(requests, counts, strict=True)):
            fits = len(request.tokens) < self._ending.context_length and max(request.tokens) < self._vocabulary_size
            if fits and not request.prompt.media:
                places[handle := engine.submit(request.tokens)] = at
                engine.generate(handle, SamplingOptions(max_tokens=count), self._ending)
        guesses: list[list[int]] = [[] for _ in requests]
        while engine.busy:
            for answer in engine.step():
                if max(tokens := answer.samples[0].generated, default=0) < self._vocabulary_size:
                    guesses[places[answer.handle]] = tokens
        return guesses
