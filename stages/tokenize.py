import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import pyarrow as pa

from pipeline.config.steps import CHAT_CONTROLS, GROUPS, step_options
from pipeline.core import machine
from pipeline.dag.stage import Batches, Stage
from pipeline.errors import Refusal, RowError, suggestion
from pipeline.media.item import PLACED_TYPE, from_cell, to_cell
from pipeline.plan.job import Job
from pipeline.plan.task import Task
from pipeline.prompts.built import Built, Cells
from pipeline.prompts.follow_up import HISTORY
from pipeline.prompts.media_columns import FOLDER
from pipeline.prompts.template import Condition
from pipeline.tables.columns import cell_names, scratch, with_columns

FIELDS = (scratch("input_ids", pa.large_list(pa.int32())), pa.field("num_input_tokens", pa.int32()))
MEDIA = scratch("media", PLACED_TYPE)
ADAPTER = scratch("adapter", pa.string())
HISTORY_TOKENS = scratch("history_tokens", pa.int32())
NUM_FRAMES = pa.field("num_frames", pa.int32())
TRUNCATED = pa.field("prompt_truncated", pa.bool_())
MEDIA_ROWS_AT_ONCE = 16  # a clip takes long to measure, and an interruption is noticed between batches
STEP_KEYS = (*GROUPS, "prefix", "when", "follows")


