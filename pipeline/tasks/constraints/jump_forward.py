"""Jump-forward decoding: forces only the tokens that the model would have written, whatever it writes next.

llguidance tokenizes the forced text alone, and leaves the model those last tokens that a longer one could replace.
But what follows can also change the tokens before them: "\\n\\n" is one token at the end of a text and two before a
word, and BPE may spell `listing"` as `l`, `isting`, `"` but `listing":` as `list`, `ing":`.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property, lru_cache

from pipeline.prompts.tokenizing.prompt_encoder import common_prefix_length
from pipeline.tasks.constraints.vocabulary import Vocabulary


class JumpForward:
    """Decides how much of a grammar's forced text is safe to force as tokens. `pieces` has each token's bytes."""

    def __init__(self, vocabulary: Vocabulary, pieces: list[bytes]) -> None:
        self._vocabulary = vocabulary
        self._pieces = pieces
        self.settled = lru_cache(4096)(self._settled)

    def _settled(self, forced: bytes, tokens: tuple[int, ...]) -> int:
        """How many of `tokens`, which spell the start of `forced`, no continuation can change."""
        spelled = len(self._vocabulary.spell(list(tokens)))
        # A token that runs past the forced text starts somewhere in the rest, and BPE spells what is before it alone.
        texts = [forced[:end] for end in range(spelled + 1, len(forced) + 1)]
        if forced[-1:].isspace():
            texts.append(forced + b"a")
        if not texts:
            return len(tokens)
        spellings = [self._vocabulary.encode(text.decode(errors="ignore")) for text in (forced, *texts)]
        shared = spellings[0][: common_prefix_length(*spellings)]
        safe, count = len(self._vocabulary.spell(shared)), len(tokens)
        while spelled > safe:
            count -= 1
            spelled -= len(self._pieces[tokens[count]])
        return count

    def candidates(self, forced: bytes) -> Iterator[int]:
        """The tokens that could come next: those that spell a prefix of `forced`, or all of it and more."""
        for end in range(1, len(forced) + 1):
            start = forced[:end]
            for index in range(bisect_left(self._sorted, (start,)), len(self._sorted)):
                piece, token = self._sorted[index]
                if piece != start and not piece.startswith(forced):
                    break
                yield token

    @cached_property
    def _sorted(self) -> list[tuple[bytes, int]]:
        return sorted((piece, token) for token, piece in enumerate(self._pieces))
