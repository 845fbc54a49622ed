"""The text that a chat template puts around the model's reply."""

from pipeline.errors import Refusal, RowError
from pipeline.models.checkpoint import Checkpoint
from pipeline.prompts.chat_template import ChatTemplate
from pipeline.prompts.messages import Message
from pipeline.prompts.prompt_encoder import PromptEncoder

# A stand-in for a reply, which no template will trim or mistake.
REPLY = "PrefoldReply7319"


class Turns:
    def __init__(self, checkpoint: Checkpoint, chat: bool) -> None:
        self._checkpoint = checkpoint
        self._chat = ChatTemplate(checkpoint) if chat else None
        self._encoder = PromptEncoder(checkpoint, chat, 0)

    def after_reply(self, question: str) -> str:
        """From the end of a reply to where the model answers `question`."""
        return self._exchange(question).partition(REPLY)[2] if self._chat else question

    def replies(self, texts: tuple[str, ...]) -> list[tuple[int, ...]]:
        """The tokens of each text as a whole reply, with the token that ends the turn."""
        try:
            opening = self._chat.apply([self._message("user", "?")]) if self._chat else ""
            before, _, after = self._exchange("?").partition(REPLY) if self._chat else ("", "", "")
        except RowError as error:
            raise Refusal(f"Cannot lay out a reply: {error}. Use prompt.chat=false.") from None
        lead = before[len(opening) :] if before.startswith(opening) and before[len(opening) :].isspace() else ""
        ends = [token for token in self._encoder.bare(after)[:2] if token in self._checkpoint.end_tokens]
        end = ends[0] if ends else self._checkpoint.tokenizer.eos_token_id
        if end is None:
            raise Refusal(f"{self._checkpoint.name} has no end-of-sequence token, with which a choice must end.")

        # In context, since some tokenizers put a space before text that stands alone.
        opening = opening[-64:]
        context, replies = self._encoder.bare(opening), []
        for text in (lead + self._encoder.controls.defuse(each) for each in texts):
            whole = self._encoder.bare(opening + text)
            replies.append(
                (*(whole[len(context) :] if whole[: len(context)] == context else self._encoder.bare(text)), end)
            )
        return replies

    def _exchange(self, question: str) -> str:
        assert self._chat
        turns = [("user", "?"), ("assistant", REPLY), ("user", question)]
        text = self._chat.apply([self._message(*turn) for turn in turns])
        if REPLY not in text:
            raise RowError("the model's chat template does not show earlier replies")
        return text

    def _message(self, role: str, text: str) -> Message:
        return {"role": role, "content": [{"type": "text", "text": text}] if self._checkpoint.family else text}
