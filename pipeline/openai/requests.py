"""Recognises a batch file's request lines, and builds their prompts."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from pipeline.core.options import PromptOptions
from pipeline.errors import Refusal, RowError
from pipeline.openai.keys import EMBEDDINGS, PROMPT_KEY
from pipeline.openai.line import COLUMNS, Line, read_line
from pipeline.openai.settings import chat_settings_of
from pipeline.prompts.builder import PromptBuilder, Prompts
from pipeline.prompts.texts.builder import TextPrompts
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt
from pipeline.tasks.task import TaskConfig

MAX_TOKENS = 300_000  # in all the prompts of one line, as at OpenAI
AS_ROWS = "Use dag=generate, or give a prompt.template to read the lines as ordinary rows."
LINES_IGNORED = f"The dataset is request lines, and this DAG would ignore what they ask. {AS_ROWS}"


def cannot_follow_lines(node: str) -> Refusal:
    return Refusal(f"The node {node!r} cannot go on from the answers to request lines. {AS_ROWS}")


def is_request_file(schema: pa.Schema, prompt: PromptOptions) -> bool:
    """Whether the rows are request lines. With a template they are rows like any others."""
    return set(COLUMNS) <= set(schema.names) and prompt.template is None and prompt.file is None


class RequestPrompts(Prompts):
    """Builds the prompts of request lines: a conversation, raw text or token ids, as each line's body has them."""

    column = "body"

    def __init__(self, config: TaskConfig, answer_tokens: int) -> None:
        options, checkpoint, chat = config.options.prompt, config.checkpoint, config.chat
        media = (config.media_columns, config.loader) if config.loader else None
        if not options.chat:
            raise Refusal("prompt.chat=false does not apply to request lines, whose url decides. Leave it out.")
        if options.system is not None:
            raise Refusal("prompt.system does not apply to request lines. Put a system message in their bodies.")
        if options.prefill is not None:
            raise Refusal("prompt.prefill does not apply to request lines. Use continue_final_message in their bodies.")
        if media and (name := next(iter(media[0].needs), None)):
            raise Refusal(f"Request lines take media as parts of their messages, not from the column {name!r}.")
        self.columns = self.settings_columns = list(COLUMNS)
        self._checkpoint, self._chat, self._messages = checkpoint, chat, None
        if chat.template.source:
            self._messages = PromptBuilder(options, checkpoint, ["messages"], media, answer_tokens, chat=chat)
        raw = PromptOptions(chat=False, special_tokens=options.special_tokens, overflow=options.overflow)
        self._prompt = PromptBuilder(raw, checkpoint, ["text"], None, answer_tokens)
        self._cuts_texts = bool(config.text and config.text.truncates)
        self._input = (
            TextPrompts(config.text, raw, checkpoint, ["text"])
            if config.text
            else PromptBuilder(raw, checkpoint, ["text"])
        )

    def build(self, cells: Cells) -> TokenizedPrompt:
        """The line's first prompt. Raises `RowError`."""
        line = read_line(cells)
        if line.url != EMBEDDINGS and self._checkpoint.architecture.is_bidirectional:
            raise RowError(f"{self._checkpoint.name} is an encoder, and answers only {EMBEDDINGS}")
        if not line.is_chat:
            first = self._plain(line.url, line.prompts[0])
            return first._replace(truncated=first.truncated or self._cuts_a_further_text(line))
        if not self._messages:
            raise RowError(f"{self._checkpoint.name} has no chat template; use /v1/completions")
        return self._messages.build({**cells, "messages": line.prompts[0]}, chat_settings_of(line, self._chat))

    def further(self, line: Line, tokens: int) -> Iterator[list[int]]:
        """The line's other prompts, after a first of this many tokens. Raises `RowError`."""
        for index, prompt in enumerate(line.prompts[1:], 1):
            try:
                ids = self._plain(line.url, prompt).ids
            except RowError as error:
                raise RowError(f"body.{PROMPT_KEY[line.url]}[{index}]: {error}") from None
            if (tokens := tokens + len(ids)) > MAX_TOKENS:
                raise RowError(f"body.{PROMPT_KEY[line.url]} has over {MAX_TOKENS:,} tokens; split the line")
            yield ids

    def _cuts_a_further_text(self, line: Line) -> bool:
        if not (self._cuts_texts and line.url == EMBEDDINGS):
            return False
        prompts = self._input.build_all([{"text": text} for text in line.prompts[1:] if isinstance(text, str)])
        return any(isinstance(prompt, TokenizedPrompt) and prompt.truncated for prompt in prompts)

    def _plain(self, url: str, prompt: Any) -> TokenizedPrompt:
        if isinstance(prompt, str):
            return (self._input if url == EMBEDDINGS else self._prompt).build({"text": prompt})
        model = self._checkpoint.architecture
        if len(prompt) > (model.context_length if model.is_bidirectional else model.context_length - 1):
            raise RowError(f"the prompt has {len(prompt)} tokens, and the model's context holds {model.context_length}")
        for token in prompt:
            if not 0 <= token < model.vocabulary_size:
                raise RowError(f"body.{PROMPT_KEY[url]} has the token {token!s:.20}, which the model does not have")
        return TokenizedPrompt(prompt)
