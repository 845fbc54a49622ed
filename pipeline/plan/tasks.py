"""Works out where each task's prompts come from, and makes the builders that turn rows into prompts."""

from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa

from pipeline.core.options import Options
from pipeline.errors import Refusal
from pipeline.inputs.dataset import Dataset
from pipeline.media.source import Source
from pipeline.openai.line import read_line
from pipeline.openai.requests import LINES_IGNORED, RequestPrompts, is_request_file
from pipeline.plan.model_pool import PooledModel
from pipeline.plan.plan import PlannedTask, StagePlan
from pipeline.plan.text_input import check_suits, modules_for, text_sources
from pipeline.prompts.builder import FollowUpBuilder, FromCell, PromptBuilder, Prompts
from pipeline.prompts.chat.formatter import Chat
from pipeline.prompts.columns.adapters import RowAdapters
from pipeline.prompts.columns.layouts import Layout, find_layout
from pipeline.prompts.columns.names import find_column
from pipeline.prompts.media.columns import MediaColumns
from pipeline.prompts.media.speech import SpeechPrompts
from pipeline.prompts.templates.row_template import Condition
from pipeline.prompts.texts.builder import TextPrompts
from pipeline.prompts.texts.format import Purpose, text_format
from pipeline.prompts.tokenized_prompt import Cells
from pipeline.tasks.choices import Choices, find_choices_column, read_choices
from pipeline.tasks.row_choices import read_cell
from pipeline.tasks.task import InputKind, Task, TaskConfig, TaskSpec, only_transcribes

TURN_TOKENS = 32  # more than a chat template puts around a question


def configure_task(
    name: str,
    options: Options,
    dataset: Dataset,
    model: PooledModel,
    columns: Sequence[str],
    prefix: str,
    when: object,
    follows: Task | None,
    purpose: Purpose = "reply",
) -> TaskConfig:
    """Settle everything about a task that does not depend on what it asks. `when` is its node's condition."""
    checkpoint, names = model.checkpoint, dataset.schema.names
    choices = read_choices(options.classify.choices, columns)
    has_lines = is_request_file(dataset.schema, options.prompt) and not follows
    kind: InputKind = "request lines" if has_lines else "rows"
    if checkpoint.transcription:
        if has_lines:
            raise only_transcribes(checkpoint, "answer request lines")
        kind = "speech"
    if has_lines:
        purpose = "embed"  # the only lines that may be given as plain text
    if kind != "speech":
        check_suits(purpose, options, checkpoint)
    if purpose == "classify" and (labels := checkpoint.labels) and labels.problem != "regression":
        choices = choices or Choices(labels.names)

    adapters = follows.config.adapters if follows else None
    if options.model.is_adapted and not follows:
        adapters = RowAdapters(options.model, checkpoint, names, dataset.folder)

    # Hugging Face's folders of media list their files in a table of this name.
    is_listing = bool(checkpoint.media) and all(file.name.startswith("metadata.") for file in dataset.files)
    media_columns = MediaColumns(options, names, dataset.folder, dataset.is_media, is_listing)
    media_columns.check(checkpoint, (file.path for file in dataset.files))
    layout = None
    has_template = options.prompt.template is not None or options.prompt.file is not None
    if kind == "rows" and not has_template and not follows and purpose != "rerank":
        layout = _find_layout(options, dataset, columns, media_columns.needs if checkpoint.media else [])
    modules, text = None, None
    if kind != "speech":
        modules = modules_for(purpose, checkpoint, dataset.behaviour)
        needs_chat = "a follow-up turn" if follows else "media" if media_columns.needs else None
        if sources := text_sources(purpose, options, checkpoint, modules, columns, layout, needs_chat):
            text = text_format(purpose, options, checkpoint, modules, sources, has_lines)
    has_conversations = bool(layout and layout.messages)
    chat_columns = () if has_lines or text else names
    chat = Chat(options.prompt, checkpoint, chat_columns, has_conversations, dataset.behaviour, bool(follows))
    has_messages = has_lines or has_conversations or find_column("messages", names)
    loads_media = kind == "speech" or media_columns.needs or (options.media.enabled and has_messages)
    loader = model.media_loader(dataset.folder) if checkpoint.media and loads_media else None
    if loader and media_columns.needs:
        loader.is_needed = True
    return TaskConfig(
        name=name,
        prefix=prefix,
        options=options,
        dataset=dataset,
        input_kind=kind,
        columns=tuple(columns),
        model_key=model.key,
        checkpoint=checkpoint,
        chat=chat,
        layout=layout,
        modules=modules,
        text=text,
        choices=choices,
        choices_column=find_choices_column(options.classify, columns),
        adapters=adapters,
        media_columns=media_columns,
        loader=loader,
        has_media=bool(loader or (follows and follows.config.has_media)),
        follows=follows,
        condition=Condition(when, f"dag.{name}.when", columns),
        is_conditional=when is not None or bool(follows and follows.config.is_conditional),
    )


