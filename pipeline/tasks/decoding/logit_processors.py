"""The user's logit processors, in transformers' convention: (input_ids [1, T], scores [1, V]) -> scores."""

import inspect
import json
import pkgutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import xxhash

from pipeline.engine.constraints import Processor
from pipeline.errors import Refusal, RowError, first_line


class ProcessorFactory:
    """One entry of `sampling.processors`. Calling it makes a processor for one sample, since a class may keep state."""

    def __init__(self, entry: str) -> None:
        try:
            self._entry, self._name = entry, json.loads(entry)["_target_"]
        except (ValueError, LookupError, TypeError):
            raise Refusal(f"sampling.processors has {entry}. Each entry needs a _target_.") from None
        try:
            self.target = pkgutil.resolve_name(self._name)
            inspect.signature(self._make()).bind("input_ids", "scores")
        except Exception as error:  # a user's module or class may raise anything
            raise Refusal(f"sampling.processors cannot use {self._name}: {_describe(error)}") from None

    def __call__(self) -> Processor:
        try:
            return partial(self._process, self._make())
        except Exception as error:
            raise RowError(f"{self._name} raised {_describe(error)}") from None

    def _make(self) -> Any:
        settings = {key: value for key, value in json.loads(self._entry).items() if key != "_target_"}
        return self.target(**settings) if inspect.isclass(self.target) else partial(self.target, **settings)

    def _process(self, processor: Callable[[Any, Any], Any], tokens: list[int], logits: Any) -> Any:
        import torch

        try:
            with torch.no_grad():
                scores = processor(torch.tensor([tokens]), torch.tensor(logits)[None])
        except Exception as error:
            raise RowError(f"{self._name} raised {_describe(error)}") from None
        found = list(scores.shape) if isinstance(scores, torch.Tensor) else type(scores).__name__
        if found != [1, len(logits)]:
            raise RowError(f"{self._name} must return a tensor of shape {[1, len(logits)]}, and returned {found}")
        return scores[0].detach().to("cpu", torch.float32).contiguous().numpy()


@dataclass(frozen=True)
class ProcessorChain:
    """A factory of one processor that runs several in turn. Duplicate rows merge only if their chains are equal."""

    factories: tuple[Callable[[], Processor], ...]

    def __call__(self) -> Processor:
        processors = [make() for make in self.factories]

        def process(tokens: list[int], logits: Any) -> Any:
            for processor in processors:
                logits = processor(tokens, logits)
            return logits

        return process


def _describe(error: Exception) -> str:
    # A message with a lone surrogate could not be stored.
    return f"{type(error).__name__}: {first_line(error)}".encode(errors="replace").decode()


def source_hash(target: Any) -> str | None:
    """A hash of a function's or a class's source code, for the job's fingerprint."""
    try:
        return xxhash.xxh3_64_hexdigest(inspect.getsource(target).encode())
    except (OSError, TypeError):  # it was typed into an interpreter, or is compiled
        return None
