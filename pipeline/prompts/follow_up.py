"""The prompt of a turn that goes on from an earlier step."""

from typing import Any

from pipeline.core.options import PromptOptions
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.built import Built, Cells
from pipeline.prompts.chat import ChatSettings
from pipeline.prompts.chat_template import REPLY
from pipeline.prompts.messages import Message
from pipeline.prompts.turns import after_reply

HISTORY = "\0history"  # among a row's cells: the earlier prompt and its reply, as a `Built`


class FollowUpBuilder(PromptBuilder):
    """The history keeps the very tokens that were computed. Text tokenised afresh might not match the cache."""

    def __init__(self, options: PromptOptions, checkpoint: Checkpoint, *arguments: Any) -> None:
        if options.system is not None or (options.template is None and options.file is None):
            raise Refusal("A step that follows another needs a prompt.template or prompt.file, and no prompt.system.")
        super().__init__(options, checkpoint, *arguments)

    def _build(self, cells: Cells, settings: ChatSettings, answer: list[Message]) -> Built:
        history, (message,) = cells[HISTORY], self._messages(cells, None)
        text = message["content"]
        if not self._chat.is_raw:
            earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": REPLY}]
            text = after_reply(self._chat_text([*earlier, message], answer, settings, None))
        return Built(self._encoder.encode(text, history.ids), history.media)
