"""Turns rows into the token ids that transformers would give the model."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pipeline.errors import Refusal, RowError, first_line
from pipeline.models.checkpoint import Checkpoint
from pipeline.options import PromptOptions
from pipeline.prompts.control_tokens import ControlTokens
from pipeline.prompts.messages import Message, read_messages
from pipeline.prompts.template import Template
from pipeline.prompts.turn_encoder import TurnEncoder


class PromptBuilder:
    def __init__(
        self, options: PromptOptions, checkpoint: Checkpoint, columns: Sequence[str], text_columns: Sequence[str]
    ) -> None:
        self._chat = options.chat
        self._tokenizer = checkpoint.tokenizer
        self._architecture = checkpoint.architecture
        self._encoder = checkpoint.tokenizer.backend_tokenizer
        self._encoder.no_truncation()
        self._encoder.no_padding()
        self._controls = ControlTokens(self._encoder)
        self._turns = TurnEncoder(self._encoder)
        trust: Callable[[str], str] = str if options.special_tokens else self._controls.trust
        self._defuse: Callable[[str], str] = str if options.special_tokens else self._controls.defuse

        self.source = _template_source(options)
        self._template = self._system = self._column = None
        if self.source is None:
            self._column = _prompt_column(columns, text_columns)
        else:
            self._template = Template(self.source, "prompt.file" if options.file else "prompt.template", columns, trust)
        if options.system is not None:
            self._system = Template(options.system, "prompt.system", columns, trust)
        used = {self._column, *(name for each in (self._template, self._system) if each for name in each.columns)}
        self.columns = [name for name in columns if name in used]

        if options.chat and not self._tokenizer.chat_template:
            raise Refusal(f"{checkpoint.name} has no chat template. Use prompt.chat=false for raw completion.")
        if not options.chat and self._system:
            raise Refusal("prompt.system needs prompt.chat=true. For raw completion, put its text in the template.")
        if not options.chat and self._column == "messages":
            raise Refusal("A messages column needs prompt.chat=true. For raw completion, give a prompt.template.")

    def build(self, rows: Sequence[Mapping[str, Any]]) -> list[list[int] | RowError]:
        results: list[list[int] | RowError] = []
        for cells in rows:
            try:
                results.append(self._encode(self._text(cells)))
            except RowError as error:
                results.append(error)
        return results

    def _text(self, cells: Mapping[str, Any]) -> str:
        if self._column == "messages":
            return self._apply_chat_template(self._defuse_all(read_messages(cells.get("messages"))), cells)
        text = self._defuse(self._template.render(cells) if self._template else self._cell_text(cells))
        return self._apply_chat_template([{"role": "user", "content": text}], cells) if self._chat else text

    def _cell_text(self, cells: Mapping[str, Any]) -> str:
        cell = cells.get(str(self._column))
        if cell is None or cell != cell:  # pandas writes a null as NaN
            raise RowError(f"{self._column!r} is null")
        if isinstance(cell, list | dict | bytes):
            raise RowError(f"{self._column!r} is not text; say how to show it with prompt.template")
        return str(cell)

    def _defuse_all(self, value: Any) -> Any:
        if isinstance(value, list):
            return [self._defuse_all(item) for item in value]
        if isinstance(value, dict):
            return {self._defuse(key): self._defuse_all(item) for key, item in value.items()}
        return self._defuse(value) if isinstance(value, str) else value

    def _apply_chat_template(self, messages: list[Message], cells: Mapping[str, Any]) -> str:
        if self._system:
            system = self._defuse(self._system.render(cells))
            if messages[0]["role"] == "system":
                system += "\n\n" + messages.pop(0)["content"]
            messages.insert(0, {"role": "system", "content": system})
        try:
            return str(self._tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
        except Exception as error:  # the template is the checkpoint's, and may raise anything
            raise RowError(f"the model's chat template refused the row: {first_line(error)}") from None

    def _token_ids(self, text: str) -> list[int]:
        defused = self._controls.is_defused(text)
        if self._chat and not defused:
            return self._turns.encode(text)
        encoder = self._controls.tokenizer_for_defused if defused else self._encoder
        return list(encoder.encode_batch_fast([text], add_special_tokens=not self._chat)[0].ids)

    def _encode(self, text: str) -> list[int]:
        try:
            ids = self._token_ids(text)
        except (TypeError, UnicodeError):
            raise RowError("the prompt is not valid Unicode") from None
        if not self._chat and ids[:2] == [self._tokenizer.bos_token_id] * 2:
            del ids[0]
        context_length = self._architecture.context_length
        if not ids:
            raise RowError("the prompt is empty")
        if len(ids) >= context_length:
            raise RowError(f"the prompt has {len(ids)} tokens, and the model's context holds {context_length}")
        if max(ids) >= self._architecture.vocabulary_size:
            raise RowError(f"the tokenizer gave token {max(ids)}, which the model does not have")
        return ids


def _template_source(options: PromptOptions) -> str | None:
    if options.file is None:
        return options.template
    if options.template is not None:
        raise Refusal("Give prompt.template or prompt.file, not both.")
    try:
        # Editors end a file with a newline that nobody meant for the model.
        source = Path(options.file).expanduser().read_text(encoding="utf-8-sig").removesuffix("\n")
    except (OSError, UnicodeError) as error:
        raise Refusal(f"Cannot read prompt.file={options.file}: {error}") from None
    if not source.strip():
        raise Refusal(f"prompt.file={options.file} is empty.")
    return source


def _prompt_column(columns: Sequence[str], text_columns: Sequence[str]) -> str:
    for name in ("messages", "prompt", "text"):
        if name in columns:
            return name
    if len(text_columns) == 1:
        return text_columns[0]
    example = next(iter(text_columns or columns), "column")
    example = example if example.isidentifier() else f'row["{example}"]'
    raise Refusal(
        f"Which column is the prompt? The columns are: {', '.join(columns)}.\n"
        f"Give a template, such as prompt.template='Summarise: {{{{ {example} }}}}'."
    )
