"""Tokenises a finished prompt, and checks that the model can take it."""

from collections.abc import Sequence

from pipeline.errors import RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.built import TooLong
from pipeline.prompts.tokenizing.special_tokens import ControlTokens
from pipeline.prompts.tokenizing.turn_encoder import TurnEncoder

# Characters for each token of the context. Prose has about four.
SUSPECT_LENGTH = 8
MAX_LENGTH = 64
CUT_TOKENS = 256  # more than a cut through a word or a control token can add
JOINT_TOKENS = 4  # before a joint, that may be tokenised otherwise once text follows


class PromptEncoder:
    def __init__(self, checkpoint: Checkpoint, chat: bool, answer_tokens: int) -> None:
        self._tokenizer = checkpoint.tokenizer.backend_tokenizer
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self._turns = TurnEncoder(self._tokenizer)
        self.controls = ControlTokens(self._tokenizer)
        # A tokenizer leaves BOS to its chat template, and a processor does not.
        self._framed = not chat or bool(checkpoint.family)
        self._bos = checkpoint.tokenizer.bos_token_id
        self._vocabulary_size = checkpoint.architecture.vocabulary_size
        self._context = checkpoint.architecture.context_length
        reserved = min(answer_tokens, self._context // 2)
        self.room = self._context - max(reserved, 1)
        self._holds = f"the model's context holds {self._context}"
        self._holds += f", of which the answer needs {reserved}" if reserved else ""

    def check_length(self, characters: int) -> None:
        if characters > (limit := MAX_LENGTH * self._context):
            raise TooLong(
                f"the prompt is past the limit of {limit:,} characters, {MAX_LENGTH} for each token of context"
            )

    def encode(self, text: str, history: Sequence[int] = ()) -> list[int]:
        suspect = SUSPECT_LENGTH * self._context
        if len(text) > suspect and len(self.bare(text[:suspect])) > self._context + CUT_TOKENS:
            raise TooLong(f"the prompt has over {self._context} tokens, and {self._holds}")
        ids = self.join(list(history), text) if history else self._ids(text, self._framed)
        if not ids:
            raise RowError("the prompt is empty")
        if len(ids) > self.room:
            raise TooLong(f"the prompt has {len(ids)} tokens, and {self._holds}", len(ids))
        if max(ids) >= self._vocabulary_size:
            raise RowError(f"the tokenizer gave token {max(ids)}, which the model does not have")
        return ids

    def bare(self, text: str) -> list[int]:
        """Without the tokens that begin a sequence."""
        return self._ids(text, framed=False)

    def join(self, ids: list[int], text: str) -> list[int]:
        """`ids` and then `text`, with the tokens that the joined text has where they meet."""
        before = self._tokenizer.decode(ids[-JOINT_TOKENS:], skip_special_tokens=False)
        alone, joined = self.bare(before), self.bare(before + text)
        common = shared_length(alone, joined)
        kept = len(ids) - len(alone[common:])
        if alone and kept >= 0 and ids[kept:] == alone[common:]:
            return ids[:kept] + joined[common:]
        return ids + self.apart(text)  # `ids` do not end as the tokenizer would spell their text

    def apart(self, text: str) -> list[int]:
        """As in the middle of a text. On its own, some tokenizers would put a space before it."""
        for before in ("\n", "0"):
            alone, joined = self.bare(before), self.bare(before + text)
            if joined[: len(alone)] == alone:
                return joined[len(alone) :]
        return self.bare(text)

    def _ids(self, text: str, framed: bool) -> list[int]:
        defused = self.controls.is_defused(text)
        try:
            if not framed and not defused:
                return self._turns.encode(text)
            tokenizer = self.controls.tokenizer_for_defused if defused else self._tokenizer
            ids = list(tokenizer.encode_batch_fast([text], add_special_tokens=framed)[0].ids)
        except (TypeError, UnicodeError):
            raise RowError("the prompt is not valid Unicode") from None
        return ids[1:] if framed and ids[:2] == [self._bos] * 2 else ids


def shared_length(*sequences: Sequence[int]) -> int:
    """Of the start that they all have."""
    differences = (at for at, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(differences, min(map(len, sequences)))
