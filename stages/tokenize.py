"""The node that opens a task: it reads the task's keys, and turns each row into its prompt's token ids."""

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.config.node_options import node_groups, node_options, node_settings
from pipeline.core import machine
from pipeline.core.compatibility import MORE_MEDIA
from pipeline.core.options import Options
from pipeline.dag.graph import Graph, Node, is_a
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, RowError
from pipeline.media.item import MEDIA_CELL_TYPE, to_cell
from pipeline.openai.requests import LINES_IGNORED, cannot_follow_lines
from pipeline.plan.job import Job
from pipeline.plan.plan import PlannedTask, StagePlan, Upstream
from pipeline.plan.tasks import configure_task
from pipeline.prompts.builder import HISTORY, MapRows
from pipeline.prompts.media.columns import FOLDER
from pipeline.prompts.texts.format import Purpose
from pipeline.prompts.tokenized_prompt import Cells, TokenizedPrompt
from pipeline.tables.columns import cell_names, scratch_field, with_columns
from pipeline.tables.pieces import PIECE_TEXT
from pipeline.tasks.task import Task, TaskConfig, only_transcribes
from stages.prefill import Prefill

MEDIA_ROWS_AT_ONCE = 16  # a clip takes long to measure, and an interruption is noticed between batches
TRUNCATED = pa.field("prompt_truncated", pa.bool_())
GROUPS = ("model", "prompt", "media", "sampling", "classify", "embed", "rerank")
# The prompt options that set the chat format and not the question, so a task with its own prompt inherits them.
CHAT_CONTROLS = ("thinking", "chat_template", "chat_template_kwargs")
TASK_KEYS = (*GROUPS, "prefix", "when", "follows")


