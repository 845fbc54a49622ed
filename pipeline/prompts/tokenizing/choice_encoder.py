"""Tokenises each choice of a classify task as the model's whole reply to a prompt."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat.formatter import Chat
from pipeline.prompts.chat.template import PROBE_REPLY, after_reply
from pipeline.prompts.tokenizing.prompt_encoder import BOUNDARY_TOKENS, PromptEncoder, common_prefix_length

CACHED_ENDINGS = 16  # distinct ends of prompts. Under a chat template nearly all prompts end alike


@dataclass(frozen=True, eq=False)
class ChoiceTokens:
    """The token ids of every choice after one prompt."""

    before: str  # the text of the prompt's last tokens
    dropped: int  # tokens at the end of the prompt that merge with a choice. Their text starts each of `tokens`
    tokens: tuple[tuple[int, ...], ...]
    longest: int


class ChoiceEncoder:
    """Tokenises choices in context, since the first characters of one may merge with the prompt's last tokens."""

    def __init__(self, checkpoint: Checkpoint, chat: Chat, end_of_turn: bool = True) -> None:
        self._encoder, self._tokenizer = PromptEncoder(checkpoint, not chat.is_raw, 0), checkpoint.tokenizer
        self._end = self._end_of_turn(checkpoint, chat) if end_of_turn else []
        self._scores_space = chat.is_raw and not end_of_turn
        self._cached = lru_cache(CACHED_ENDINGS)(self._encode_after)
        question = [chat.template.message("user", "?")]
        try:
            text = "?" if chat.is_raw else chat.prompt(question, chat.defaults, lambda value: value)
            self.example_prompt = self._encoder.bare(text)
        except RowError as error:
            raise Refusal(f"Cannot lay out a prompt: {error}") from None

    def encode(self, prompt: Sequence[int], texts: tuple[str, ...], lead: str = "") -> ChoiceTokens:
        """Each text as tokenised after `prompt` and the whitespace `lead`, and the turn's end. Raises `RowError`."""
        return self._cached(tuple(map(int, prompt[-BOUNDARY_TOKENS - 1 :])), texts, lead)

    def with_reply(self, prompt: list[int], text: str, lead: str = "") -> list[int]:
        return self._encoder.join(prompt, lead + self._encoder.special.escape(text))

    def _encode_after(self, ending: tuple[int, ...], texts: tuple[str, ...], lead: str) -> ChoiceTokens:
        self._encoder.check_length(max(map(len, texts)))
        joined = [tuple(self.with_reply(list(ending), text, lead)) for text in texts]
        kept, before = common_prefix_length(ending, *joined), self._decode(ending)
        if not kept:  # the prompt must keep at least one token
            escaped = map(self._encoder.special.escape, texts)
            kept, joined = len(ending), [(*ending, *self._encoder.apart(lead + text)) for text in escaped]
        # A space merges with a word and perhaps not with a digit. It is scored with either.
        while self._scores_space and kept > 1 and self._decode(ending[: kept - 1]).startswith(before.rstrip(" ")):
            kept -= 1
        tokens = tuple((*reply[kept:], *self._end) for reply in joined)
        if not all(tokens):
            raise RowError(f"the choice {texts[tokens.index(())]!r:.40} is no token to this model")
        return ChoiceTokens(before, len(ending) - kept, tokens, max(map(len, tokens)))

    def _decode(self, tokens: tuple[int, ...]) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(tokens, skip_special_tokens=False))

    def _end_of_turn(self, checkpoint: Checkpoint, chat: Chat) -> list[int]:
        """The tokens with which the model ends a reply. A choice is scored with them."""
        after: list[int] = []
        if not chat.is_raw:
            turns = [("user", "?"), ("assistant", PROBE_REPLY), ("user", "?")]
            try:
                text = chat.template.render([chat.template.message(*turn) for turn in turns])
                after = self._encoder.bare(after_reply(text))[:2]
            except RowError as error:
                raise Refusal(f"Cannot lay out a reply: {error}. Use prompt.chat=false.") from None
        for at, token in enumerate(after):
            if token in checkpoint.end_tokens:
                # Some models close the reply with a token of its own, and then the turn.
                added = checkpoint.tokenizer.added_tokens_decoder
                return [*(closer for closer in after[:at] if closer in added), token]
        if checkpoint.tokenizer.eos_token_id is None:
            raise Refusal(f"{checkpoint.name} has no end-of-sequence token, with which a choice must end.")
        return [checkpoint.tokenizer.eos_token_id]
