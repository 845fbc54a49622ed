"""The tokens of a given text as the model's whole reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from pipeline.errors import Refusal, RowError
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.chat import Chat
from pipeline.prompts.chat_template import REPLY
from pipeline.prompts.tokenizing.prompt_encoder import JOINT_TOKENS, PromptEncoder, shared_length

REMEMBERED_ENDINGS = 16  # of prompts. Under a chat template they nearly all end alike


@dataclass(frozen=True, eq=False)
class Replies:
    dropped: int  # tokens at the end of the prompt that merge with a reply, and so begin each of `tokens`
    tokens: tuple[tuple[int, ...], ...]
    longest: int


class Turns:
    def __init__(self, checkpoint: Checkpoint, chat: Chat, texts: tuple[str, ...]) -> None:
        self._encoder = PromptEncoder(checkpoint, not chat.is_raw, 0)
        self._texts = {text: self._encoder.controls.defuse(text) for text in texts}
        self._end = self._end_of_turn(checkpoint, chat)
        self._after = lru_cache(REMEMBERED_ENDINGS)(self._replies_after)
        question = [chat.template.message("user", "?")]
        try:
            self.usual_prompt = self._encoder.bare(
                "?" if chat.is_raw else chat.prompt(question, chat.usual, lambda it: it)
            )
        except RowError as error:
            raise Refusal(f"Cannot lay out a prompt: {error}") from None

    def replies(self, prompt: Sequence[int], lead: str = "") -> Replies:
        """Each text as it is tokenised when joined to the prompt, with the tokens that end the turn."""
        return self._after(tuple(map(int, prompt[-JOINT_TOKENS - 1 :])), lead)

    def with_reply(self, prompt: list[int], text: str, lead: str = "") -> list[int]:
        return self._encoder.join(prompt, lead + self._texts[text])

    def _replies_after(self, ending: tuple[int, ...], lead: str) -> Replies:
        joined = [tuple(self.with_reply(list(ending), text, lead)) for text in self._texts]
        kept = shared_length(ending, *joined)
        if not kept:  # a prompt needs a token of its own
            kept, joined = len(ending), [(*ending, *self._encoder.apart(lead + text)) for text in self._texts.values()]
        tokens = tuple((*reply[kept:], *self._end) for reply in joined)
        return Replies(len(ending) - kept, tokens, max(map(len, tokens)))

    def _end_of_turn(self, checkpoint: Checkpoint, chat: Chat) -> list[int]:
        after: list[int] = []
        if not chat.is_raw:
            turns = [("user", "?"), ("assistant", REPLY), ("user", "?")]
            try:
                text = chat.template.render([chat.template.message(*turn) for turn in turns])
                after = self._encoder.bare(after_reply(text))[:2]
            except RowError as error:
                raise Refusal(f"Cannot lay out a reply: {error}. Use prompt.chat=false.") from None
        for at, token in enumerate(after):
            if token in checkpoint.end_tokens:
                # Some models close the reply with a token of its own, and then the turn.
                added = checkpoint.tokenizer.added_tokens_decoder
                return [*(before for before in after[:at] if before in added), token]
        if checkpoint.tokenizer.eos_token_id is None:
            raise Refusal(f"{checkpoint.name} has no end-of-sequence token, with which a choice must end.")
        return [checkpoint.tokenizer.eos_token_id]


def after_reply(conversation: str) -> str:
    """What follows the stand-in for a reply. Raises `RowError`."""
    _, shown, after = conversation.partition(REPLY)
    if not shown:
        raise RowError("the model's chat template does not show earlier replies")
    return after
