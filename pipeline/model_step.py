"""One question to a model: what the stages from its prompt to its answer share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.answers.choices import read_choices
from pipeline.errors import Refusal
from pipeline.model_host import ModelHost
from pipeline.openai.requests import RequestPrompts, is_request_file
from pipeline.options import Options
from pipeline.prompts.builder import PromptBuilder
from pipeline.prompts.built import Cells
from pipeline.prompts.column_names import find_column
from pipeline.prompts.follow_up import FollowUpBuilder
from pipeline.prompts.media_columns import MediaColumns
from pipeline.prompts.row_adapters import RowAdapters
from pipeline.prompts.speech import SpeechPrompts
from pipeline.tables.dataset import Dataset

TURN_TOKENS = 32  # more than a chat template puts around a question


@dataclass(frozen=True)
class Reply:
    """How a follow-up turn finds the tokens of a step's answer."""

    column: str
    tokens: Callable[[Any, Cells, list[int]], list[int]]  # from that column's value, the row, and its prompt
    cells: Sequence[str] = ()  # those of the row that it reads


class ModelStep:
    def __init__(
        self,
        name: str,
        options: Options,
        host: ModelHost,
        dataset: Dataset,
        columns: Sequence[str],
        prefix: str = "",
        follows: "ModelStep | None" = None,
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
        has_messages = self.takes_requests or find_column("messages", dataset.schema.names)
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

    def reads(self, option: str) -> bool:
        is_shown = option == "classify.choices" and "choices" in self.prompts.constants
        return is_shown or not self.groups_used.isdisjoint([option, option.partition(".")[0]])

    def _builder(self, room: int) -> PromptBuilder | SpeechPrompts | RequestPrompts:
        family, options, checkpoint = self.checkpoint.family, self.options.prompt, self.checkpoint
        if family and family.speech and self.loader:
            return SpeechPrompts(options, family, self.media_columns, self.loader)
        media = (self.media_columns, self.loader) if self.loader else None
        if self.takes_requests:
            return RequestPrompts(options, checkpoint, media, room)
        constants = {"choices": self.choices} if self.choices else {}
        builder = FollowUpBuilder if self.follows else PromptBuilder
        return builder(options, checkpoint, self.columns, self._dataset.text_columns, media, room, constants)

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
