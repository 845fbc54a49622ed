"""Builds the prompt of a follow-up task: one more turn after an earlier task's prompt and answer."""

from typing import Any

from pipeline.core.options import PromptOptions
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.built import Built, Cells
from pipeline.prompts.chat import ChatSettings
from pipeline.prompts.chat_template import PROBE_REPLY, after_reply
from pipeline.prompts.messages import Message

HISTORY = "\0history"  # the key, among a row's cells, of the earlier prompt and its reply as a `Built`


class FollowUpBuilder(PromptBuilder):
    """Appends the new turn to the history's own token ids. Tokenising the history again could miss the prefix cache."""

    def __init__(self, options: PromptOptions, checkpoint: Checkpoint, *arguments: Any) -> None:
        if options.system is not None or (options.template is None and options.file is None):
            raise Refusal("A step that follows another needs a prompt.template or prompt.file, and no prompt.system.")
        super().__init__(options, checkpoint, *arguments)

    def _build(self, cells: Cells, settings: ChatSettings, answer: list[Message]) -> Built:
        history, (message,) = cells[HISTORY], self._messages(cells, None)
        text = message["content"]
        if not self._chat.is_raw:
            earlier = [{"role": "user", "content": "?"}, {"role": "assistant", "content": PROBE_REPLY}]
            text = after_reply(self._chat_text([*earlier, message], answer, settings, None))
        return Built(self._encoder.encode(text, history.ids), history.media)
