"""The bytes that each token stands for, and the tokens that spell a given text exactly."""

import json
import re
from functools import cache, cached_property

from tokenizers import Tokenizer

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
# A byte-level tokenizer writes each unprintable byte as a letter from U+0100 on.
_AS_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


class Vocabulary:
    """A byte-level or sentencepiece tokenizer, seen as bytes. `piece(token)` gives one token's bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_tokens = frozenset(id for id, token in self._added.items() if token.special)
        self._tags = {token.content: id for id, token in self._added.items() if token.content.startswith(("<", "["))}
        self.piece = cache(self._piece)

        decoder = str(tokenizer.decoder)
        self._is_byte_level = "ByteLevel" in decoder
        self.is_known_kind = self._is_byte_level or "▁" in decoder
        # A sentencepiece model starts its first word with a space, which is no part of the text.
        self.leading_space = b"" if self._is_byte_level else b" "

    def spell(self, tokens: list[int]) -> bytes:
        return b"".join(map(self.piece, tokens))

    def is_marker(self, token: int) -> bool:
        """Whether the token may start a turn. Some models add such tokens without declaring them special."""
        return token in self.special_tokens or (token in self._added and self.piece(token).startswith(b"<"))

    def encode(self, text: str) -> list[int]:
        """Tokenise as in the middle of a text: no added space, no normalisation, and no special tokens."""
        data = text.encode()
        tokens: list[int] = self._bare_tokenizer.encode(text if self._is_byte_level else text.replace(" ", "▁")).ids
        if self.spell(tokens) == data and self.special_tokens.isdisjoint(tokens):
            return tokens
        return [self._byte_tokens[byte] for byte in data if byte in self._byte_tokens]

    def split_tags(self, text: str) -> list[int | str]:
        """Split markup into the ids of the tags that are added tokens, and the text between them."""
        tags = sorted((tag for tag in self._tags if tag in text), key=len, reverse=True)
        parts = re.split(f"({'|'.join(map(re.escape, tags)) or '(?!)'})", text)
        return [self._tags.get(part, part) for part in parts if part]

    def encode_markup(self, text: str) -> list[int]:
        return [id for part in self.split_tags(text) for id in ([part] if isinstance(part, int) else self.encode(part))]

    def _piece(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).replace("▁", "▁" if self._is_byte_level else " ").encode()
        name: str = self._tokenizer.id_to_token(token) or ""  # a model may have more rows than its tokenizer
        if self._is_byte_level:
            return name.translate(_AS_LATIN_1).encode("latin-1", "ignore")
        byte = _BYTE_TOKEN.fullmatch(name)
        return bytes.fromhex(byte[1]) if byte else name.replace("▁", " ").encode()

    @cached_property
    def _byte_tokens(self) -> dict[int, int]:
        ordinary = (token for token in range(self._tokenizer.get_vocab_size()) if token not in self.special_tokens)
        return {self.piece(token)[0]: token for token in ordinary if len(self.piece(token)) == 1}

    @cached_property
    def _bare_tokenizer(self) -> Tokenizer:
        """The tokenizer's model alone, without its normalizer, added tokens or prefix space."""
        splitter = json.dumps(json.loads(self._tokenizer.pre_tokenizer.__getstate__()) if self._is_byte_level else None)
        splitter = splitter.replace('"add_prefix_space": true', '"add_prefix_space": false')
        bare = Tokenizer.from_str(f'{{"pre_tokenizer": {splitter}, "model": {{"vocab": {{}}, "merges": []}}}}')
        bare.model = self._tokenizer.model  # shared, as a copy of a large one takes a second
        return bare
