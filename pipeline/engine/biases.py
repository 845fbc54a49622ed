"""Logit biases, and the presence and frequency penalties, as numbers to add to a sample's logits."""

from array import array
from collections import Counter
from typing import NamedTuple

from pipeline.core.step import Biases


class LogitAdjustment(NamedTuple):
    """The biases of distinct tokens, and the penalties, which count only generated tokens."""

    biases: tuple[tuple[int, float], ...]
    presence: float
    frequency: float


class BiasTracker:
    """Keeps one sample's `biases` up to date: first the fixed ones, then a penalty for each token that it wrote."""

    def __init__(self, adjustment: LogitAdjustment) -> None:
        self._adjustment, fixed = adjustment, dict(adjustment.biases)
        self.biases = Biases(array("i", fixed), array("d", fixed.values()))
        self._counts, self._places = Counter[int](), dict[int, int]()

    def add(self, token: int) -> None:
        (_, presence, frequency), (tokens, values) = self._adjustment, self.biases
        if not (presence or frequency):
            return
        if token not in self._places:
            self._places[token] = len(tokens)
            tokens.append(token)
            values.append(0)
        self._counts[token] += 1
        values[self._places[token]] = -(presence + frequency * self._counts[token])