def plan_tasks(stages: Sequence[StagePlan]) -> dict[str, PlannedTask]:
    """Give each task its prompt builder. Later tasks come first, since a prompt leaves room for the turns after it."""
    configs = [stage.config for stage in stages if stage.config]
    if not configs:
        raise Refusal("The DAG has no model step.")
    by_prefix: dict[str, str] = {}
    for config in configs:  # the fingerprint tells tasks apart by it, even if one's columns have been gathered
        if (other := by_prefix.setdefault(config.prefix, config.name)) != config.name:
            raise Refusal(f"The model steps {other!r} and {config.name!r} have the same `prefix`. Give one another.")
    tasks = {stage.task.config: stage.task for stage in stages if stage.task}
    planned, later_tokens = {}, defaultdict[TaskConfig, int](int)
    for config in reversed(configs):
        task = tasks.get(config)  # None if no model stage reads the tokenize node
        if not task and config.input_kind == "request lines":
            raise Refusal(LINES_IGNORED)
        spec, chat = (task.spec, task.chat) if task else (TaskSpec(), config.chat)
        room = spec.answer_tokens + later_tokens[config]
        prompts = _prompt_builder(config, chat, room)
        context = config.checkpoint.architecture.context_length
        prompt_tokens = config.text.max_length if config.text else context - max(min(room, context // 2), 1)
        planned[config.name] = PlannedTask(config, spec, chat, prompts, prompt_tokens)
        if config.follows:
            turn, earlier = TURN_TOKENS + len((prompts.source or "").encode()), config.follows.config
            later_tokens[earlier] = max(later_tokens[earlier], turn + room)
    return dict(reversed(planned.items()))


def media_of(config: TaskConfig, row: Cells) -> list[Source]:
    """The media that a row names, in its columns and in its conversation."""

    def conversation() -> object:
        if config.input_kind == "request lines":
            return read_line(row).body.get("messages")
        if config.layout and config.layout.messages:
            return config.layout.messages(row)
        return row.get(find_column("messages", config.dataset.schema.names) or "")

    return config.media_columns.all_sources(row, conversation)


def _prompt_builder(config: TaskConfig, chat: Chat, room: int) -> Prompts:
    """`room` is how many tokens of the context a truncated prompt leaves free."""
    options, checkpoint = config.options.prompt, config.checkpoint
    media = (config.media_columns, config.loader) if config.loader else None
    if config.input_kind == "speech":
        assert checkpoint.media and media
        return SpeechPrompts(options, checkpoint.media, *media)
    if config.input_kind == "request lines":
        return RequestPrompts(config, room)
    if config.text:
        return TextPrompts(config.text, options, checkpoint, config.columns)
    builder = FollowUpBuilder if config.follows else PromptBuilder
    return builder(options, checkpoint, config.columns, media, room, _choice_variables(config), chat, config.layout)


def _choice_variables(config: TaskConfig) -> Cells:
    """What templates see of the choices. A row's own are a list under their column's name too, unless a struct."""
    if not (column := config.choices_column):
        return {"choices": config.choices} if config.choices else {}
    listed = FromCell(column, lambda cell: read_cell(cell, column))
    own = FromCell(column, lambda cell: cell if isinstance(cell, dict) else read_cell(cell, column))
    return {"choices": listed, column: own}


def _find_layout(options: Options, dataset: Dataset, columns: Sequence[str], media: list[str]) -> Layout | None:
    """Which columns make the prompt of a task without a template. A column that holds a setting is no candidate."""
    named = [value for key, value in vars(options.sampling).items() if key.endswith("_column")]
    named += [options.evaluate.gold, options.model.adapter_column, options.classify.choices_column]
    named += ["tools", "chat_template_kwargs"]
    settings = {find_column(name, dataset.schema.names) for name in named if name}
    pair = find_column(options.classify.text_pair, columns) if options.classify.text_pair else None
    schema = pa.schema(field for field in dataset.schema if field.name != pair)
    columns = [name for name in columns if name != pair]
    return find_layout(schema, columns, media, settings, options.prompt.chat, dataset.behaviour)
