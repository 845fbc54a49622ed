"""Tokenises the text of a prompt, and checks that it fits the model."""

import re
from collections.abc import Sequence
from functools import lru_cache

from tokenizers import Tokenizer

from pipeline.errors import RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.tokenized_prompt import TooLong
from pipeline.prompts.tokenizing.special_tokens import SpecialTokens

# Characters for each token of the context, where prose has about four.
SUSPECT_LENGTH = 8  # past this, tokenise only the start first, in case that alone is too long
MAX_LENGTH = 64  # past this, reject the prompt without tokenising it
CUT_TOKENS = 256  # more tokens than a cut through a word or a special token can add
BOUNDARY_TOKENS = 4  # how many tokens at the end of a text may change when more text follows
CACHED_TURNS = 256


class PromptEncoder:
    """Tokenises prompts. `room` is the most tokens that one may have, once `answer_tokens` are set aside."""

    def __init__(self, checkpoint: Checkpoint, chat: bool, answer_tokens: int) -> None:
        self._tokenizer = checkpoint.tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._turns = TurnEncoder(self._tokenizer)
        self.special = SpecialTokens(self._tokenizer)
        # A text model's chat template writes BOS itself. A multimodal processor adds it, as raw completion does.
        processor_adds = checkpoint.media.adds_bos if checkpoint.media else checkpoint.is_multimodal
        self._adds_bos = not chat or (processor_adds and self._tokenizer.num_special_tokens_to_add(False) > 0)
        self._bos = checkpoint.tokenizer.bos_token_id
        self._vocabulary_size = checkpoint.architecture.vocabulary_size
        self._context = checkpoint.architecture.context_length
        reserved = min(answer_tokens, self._context // 2)
        self.room = self._context - max(reserved, 1)
        self._limit_text = f"the model's context holds {self._context}"
        self._limit_text += f", of which the answer needs {reserved}" if reserved else ""

    def check_length(self, characters: int) -> None:
        if characters > (limit := MAX_LENGTH * self._context):
            raise TooLong(
                f"the prompt is past the limit of {limit:,} characters, {MAX_LENGTH} for each token of context"
            )

    def encode(self, text: str, history: Sequence[int] = ()) -> list[int]:
        """The ids of `text`, after those of `history` if there is one. Raises `TooLong` or another `RowError`."""
        suspect = SUSPECT_LENGTH * self._context
        if len(text) > suspect and len(self.bare(text[:suspect])) > self._context + CUT_TOKENS:
            raise TooLong(f"the prompt has over {self._context} tokens, and {self._limit_text}")
        ids = self.join(list(history), text) if history else self._ids(text, self._adds_bos)
        if not ids:
            raise RowError("the prompt is empty")
        if len(ids) > self.room:
            raise TooLong(f"the prompt has {len(ids)} tokens, and {self._limit_text}", len(ids))
        if max(ids) >= self._vocabulary_size:
            raise RowError(f"the tokenizer gave token {max(ids)}, which the model does not have")
        return ids

    def bare(self, text: str) -> list[int]:
        """The ids of `text`, with no BOS or other special token added."""
        return self._ids(text, add_special_tokens=False)

    def join(self, ids: list[int], text: str) -> list[int]:
        """Append `text` to `ids`. The last of `ids` may change, as they would if the whole were tokenised at once."""
        before = self._tokenizer.decode(ids[-BOUNDARY_TOKENS:], skip_special_tokens=False)
        alone, joined = self.bare(before), self.bare(before + text)
        common = common_prefix_length(alone, joined)
        kept = len(ids) - len(alone[common:])
        if alone and kept >= 0 and ids[kept:] == alone[common:]:
            return ids[:kept] + joined[common:]
        return ids + self.apart(text)  # `ids` do not end as the tokenizer would spell their text

    def apart(self, text: str) -> list[int]:
        """The ids of `text` in the middle of a document. On its own, some tokenizers would put a space before it."""
        for before in ("\n", "0"):
            alone, joined = self.bare(before), self.bare(before + text)
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.bare(text)

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        escaped = self.special.is_escaped(text)
        try:
            if not add_special_tokens and not escaped:
                return self._turns.encode(text)
            tokenizer = self.special.tokenizer_for_escaped if escaped else self._tokenizer
            ids = list(tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)
        except (TypeError, UnicodeError):
            raise RowError("the prompt is not valid Unicode") from None
        return ids[1:] if add_special_tokens and ids[:2] == [self._bos] * 2 else ids


class TurnEncoder:
    """Tokenises a chat turn by turn, so that the turns which rows share are tokenised once.

    A tokenizer first splits text at special tokens, so cutting the text just before one changes no id.
    """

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


def common_prefix_length(*sequences: Sequence[int]) -> int:
    differences = (at for at, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(differences, min(map(len, sequences)))
