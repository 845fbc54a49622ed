"""The engine loop, with one door for prompts and one for asking their continuation."""

import time
from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, Protocol

from pipeline.engine.choices import Choices
from pipeline.engine.choices import trie_tokens as trie_tokens
from pipeline.engine.request import Ending, Masks, Prompt, Request
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.steering import UNSTEERED, Steering
from pipeline.options import SamplingOptions
from pipeline.step import Outcome, Placed, Step

# Duplicates never join the queue, so a dataset of them would otherwise be read to its end before any step.
MOST_BORROWERS = 2**14


class Model(Protocol):
    def run(self, step: Step) -> Outcome: ...


@dataclass(frozen=True)
class Answer:
    handle: int
    samples: list[Request]
    borrowed: bool  # from an identical row
    language: str | None = None  # of speech
    values: Sequence[float] | None = None  # of `choose`, `score` and `embed`
    picked: int | None = None  # of `walk`


@dataclass
class _Generation:
    handles: list[int]
    samples: list[Request]
    identity: Hashable | None
    unfinished: int = field(init=False)

    def __post_init__(self) -> None:
        self.unfinished = len(self.samples)


class Engine:
    def __init__(self, model: Model, scheduler: Scheduler, runs_ahead: bool = False) -> None:
        """With `runs_ahead`, each step is planned and handed over while the one before it is running."""
        self.model = model
        self.scheduler = scheduler
        self.steps = 0
        self.prefill_tokens = 0
        self.prefill_seconds = 0.0  # a mixed step's time is divided by tokens
        self.chosen_tokens = 0
        self._runs_ahead = runs_ahead
        self._in_flight: deque[Outcome] = deque()
        self._handles = count()
        self._borrowers = 0
        self._prompts: dict[int, Prompt] = {}
        self._generations: dict[Request, _Generation] = {}
        self._greedy: dict[Hashable, _Generation] = {}

    @property
    def busy(self) -> bool:
        return bool(self._generations or self._in_flight)

    @property
    def wants_rows(self) -> bool:
        """Whether the next step could run short of work, and there is room for more rows."""
        return len(self.scheduler.waiting) < self.scheduler.options.max_running and self._borrowers < MOST_BORROWERS

    def submit(self, tokens: Sequence[int], media: Sequence[Placed] = ()) -> int:
        """Take a prompt, and return its handle. It is computed once something is asked of it."""
        if not tokens:
            raise ValueError("a prompt needs at least one token")
        handle = next(self._handles)
        self._prompts[handle] = Prompt(tuple(tokens), tuple(media))
        return handle

    def generate(
        self,
        handle: int,
        sampling: SamplingOptions,
        ending: Ending,
        noise_key: str = "",
        steering: Steering = UNSTEERED,
        first: bool = False,
    ) -> None:
        """Ask for `sampling.n` continuations. A later `step` returns them together."""
        self._enqueue(handle, self._prompts.pop(handle), sampling, ending, noise_key, Masks(), first)

    def choose(self, handle: int, choices: Choices, first: bool = False) -> None:
        raise NotImplementedError

    def walk(self, handle: int, choices: Choices, first: bool = False) -> None:
        raise NotImplementedError

    def score(self, handle: int, first: bool = False) -> None:
        raise NotImplementedError

    def embed(self, handle: int, pooling: Literal["last", "mean"], first: bool = False) -> None:
        raise NotImplementedError

    def drop(self, handle: int) -> None:
        """Forget a prompt of which nothing will be asked."""
        del self._prompts[handle]

    def step(self) -> list[Answer]:
        step = self.scheduler.schedule()
        start = time.perf_counter()
        if step.tokens:
            self._in_flight.append(self.model.run(step))
            self.steps += 1
            self.prefill_tokens += step.prompt_tokens
        if len(self._in_flight) > (1 if self._runs_ahead and step.tokens else 0):
            choices = self._in_flight.popleft()()
            self.chosen_tokens += len(choices)
            self.scheduler.update(choices)
        self.prefill_seconds += (time.perf_counter() - start) * step.prompt_tokens / max(len(step.tokens), 1)

        answers = []
        for request in self.scheduler.take_finished():
            generation = self._generations.pop(request)
            generation.unfinished -= 1
            if not generation.unfinished:
                self._greedy.pop(generation.identity, None)
                self._borrowers -= len(generation.handles) - 1
                answers += [Answer(handle, generation.samples, i > 0) for i, handle in enumerate(generation.handles)]
        return answers

    def _enqueue(
        self,
        handle: int,
        prompt: Prompt,
        sampling: SamplingOptions,
        ending: Ending,
        noise_key: str,
        masks: Masks,
        first: bool,
    ) -> None:
        mergeable = self.scheduler.options.merge_duplicates and not sampling.temperature
        items = tuple((item.key, runs) for item, runs in prompt.media)
        identity = (prompt.tokens, items, sampling, ending, masks) if mergeable else None
        if identity in self._greedy:
            self._greedy[identity].handles.append(handle)
            self._borrowers += 1
            return
        embedder = self.scheduler.embedder
        axes = embedder.axes(len(prompt.tokens), prompt.media) if embedder and items else None
        samples = [
            Request(prompt, sampling, ending, f"{noise_key}/{index}", masks, axes) for index in range(sampling.n)
        ]
        samples[0].forks = samples[1:]
        generation = _Generation([handle], samples, identity)
        self._generations.update(dict.fromkeys(samples, generation))
        if mergeable:
            self._greedy[identity] = generation
        self.scheduler.add(samples[0], first)
