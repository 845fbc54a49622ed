"""Keeps a control token that a cell spells from acting as one.

Such a spelling is broken by a marker, which a copy of the tokenizer removes after it has looked for control tokens.
"""

import json
import re
import secrets
from functools import cached_property

from tokenizers import Tokenizer


def new_marker() -> str:
    """Random Unicode noncharacters: no cell can forge them, and they never reach the model."""
    return "".join(chr(0xFDD0 + secrets.randbelow(32)) for _ in range(16))


class ControlTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._defused, self._trusted = new_marker(), new_marker()
        spellings = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
        # A lookahead, so that spellings which overlap are all found.
        self._first_character = re.compile(f"(?={'|'.join(map(re.escape, spellings)) or '(?!)'})(.)", re.DOTALL)

    def trust(self, template_text: str) -> str:
        """Mark the control tokens that the user typed in a template, so that `defuse` spares them."""
        return self._first_character.sub(rf"\1{self._trusted}", template_text)

    def defuse(self, text: str) -> str:
        return self._first_character.sub(rf"\1{self._defused}", text).replace(self._trusted, "")

    def unmarked(self, text: str) -> str:
        return text.replace(self._trusted, "")

    def is_defused(self, text: str) -> bool:
        return self._defused in text

    @cached_property
    def tokenizer_for_defused(self) -> Tokenizer:
        description = json.loads(self._tokenizer.to_str())
        remove = {"type": "Replace", "pattern": {"String": self._defused}, "content": ""}
        rest = [description["normalizer"]] if description["normalizer"] else []
        description["normalizer"] = {"type": "Sequence", "normalizers": [remove, *rest]}
        for token in description["added_tokens"]:
            token["normalized"] = token["normalized"] and not token["special"]
        return Tokenizer.from_str(json.dumps(description))
