"""Tokenises a chat turn by turn, so that turns which rows share are tokenised once."""

import re
from functools import lru_cache

from tokenizers import Tokenizer

CACHED_TURNS = 256


class TurnEncoder:
    """A tokenizer first splits text at special tokens, so cutting the text just before one changes no id."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        added = tokenizer.get_added_tokens_decoder().values()
        # Never cut before a token that depends on the text to its left, or could continue a word or a token there.
        openers = set("<[{") - {character for token in added for character in token.content[1:]}
        spellings = [
            re.escape(token.content)
            for token in added
            if token.special and token.content[0] in openers
            if not (token.lstrip or token.single_word or token.normalized)
        ]
        self._cuts = re.compile(f"(?={'|'.join(spellings) or '(?!)'})")
        self._encode_turn = lru_cache(CACHED_TURNS)(self._encode)

    def encode(self, text: str) -> list[int]:
        ids: list[int] = []
        for turn in filter(None, self._cuts.split(text)):
            ids += self._encode_turn(turn)
        return ids

    def _encode(self, text: str) -> list[int]:
        # The batch call skips offsets and releases the GIL. A chat template adds its own special tokens.
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
