"""Escapes special (control) tokens in a row's text, so that a cell which spells `<|im_end|>` cannot end a turn.

A marker is put inside the spelling. A copy of the tokenizer removes the marker after it has looked for special tokens.
"""

import json
import re
import secrets
from functools import cached_property

from tokenizers import Tokenizer

UNLIKELY = -1e4  # a logprob below that of any other way to spell a piece


def new_marker() -> str:
    """A random string of Unicode noncharacters. No cell can forge it, and it never reaches the model."""
    return "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(16))


class SpecialTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._escape_marker, self._trust_marker = new_marker(), new_marker()
        spellings = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        # A lookahead, so that spellings which overlap are all found.
        self._first_character = re.compile(f"(?={'|'.join(map(re.escape, spellings)) or '(?!)'})(.)", re.DOTALL)

    def trust(self, template_text: str) -> str:
        """Mark the special tokens that the user typed in a template, so that `escape` leaves them alone."""
        return self._first_character.sub(rf"\1{self._trust_marker}", template_text)

    def escape(self, text: str) -> str:
        return self._first_character.sub(rf"\1{self._escape_marker}", text).replace(self._trust_marker, "")

    def unmarked(self, text: str) -> str:
        return text.replace(self._trust_marker, "")

    def is_escaped(self, text: str) -> bool:
        return self._escape_marker in text

    @cached_property
    def tokenizer_for_escaped(self) -> Tokenizer:
        """A copy of the tokenizer whose normalizer removes the escape marker."""
        description = json.loads(self._tokenizer.to_str())
        remove = {"type": "Replace", "pattern": {"String": self._escape_marker}, "content": ""}
        rest = [description["normalizer"]] if description["normalizer"] else []
        description["normalizer"] = {"type": "Sequence", "normalizers": [remove, *rest]}
        for token in description["added_tokens"]:
            token["normalized"] = token["normalized"] and not token["special"]
        if description["model"].get("type") == "Unigram":  # whose pieces include the special tokens' spellings
            special = {token["content"] for token in description["added_tokens"] if token["special"]}
            pieces = description["model"]["vocab"]
            description["model"]["vocab"] = [
                [piece, UNLIKELY if piece in special else score] for piece, score in pieces
            ]
        return Tokenizer.from_str(json.dumps(description))