class Tokenize(Stage):
    """Renders and tokenises each prompt, with placeholders for its media. A row that skips the task gets null ids."""

    needs = ("row", "row_json", "folder", "error")
    purpose: Purpose = "reply"

    def __init__(self, job: Job, name: str, **settings: Any) -> None:
        super().__init__(job, name)
        self._node = name.removesuffix(".tokenize")
        self._settings = node_settings(self._node, settings, TASK_KEYS, "model step")

    @classmethod
    def serving(cls, purpose: Purpose) -> type["Tokenize"]:
        """The class that tokenises for this purpose. A model may have a different prompt for each purpose."""
        members = {"purpose": purpose, "__module__": cls.__module__}
        return cls if purpose == cls.purpose else type(cls.__name__, (cls,), members)

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """Take the purpose of the model stage that reads its prompts."""
        readers = (reader for reader in graph.nodes.values() if hasattr(reader.target, "make_task"))
        for reader in (reader for reader in readers if any(is_a(graph.nodes[name], Prefill) for name in reader.inputs)):
            if next((earlier for earlier in graph.before(reader) if is_a(earlier, Tokenize)), None) is node:
                return [replace(node, target=cls.serving(reader.target.purpose))]
        return [node]

    def plan(self, upstream: Upstream) -> StagePlan:
        config = self._configure(upstream)
        if config.input_kind == "request lines":
            earlier = {task.config.input_kind for task in upstream.tasks().values()}
            if "prompt" in self._settings or "rows" in earlier:
                raise Refusal(LINES_IGNORED)
        has_system = config.options.prompt.system is not None
        note = config.layout.note(config.dataset.schema.names, has_system) if config.layout else None
        facts, notes = config.chat.facts, [note] if note else []
        if config.modules:
            facts["sentence-transformers' files"] = config.modules.digest
        if text := config.text:
            facts |= {
                "prompt.max_length": text.max_length,
                "prompt.overflow": "truncate" if text.truncates else "error",
            }
            facts["instruction"] = text.instruction
            notes += text.notes
        fields = config.fields(_fields(config, notes))
        return StagePlan(fields, config=config, identity=config.identity(facts), notes=tuple(notes))

    def cells_read(self, upstream: Upstream) -> Sequence[str]:
        return ()  # the plan takes them from the task

    def run(self, batches: Batches) -> Batches:
        if not self._task.config.loader:
            yield from (self._with_prompts(batch, map) for batch in batches)
            return
        with ThreadPoolExecutor(machine.usable_cores(), self.name) as threads:
            for whole in batches:
                for start in range(0, len(whole), MEDIA_ROWS_AT_ONCE):
                    yield self._with_prompts(whole.slice(start, MEDIA_ROWS_AT_ONCE), threads.map)

    def _configure(self, upstream: Upstream) -> TaskConfig:
        job, settings = self.job, self._settings
        groups = node_groups(self._node, settings, GROUPS)
        options, follows = _task_options(job.options, self._node, groups), self._followed(upstream)
        model = job.models[follows.config.model_key] if follows else job.models.open(options)
        if follows:
            earlier, own = follows.config.options, settings["prompt"]
            kept = {name: getattr(earlier.prompt, name) for name in ("chat", *CHAT_CONTROLS) if name not in own}
            options = replace(options, prompt=replace(options.prompt, **kept), model=earlier.model)
        elif upstream.split and self.purpose != "rerank" and not (options.prompt.template or options.prompt.file):
            options = replace(options, prompt=replace(options.prompt, template=f"{{{{ {PIECE_TEXT.name} }}}}"))
        # A later question about an answer should not be refused for images that its model cannot see.
        is_blind = "prompt" in groups and not model.checkpoint.media
        is_new = model.checkpoint.media and not model.checkpoint.has_released_media
        if follows or is_blind or (is_new and not job.dataset.behaviour.has(MORE_MEDIA)):
            options = replace(options, media=replace(options.media, enabled=False))
        if job.options.media.enabled and not options.media.enabled:
            options = replace(options, dataset=replace(options.dataset, media=None))
        columns, prefix, when = cell_names(upstream.schema), str(settings.get("prefix", "")), settings.get("when")
        return configure_task(self._node, options, job.dataset, model, columns, prefix, when, follows, self.purpose)

    def _followed(self, upstream: Upstream) -> Task | None:
        """The task that the node's `follows` names."""
        given = self._settings
        if (name := given.get("follows")) is None:
            return None
        arriving = {stage.name for stage in upstream.sources() if not stage.plan.config}
        tasks = {name: task for name, task in upstream.tasks().items() if name in arriving}
        task = tasks.get(str(name))
        if task and task.config.input_kind == "speech":
            raise only_transcribes(task.config.checkpoint, "take a follow-up turn")
        if task and task.config.input_kind == "request lines":
            raise cannot_follow_lines(self._node)
        if not task or not task.spec.reply_column:
            names = ", ".join(sorted(name for name in tasks if tasks[name].spec.reply_column)) or "there is none"
            raise Refusal(f"dag.{self._node}.follows must name an earlier node that decodes or classifies: {names}.")
        changes_chat = not {"chat", "chat_template", "tools"}.isdisjoint(given.get("prompt", {}))
        if "model" in given or "media" in given or changes_chat or "prompt" not in given:
            raise Refusal(
                f"dag.{self._node} follows {name!r}, so it needs a prompt, and keeps that model, media and chat, "
                "with its template and tools."
            )
        return task

    @cached_property
    def _task(self) -> PlannedTask:
        return self.job.plan.tasks[self._node]

    def _rows(self, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        config = self._task.config
        adapters = config.adapters.columns if config.adapters else []
        rows = config.rows(batch, [*self._task.prompts.columns, *config.condition.columns, *adapters])
        if config.loader or adapters:
            folders = map(os.fsdecode, batch["folder"].to_pylist())
            rows = [row | {FOLDER: folder} for row, folder in zip(rows, folders, strict=True)]
        if config.follows:
            histories = self._histories(batch, config.follows)
            rows = [row | {HISTORY: history} for row, history in zip(rows, histories, strict=True)]
        return rows

    def _histories(self, batch: pa.RecordBatch, earlier: Task) -> Iterator[TokenizedPrompt | None]:
        """Each row's earlier prompt with its reply, or None if the earlier task did not answer it."""
        config, prompts = earlier.config, self.job.plan.tasks[earlier.config.name].prompts
        replies = batch[config.column(str(earlier.spec.reply_column))].to_pylist()
        rows = config.rows(batch, earlier.cells(prompts))
        for prompt, reply, row in zip(config.prompts_in(batch), replies, rows, strict=True):
            if prompt is None or reply is None:
                yield None
            else:
                yield TokenizedPrompt(earlier.history(prompt.tokens.tolist(), reply, row, prompts), prompt.media)

    def _build(
        self, rows: Sequence[Cells], errors: list[str | None], map_rows: MapRows
    ) -> tuple[list[TokenizedPrompt | None], list[str | None]]:
        """Each row's prompt and its error. The prompt is empty if the row has failed, and None if it is skipped."""
        config, asked = self._task.config, list[int]()
        prompts: list[TokenizedPrompt | None] = [None] * len(rows)
        for at, row in enumerate(rows):
            try:
                if not errors[at] and row.get(HISTORY, True) is not None and config.condition.holds(row):
                    asked.append(at)
            except RowError as failure:
                errors[at] = f"{self.name}: {failure}"
        for at, prompt in zip(asked, self._task.prompts.build_all([rows[at] for at in asked], map_rows), strict=True):
            try:
                if isinstance(prompt, RowError):
                    raise prompt
                prompts[at] = prompt._replace(adapter=config.adapters.of(rows[at])) if config.adapters else prompt
            except RowError as failure:
                errors[at] = f"{self.name}: {failure}"
        return [TokenizedPrompt([]) if error else prompt for prompt, error in zip(prompts, errors, strict=True)], errors

    def _with_prompts(self, batch: pa.RecordBatch, map_rows: MapRows) -> pa.RecordBatch:
        config, rows = self._task.config, self._rows(batch)
        prompts, errors = self._build(rows, batch["error"].to_pylist(), map_rows)
        media = [prompt.media if prompt else () for prompt in prompts]
        self.job.metrics.add(media_items=sum(map(len, media)) if config.loader else 0)
        values = {
            "input_ids": [prompt and prompt.ids for prompt in prompts],
            "num_input_tokens": [prompt and len(prompt.ids) for prompt in prompts],
            "media": list(map(to_cell, media)),
            "adapter": [str(prompt.adapter.folder) if prompt and prompt.adapter else None for prompt in prompts],
            "history_tokens": [len(row[HISTORY].ids) if row.get(HISTORY) else 0 for row in rows],
            "num_frames": [sum(len(item.frames) for item, _ in items) or None for items in media],
            "token_types": [prompt and prompt.token_types for prompt in prompts],
            "prompt_truncated": [prompt and prompt.truncated for prompt in prompts],
            "error": errors,
        }
        return with_columns(batch, self.planned.plan.adds, config.values(values))


def _task_options(job: Options, node: str, groups: Mapping[str, Any]) -> Options:
    """The options of one task: the job's, overridden by the groups that its node gives."""
    values = asdict(replace(job, dag={}))  # copying the DAG for each task would take quadratic time
    if "prompt" in groups:  # a new question does not inherit the job's stops, schema and samples
        kept = ("thinking",) if "path" in groups.get("model", {}) else CHAT_CONTROLS
        is_chat = groups["prompt"].get("chat", True)
        prompt = {key: values["prompt"][key] for key in kept} if is_chat else {}
        values |= {"prompt": prompt, "sampling": {"seed": job.sampling.seed}}
    if "path" in groups.get("model", {}):
        values |= {"model": {"precision": job.model.precision}, "media": {"enabled": job.media.enabled}}
    return node_options(node, values, groups)


def _fields(config: TaskConfig, notes: list[str]) -> list[pa.Field]:
    # The first release ran some models as text models, whose conversations must not gain a column.
    counts_frames = config.loader and (config.checkpoint.has_released_media or config.media_columns.needs)
    family = config.checkpoint.media if counts_frames else None
    is_marked = config.options.prompt.overflow == "truncate"
    if config.text and config.text.truncates and not is_marked:
        has_embedding_modules = config.modules and not config.modules.is_cross_encoder
        release_could_run = has_embedding_modules and not config.checkpoint.architecture.is_bidirectional
        is_marked = not release_could_run or config.is_name_free(TRUNCATED, notes)
    optional = {
        scratch_field("media", MEDIA_CELL_TYPE): config.has_media,
        scratch_field("history_tokens", pa.int32()): config.follows,
        scratch_field("adapter", pa.string()): config.adapters,
        pa.field("num_frames", pa.int32()): family and "video" in family.accepted_media.kinds,
        scratch_field("token_types", pa.large_binary()): config.has_pairs,
        TRUNCATED: is_marked,
    }
    always = scratch_field("input_ids", pa.large_list(pa.int32())), pa.field("num_input_tokens", pa.int32())
    return [*always, *(field for field, is_added in optional.items() if is_added)]
