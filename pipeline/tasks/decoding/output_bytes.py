"""Text with a chat format's tags in it, as tokens; and generated tokens as text in which those tags can be found."""

import re
from collections.abc import Iterable
from itertools import accumulate

from tokenizers import Tokenizer

from pipeline.tasks.constraints.vocabulary import Vocabulary

Span = tuple[int, int]


class Markup:
    def __init__(self, tokenizer: Tokenizer, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        added = tokenizer.get_added_tokens_decoder().items()
        self._tags = {token.content: id for id, token in added if token.content.startswith(("<", "["))}

    def split(self, text: str) -> list[int | str]:
        """Each tag that is a token of its own as its id, and the text between them."""
        tags = sorted((tag for tag in self._tags if tag in text), key=len, reverse=True)
        pieces = re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", text)
        return [self._tags.get(piece, piece) for piece in pieces if piece]

    def encode(self, text: str) -> list[int]:
        pieces = self.split(text)
        return [id for piece in pieces for id in ([piece] if isinstance(piece, int) else self.vocabulary.encode(piece))]


class Spelling:
    """The bytes of a sample's tokens, control tokens included, after those of the prompt's `ending`."""

    def __init__(self, tokens: list[int], vocabulary: Vocabulary, ending: bytes = b"") -> None:
        pieces = list(map(vocabulary.piece, tokens))
        self.data = ending + b"".join(pieces)
        starts = accumulate(map(len, pieces), initial=len(ending))
        self._controls = [
            (start, start + len(piece))
            for token, piece, start in zip(tokens, pieces, starts, strict=False)
            if token in vocabulary.control_tokens
        ]

    def text(self, spans: Iterable[Span], skips_control_tokens: bool) -> str:
        shown = without(spans, self._controls) if skips_control_tokens else spans
        return b"".join(self.data[start:end] for start, end in shown).decode(errors="replace")

    def find(self, pattern: re.Pattern[bytes], spans: Iterable[Span]) -> list[re.Match[bytes]]:
        return [match for start, end in spans for match in pattern.finditer(self.data, start, end)]


def without(spans: Iterable[Span], holes: list[Span]) -> list[Span]:
    """What is left of `spans`. Both are in order."""
    left = []
    for start, end in spans:
        for hole_start, hole_end in holes:
            if hole_start < end and hole_end > start:
                left.append((start, hole_start))
                start = hole_end
        left.append((start, end))
    return [(start, end) for start, end in left if start < end]
