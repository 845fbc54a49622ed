"""Guesses a row's next tokens, so that one step can check several.

A guess is kept only if it is the very token that the row then draws, so no answer changes.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakKeyDictionary

from pipeline.core.step import TokenOutput
from pipeline.engine.request import Request

FIRST_GUESSES = 2
LONGEST_REST = 32
NGRAM_LENGTHS = (8, 4, 2)


class Drafter(Protocol):
    def guess(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        """At most that many tokens for each."""

    def close(self) -> None: ...


class NgramDrafter:
    """What followed the last time that the row's final tokens appeared in it."""

    def guess(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        return [_continuation(request.tokens, count) for request, count in zip(requests, counts, strict=True)]

    def close(self) -> None:
        pass


def _continuation(tokens: list[int], count: int) -> list[int]:
    text = "".join(map(chr, tokens))  # text is searched in C
    for length in NGRAM_LENGTHS:
        if (at := text.rfind(text[-length:], 0, -1)) >= 0:
            return tokens[at + length : at + length + count]
    return []


@dataclass
class _Luck:
    guesses: int = FIRST_GUESSES
    failures: int = 0  # in a row
    rests_until: int = 0  # a length of the row


class Speculator:
    def __init__(self, drafter: Drafter, most_guesses: int, most_rows: int) -> None:
        """With more than `most_rows` running, a step is bound by arithmetic, and a wrong guess costs a whole token."""
        self.drafter = drafter
        self.guessed = 0
        self.accepted = 0
        self._most_guesses, self._most_rows = most_guesses, most_rows
        self._luck: WeakKeyDictionary[Request, _Luck] = WeakKeyDictionary()

    def candidates(self, running: Sequence[Request]) -> list[Request]:
        """The plain rows that are decoding, unless the step is full without guesses."""
        if len(running) > self._most_rows or not all(request.choices for request in running):
            return []
        plain = (request for request in running if type(request) is Request and request.room > 1)
        return [each for each in plain if len(each.tokens) >= self._luck.setdefault(each, _Luck()).rests_until]

    def guess(self, requests: Sequence[Request]) -> dict[Request, list[int]]:
        counts = [min(self._luck[each].guesses, self._most_guesses, each.room - 1) for each in requests]
        return dict(zip(requests, self.drafter.guess(requests, counts), strict=True)) if requests else {}

    def accept(self, request: Request, choice: TokenOutput) -> None:
        """In place of the request's own, while it has guesses in flight."""
        guess, left = request.awaited[0], len(request.awaited) - 1
        request.accept(choice)
        is_right = bool(left) and guess == choice.token
        if left and not is_right:
            request.discard_guesses()
        if not is_right or request.finish_reason:
            self._learn(request, request.guesses, request.guesses - left + is_right)
            request.guesses = 0

    def _learn(self, request: Request, guessed: int, accepted: int) -> None:
        self.guessed += guessed
        self.accepted += accepted
        luck = self._luck[request]
        luck.guesses = min(2 * luck.guesses, self._most_guesses) if accepted == guessed else accepted + 1
        luck.failures = 0 if accepted else luck.failures + 1
        luck.rests_until = len(request.tokens) + min(2**luck.failures // 4, LONGEST_REST)
