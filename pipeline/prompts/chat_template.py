"""Applies the model's chat template."""

from functools import cached_property

from jinja2 import Template
from transformers.utils import chat_template_utils

from pipeline.errors import RowError, first_line
from pipeline.models.checkpoint import Checkpoint
from pipeline.prompts.messages import Message


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._tokenizer = checkpoint.tokenizer

    def apply(self, messages: list[Message]) -> str:
        try:
            # transformers takes longer to prepare a chat than to render it, and a role and a content need nothing.
            if all(len(message) == 2 for message in messages):
                return self._compiled.render(messages=messages)
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # the template is the checkpoint's, and may raise anything
            raise RowError(f"the model's chat template refused the row: {first_line(error)}") from None

    @cached_property
    def _compiled(self) -> Template:
        """In transformers' own sandbox, with the variables that it would give."""
        source = self._tokenizer.get_chat_template()
        environment = chat_template_utils._compile_jinja_template(source).environment
        template: Template = environment.from_string(source)
        given = {"tools": None, "documents": None, "add_generation_prompt": True}
        template.globals = {**environment.globals, **self._tokenizer.special_tokens_map, **given}
        return template
