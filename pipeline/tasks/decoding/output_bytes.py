"""Generated tokens as bytes, so that a tag can be found whether it is one token or several."""

import re
from collections.abc import Iterable
from itertools import accumulate

from pipeline.tasks.constraints.vocabulary import Vocabulary

Span = tuple[int, int]


class OutputBytes:
    """The bytes of a sample's tokens, special tokens included. `prefix` stands for the end of the prompt."""

    def __init__(self, tokens: list[int], vocabulary: Vocabulary, prefix: bytes = b"") -> None:
        pieces = list(map(vocabulary.piece, tokens))
        self.data = prefix + b"".join(pieces)
        starts = accumulate(map(len, pieces), initial=len(prefix))
        self._special_spans = [
            (start, start + len(piece))
            for token, piece, start in zip(tokens, pieces, starts, strict=False)
            if token in vocabulary.control_tokens
        ]

    def text(self, spans: Iterable[Span], skip_special_tokens: bool) -> str:
        shown = without(spans, self._special_spans) if skip_special_tokens else spans
        return b"".join(self.data[start:end] for start, end in shown).decode(errors="replace")

    def find(self, pattern: re.Pattern[bytes], spans: Iterable[Span]) -> list[re.Match[bytes]]:
        return [match for start, end in spans for match in pattern.finditer(self.data, start, end)]


def without(spans: Iterable[Span], holes: list[Span]) -> list[Span]:
    """What is left of `spans` once `holes` are removed. Both must be in order."""
    left = []
    for start, end in spans:
        for hole_start, hole_end in holes:
            if hole_start < end and hole_end > start:
                left.append((start, hole_start))
                start = hole_end
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]
