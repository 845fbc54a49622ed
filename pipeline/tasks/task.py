"""A task is one question that the DAG asks a model about every row. This file has what all kinds of task share."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import pyarrow as pa

from pipeline.core.options import Options
from pipeline.engine.params import Params, Prompt
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.media.item import from_cell
from pipeline.media.loader import MediaLoader
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.pooled.sentence_modules import SentenceModules
from pipeline.prompts.builder import Prompts
from pipeline.prompts.chat.formatter import Chat, given_chat_options
from pipeline.prompts.columns.adapters import RowAdapters
from pipeline.prompts.columns.layouts import Layout
from pipeline.prompts.media.columns import MediaColumns
from pipeline.prompts.templates.row_template import Condition
from pipeline.prompts.texts.format import TextFormat
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tables.columns import cells
from pipeline.tables.nulls import without_nulls
from pipeline.tasks.choices import Choices
from pipeline.tasks.row_choices import read_cell

Sample = dict[str, Any]  # one sample's values, by column name without the task's prefix
Requests = list[tuple[Prompt, Params]]
# What a task's prompts are made from: rows, the recordings of a model that only transcribes, or the lines of an OpenAI
# batch file. Planning chooses it once, from the model and the dataset.
InputKind = Literal["rows", "speech", "request lines"]


@dataclass(frozen=True, eq=False)
class TaskConfig:
    """A task's model, options and inputs, as its tokenize node sets them."""

    name: str
    prefix: str  # of its columns
    options: Options
    dataset: Dataset
    input_kind: InputKind
    columns: tuple[str, ...]  # what a template may use: the dataset's columns, and those of earlier nodes
    model_key: Hashable  # in the run's pool of models
    checkpoint: Checkpoint
    chat: Chat
    layout: Layout | None  # if the prompt comes straight from columns
    modules: SentenceModules | None  # if sentence-transformers saved the model for this kind of task
    text: TextFormat | None  # if the model is given plain texts, and not a language model's prompt
    choices: Choices
    choices_column: str | None  # if each row has its own instead
    adapters: RowAdapters | None
    media_columns: MediaColumns
    loader: MediaLoader | None
    has_media: bool  # its own, or from the conversation that it follows
    follows: "Task | None"
    condition: Condition
    is_conditional: bool  # some rows may skip it

    @property
    def has_pairs(self) -> bool:
        return bool(self.text and len(self.text.sources) == 2)

    def column(self, name: str) -> str:
        return self.prefix + name

    def fields(self, fields: Iterable[pa.Field]) -> tuple[pa.Field, ...]:
        return tuple(field.with_name(self.column(field.name)) for field in fields)

    def values(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """The values by their prefixed names. A row has one error and one sample index, whichever task sets them."""
        return {name if name in ("error", "sample_index") else self.column(name): values[name] for name in values}

    def identity(self, entries: Mapping[str, Any]) -> Mapping[str, Any]:
        """Entries for the job's fingerprint, named for this task if it has a prefix."""
        return MappingProxyType({f"{key} of {self.name}" if self.prefix else key: entries[key] for key in entries})

    def choices_of(self, row: Cells) -> Choices:
        """The row's own choices, or else those that all rows have. Raises `RowError`."""
        return read_cell(row.get(self.choices_column), self.choices_column) if self.choices_column else self.choices

    def is_name_free(self, field: pa.Field, notes: list[str]) -> bool:
        """Whether to add a column that the first release lacked. If the input has its name, it is left out with a note.

        A job with newer chat options always adds the column, and a clash is then refused.
        """
        prompt, output = self.options.prompt, self.options.output
        name = (output.prefix or "") + self.column(field.name)
        kept = self.dataset.schema.names if output.keep is None else output.keep
        if given_chat_options(prompt) or name.casefold() not in map(str.casefold, kept):
            return True
        notes.append(f"The input has a column {name!r}, so the model's is left out. Set output.prefix for both.")
        return False

    def rows(self, batch: pa.RecordBatch, names: Sequence[str]) -> list[dict[str, Any]]:
        """Each row's named cells. Arrow gives a struct the keys of all its column's, so a chat's nulls are dropped."""
        rows = cells(batch, names)
        chats = ["body"] if self.input_kind == "request lines" else list(self.chat.columns)
        if self.layout and self.layout.messages:
            chats.append(self.layout.column)
        chats = [name for name in chats if name in names]
        if chats and batch["row_json"].null_count == len(batch):  # a null in JSON is the user's own
            for row in rows:
                row |= {name: without_nulls(row[name]) for name in chats}
        return rows

    def prompts_in(self, batch: pa.RecordBatch) -> Iterator[Prompt | None]:
        """Each row's prompt, from the tokenize stage's columns. None for a row that has failed or skips the task."""
        adapters, nothing = self.adapters, [None] * len(batch)
        media = batch[self.column("media")].to_pylist() if self.has_media else nothing
        folders = batch[self.column("adapter")].to_pylist() if adapters else nothing
        types = batch[self.column("token_types")].to_pylist() if self.has_pairs else nothing
        rows = zip(batch[self.column("input_ids")], media, folders, types, batch["error"].to_pylist(), strict=True)
        for ids, items, folder, token_types, error in rows:
            if error or not ids.is_valid:
                yield None
            else:
                adapter = adapters.open(folder) if adapters and folder else None
                yield Prompt(ids.values.to_numpy(), from_cell(items) if items else (), adapter, token_types or ())


class TaskSpec(NamedTuple):
    """What planning needs to know of a task. Column names are without its prefix."""

    fields: tuple[pa.Field, ...] = ()
    answer_column: str = ""
    reply_column: str | None = None  # what a follow-up turn goes on from, if one can
    option_groups: tuple[str, ...] = ()  # the groups or single options that it reads, besides `prompt` and `media`
    samples: int = 1  # for each prompt
    requests: int | None = None  # the most that a row's prompt becomes in the engine, if that is known
    answer_tokens: int = 0  # the most that an answer takes of the context
    answer_bytes: int = 0  # an estimate, for sizing windows
    reads_every_position: bool = False  # so a prompt is computed again even if its KV is cached
    openai_body: str | None = None  # what `output.format=openai` makes of an answer, if it can
    identity: Mapping[str, Any] = MappingProxyType({})
    notes: tuple[str, ...] = ()


class Task(ABC):
    """What to ask the engine for a row, and how its output becomes columns. A constructor checks the options."""

    params: Params  # of a task that asks the same of every row
    needs_logits = True
    failure: Mapping[str, Any] = MappingProxyType({})  # a failed row's values, where they are not null

    def __init__(self, config: TaskConfig, spec: TaskSpec, chat: Chat | None = None) -> None:
        self.config, self.spec, self.chat = config, spec, chat or config.chat

    def prepare(self) -> None:  # noqa: B027
        """Read what the task itself needs of the weights, before the model loads. Raises `Refusal`."""

    def cells(self, prompts: Prompts) -> Sequence[str]:
        """The cells of a row that `requests` and `history` read."""
        return prompts.settings_columns

    def requests(self, prompt: Prompt, row: Cells, prompts: Prompts, noise_key: str) -> tuple[Requests, Any]:
        """What to give the engine for a row, and a state to keep for `read`. Raises `RowError`."""
        return [(prompt, self.params)], None

    @abstractmethod
    def read(self, output: RequestOutput, state: Any) -> list[Sample]:
        """The values of each of the row's samples."""

    def usage(self, output: RequestOutput, state: Any) -> dict[str, int]:
        """What the row adds to the job's metrics."""
        return {"input_tokens": output.samples[0].prompt_length, "cached_tokens": output.num_cached_tokens()}

    def history(self, prompt: list[int], reply: Any, row: Cells, prompts: Prompts) -> list[int]:
        """The tokens of a prompt and its reply, for a follow-up turn. Only a task with a `reply_column` has them."""
        raise NotImplementedError


def only_transcribes(checkpoint: Checkpoint, verb: str) -> Refusal:
    return Refusal(f"{checkpoint.name} only transcribes, and cannot {verb}. Give that step a text model.")