class Tokenize(Stage):
    """Opens a model step. Renders each row's prompt, pads it with its media's placeholders, and makes token ids.

    A row that the step skips gets null ids.
    """

    needs = ("row", "row_json", "folder", "error")

    def __init__(self, job: Job, name: str, **settings: Any) -> None:
        super().__init__(job, name)
        self._node = name.removesuffix(".tokenize")
        for key in settings.keys() - STEP_KEYS:
            raise Refusal(f"dag.{self._node}.{key} is not a setting of a model step.{suggestion(key, STEP_KEYS)}")
        self._settings = {key: value for key, value in settings.items() if value is not None}

    def plan(self, schema: pa.Schema) -> pa.Schema:
        self.check_needs(schema)
        self.step = step = self._open_step(cell_names(schema))
        step.is_conditional |= "when" in self._settings
        self.job.steps.append(step)
        self.job.facts |= step.facts(step.chat.facts)
        has_system = step.options.prompt.system is not None
        if step.layout and (note := step.layout.note(self.job.dataset.schema.names, has_system)):
            self.job.notes.append(note)
        self._condition = Condition(self._settings.get("when"), f"dag.{self._node}.when", step.columns)
        family = step.checkpoint.family if step.loader else None
        fields = [*FIELDS, *[MEDIA] * step.has_media, *[HISTORY_TOKENS] * bool(step.follows)]
        fields += [ADAPTER] * bool(step.adapters) + [NUM_FRAMES] * bool(family and "video" in family.senses.kinds)
        self.adds = step.fields(fields + [TRUNCATED] * (step.options.prompt.overflow == "truncate"))
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        if not self.step.loader:
            yield from (self._with_prompts(batch, map) for batch in batches)
            return
        with ThreadPoolExecutor(machine.usable_cores(), self.name) as threads:
            for whole in batches:
                for start in range(0, len(whole), MEDIA_ROWS_AT_ONCE):
                    yield self._with_prompts(whole.slice(start, MEDIA_ROWS_AT_ONCE), threads.map)

    def _open_step(self, columns: list[str]) -> Task:
        job, settings = self.job, self._settings
        groups = {name: settings[name] for name in GROUPS if name in settings}
        options, follows = step_options(job.options, self._node, groups), self._followed()
        host = follows.host if follows else job.host(options)
        if follows:
            earlier, own = follows.options.prompt, settings["prompt"]
            kept = {key: getattr(earlier, key) for key in ("chat", *CHAT_CONTROLS) if key not in own}
            prompt = replace(options.prompt, **kept)
            options = replace(options, prompt=prompt, model=follows.options.model)
        # A later question about an answer should not be refused for the pictures that its model cannot see.
        if follows or ("prompt" in groups and not host.checkpoint.family):
            options = replace(options, media=replace(options.media, enabled=False))
        if job.options.media.enabled and not options.media.enabled:
            options = replace(options, dataset=replace(options.dataset, media=None))
        prefix = str(settings.get("prefix", ""))
        return Task(self._node, options, host, job.dataset, columns, prefix, follows)

    def _followed(self) -> Task | None:
        if (name := self._settings.get("follows")) is None:
            return None
        answering = {each.name: each.step for each in self.before if each.runs_model and each.answer}
        if str(name) not in answering or not answering[name].reply:
            names = ", ".join(sorted(name for name, step in answering.items() if step.reply)) or "there is none"
            raise Refusal(f"dag.{self._node}.follows must name an earlier node that decodes or classifies: {names}.")
        given = self._settings
        changes_chat = not {"chat", "chat_template", "tools"}.isdisjoint(given.get("prompt", {}))
        if "model" in given or "media" in given or changes_chat or "prompt" not in given:
            raise Refusal(
                f"dag.{self._node} follows {name!r}, so it needs a prompt, and keeps that model, media and chat, "
                "with its template and tools."
            )
        answering[name].refuse_speech("take a follow-up turn")
        return answering[name]

    def _rows(self, batch: pa.RecordBatch) -> list[dict[str, Any]]:
        adapters = self.step.adapters.columns if self.step.adapters else []
        rows = self.step.rows(batch, [*self.step.prompts.columns, *self._condition.columns, *adapters])
        if self.step.loader or adapters:
            folders = map(os.fsdecode, batch["folder"].to_pylist())
            rows = [row | {FOLDER: folder} for row, folder in zip(rows, folders, strict=True)]
        if earlier := self.step.follows:
            rows = [row | {HISTORY: each} for row, each in zip(rows, _histories(batch, earlier), strict=True)]
        return rows

    def _build(self, row: Cells, error: str | None) -> tuple[Built | None, str | None]:
        try:
            if error or row.get(HISTORY, True) is None or not self._condition.holds(row):
                return Built([]) if error else None, error
            prompt, adapters = self.step.prompts.build(row), self.step.adapters
            return prompt._replace(adapter=adapters.of(row)) if adapters else prompt, None
        except RowError as fault:
            return Built([]), f"{self.name}: {fault}"

    def _with_prompts(self, batch: pa.RecordBatch, each_of: Any) -> pa.RecordBatch:
        rows = self._rows(batch)
        prompts, errors = zip(*each_of(self._build, rows, batch["error"].to_pylist()), strict=True)
        media = [prompt.media if prompt else () for prompt in prompts]
        self.job.metrics.add(media_items=sum(map(len, media)) if self.step.loader else 0)
        values = {
            "input_ids": [prompt and prompt.ids for prompt in prompts],
            "num_input_tokens": [prompt and len(prompt.ids) for prompt in prompts],
            "media": list(map(to_cell, media)),
            "adapter": [str(prompt.adapter.folder) if prompt and prompt.adapter else None for prompt in prompts],
            "history_tokens": [len(row[HISTORY].ids) if row.get(HISTORY) else 0 for row in rows],
            "num_frames": [sum(len(item.frames) for item, _ in each) or None for each in media],
            "prompt_truncated": [prompt and prompt.truncated for prompt in prompts],
            "error": errors,
        }
        return with_columns(batch, self.adds, self.step.values(values))


def _histories(batch: pa.RecordBatch, step: Task) -> list[Built | None]:
    """None for a row that `step` did not answer."""
    assert step.reply
    prompts, replies = batch[step.column("input_ids")].to_pylist(), batch[step.reply.column].to_pylist()
    media = batch[step.column("media")].to_pylist() if step.has_media else [[]] * len(batch)
    cells = step.rows(batch, [*step.reply.cells, *step.prompts.settings_columns])
    rows = zip(prompts, replies, media, cells, batch["error"].to_pylist(), strict=True)
    return [
        None if reply is None or error else Built(step.reply.history(reply, row, ids), tuple(from_cell(items)))
        for ids, reply, items, row, error in rows
    ]
