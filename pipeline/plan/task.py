"""One question to a model: what the stages from its prompt to its answer share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.core.options import Options
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.media.source import Source
from pipeline.openai.line import read_line
from pipeline.openai.requests import RequestPrompts, is_request_file
from pipeline.plan.model_host import ModelHost
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.built import Cells
from pipeline.prompts.chat import Chat
from pipeline.prompts.column_names import find_column
from pipeline.prompts.follow_up import FollowUpBuilder
from pipeline.prompts.layouts import Layout, find_layout
from pipeline.prompts.media_columns import MediaColumns
from pipeline.prompts.row_adapters import RowAdapters
from pipeline.prompts.speech import SpeechPrompts
from pipeline.tables.columns import cells
from pipeline.tables.nulls import without_nulls
from pipeline.tasks.choices import read_choices

TURN_TOKENS = 32  # more than a chat template puts around a question


@dataclass(frozen=True)
class Reply:
    """How a follow-up turn finds the tokens of a step's prompt and answer."""

    column: str
    history: Callable[[Any, Cells, list[int]], list[int]]  # from that column's value, the row, and its prompt
    cells: Sequence[str] = ()  # those of the row that it reads, besides the chat controls'


class Task:
    def __init__(
        self,
        name: str,
        options: Options,
        host: ModelHost,
        dataset: Dataset,
        columns: Sequence[str],
        prefix: str = "",
        follows: "Task | None" = None,
    ) -> None:
        """`columns` are those that a template may use: the dataset's, and the answers of earlier steps."""
        self.name, self.options, self.host, self.columns = name, options, host, columns
        self.prefix, self.follows = prefix, follows
        self.checkpoint = host.checkpoint
        self.choices = read_choices(options.classify.choices)
        self.takes_requests = is_request_file(dataset.schema, options.prompt) and not follows
        self._dataset = dataset

        self.is_conditional: bool = bool(follows and follows.is_conditional)
        self._later_tokens = 0  # of the turns that follow this one

        # Set by the stage that answers.
        self.groups_used = {"prompt", "media"}
        self.reads_every_position = False
        self.answer_tokens = 0
        self.answer_bytes = 0
        self.reply: Reply | None = None

        self.adapters: RowAdapters | None = follows.adapters if follows else None
        if options.model.is_adapted and not follows:
            self.adapters = RowAdapters(options.model, self.checkpoint, dataset.schema.names, dataset.folder)

        family = self.checkpoint.family
        # Hugging Face's folders of media list their files in a table of this name.
        is_listing = bool(family) and all(file.name.startswith("metadata.") for file in dataset.files)
        self.media_columns = MediaColumns(options, dataset.schema.names, dataset.folder, dataset.is_media, is_listing)
        self.media_columns.check(self.checkpoint, (file.path for file in dataset.files))
        self.layout = self._find_layout()
        has_conversations = bool(self.layout and self.layout.messages)
        chat_columns = () if self.takes_requests else dataset.schema.names
        self.chat = Chat(
            options.prompt, self.checkpoint, chat_columns, has_conversations, dataset.behaviour, bool(follows)
        )
        has_messages = self.takes_requests or has_conversations or find_column("messages", dataset.schema.names)
        has_media = self.media_columns.needs or (options.media.enabled and has_messages)
        self.loader = host.loader(dataset.folder) if family and (has_media or family.speech) else None

    @cached_property
    def has_media(self) -> bool:
        return bool(self.loader or (self.follows and self.follows.has_media))

    def open_prompts(self) -> None:
        """Only once the whole DAG is planned, since a prompt leaves room for its answer and later turns."""
        self.prompts = self._builder(room := self.answer_tokens + self._later_tokens)
        if self.follows:
            turn = TURN_TOKENS + len((self.prompts.source or "").encode())
            self.follows._later_tokens = max(self.follows._later_tokens, turn + room)

    def rows(self, batch: pa.RecordBatch, names: Sequence[str]) -> list[dict[str, Any]]:
        """The named cells. Arrow gives each struct the keys of all the others, and those are dropped from a chat."""
        rows = cells(batch, names)
        chats = ["body"] if self.takes_requests else list(self.chat.columns)
        chats += [self.layout.column] if self.layout and self.layout.messages else []
        chats = [name for name in chats if name in names]
        if chats and batch["row_json"].null_count == len(batch):  # a null in JSON is the user's own
            for row in rows:
                row |= {name: without_nulls(row[name]) for name in chats}
        return rows

    def media_sources(self, row: Cells) -> list[Source]:
        def conversation() -> object:
            if self.takes_requests:
                return read_line(row).body.get("messages")
            if self.layout and self.layout.messages:
                return self.layout.messages(row)
            return row.get(find_column("messages", self._dataset.schema.names) or "")

        return self.media_columns.every_source(row, conversation)

    def reads(self, option: str) -> bool:
        if option == "prompt.tool_choice" and self.options.prompt.tool_choice != "none":
            return "sampling" in self.groups_used  # only a step that generates can be made to call
        is_shown = option == "classify.choices" and "choices" in self.prompts.constants
        return is_shown or not self.groups_used.isdisjoint([option, option.partition(".")[0]])

    def _builder(self, room: int) -> PromptBuilder | SpeechPrompts | RequestPrompts:
        family, options, checkpoint = self.checkpoint.family, self.options.prompt, self.checkpoint
        if family and family.speech and self.loader:
            return SpeechPrompts(options, family, self.media_columns, self.loader)
        media = (self.media_columns, self.loader) if self.loader else None
        if self.takes_requests:
            return RequestPrompts(options, checkpoint, self.chat, media, room)
        constants = {"choices": self.choices} if self.choices else {}
        builder = FollowUpBuilder if self.follows else PromptBuilder
        text_columns = self._dataset.text_columns
        return builder(options, checkpoint, self.columns, text_columns, media, room, constants, self.chat, self.layout)

    def _find_layout(self) -> Layout | None:
        """None if the prompt does not come straight from columns."""
        options, dataset, family = self.options, self._dataset, self.checkpoint.family
        has_template = options.prompt.template is not None or options.prompt.file is not None
        if has_template or self.takes_requests or self.follows or (family and family.speech):
            return None
        media = self.media_columns.needs if family else []
        named = [value for key, value in vars(options.sampling).items() if key.endswith("_column")]
        named += [options.evaluate.gold, options.model.adapter_column, "tools", "chat_template_kwargs"]
        settings = {find_column(name, dataset.schema.names) for name in named if name}
        return find_layout(dataset.schema, self.columns, media, settings, options.prompt.chat, dataset.behaviour)

    def column(self, name: str) -> str:
        return self.prefix + name

    def fields(self, fields: Iterable[pa.Field]) -> list[pa.Field]:
        return [each.with_name(self.column(each.name)) for each in fields]

    def values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """By their columns' names. A row has one error and one sample index, whichever step sets them."""
        return {name if name in ("error", "sample_index") else self.column(name): each for name, each in values.items()}

    def facts(self, facts: Mapping[str, Any]) -> dict[str, Any]:
        """For the job's identity, by the names that a user would know them by."""
        return {f"{key} of {self.name}" if self.prefix else key: value for key, value in facts.items()}

    def refuse_speech(self, verb: str) -> None:
        if self.checkpoint.family and self.checkpoint.family.speech:
            raise Refusal(f"{self.checkpoint.name} only transcribes, and cannot {verb}. Give that step a text model.")
