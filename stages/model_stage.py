"""The stage that runs a task on its model. Decode, Classify, Embed and the others differ only in their task."""

import time
from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.dag.build import instantiate
from pipeline.dag.graph import Graph, Node, is_a
from pipeline.dag.stage import Batches, Stage
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.heads import fault_in_config
from pipeline.openai.requests import LINES_IGNORED
from pipeline.plan.job import Job
from pipeline.plan.model_pool import PooledModel
from pipeline.plan.plan import StagePlan, Upstream
from pipeline.prompts.texts.format import Purpose
from pipeline.tables.columns import with_columns
from pipeline.tables.repeats import repeated
from pipeline.tasks.task import Requests, Sample, Task, TaskConfig, only_transcribes
from stages.prefill import Prefill
from stages.prefix_match import PrefixMatch
from stages.tokenize import Tokenize

FIELDS = (
    pa.field("num_cached_tokens", pa.int32()),
    pa.field("queue_seconds", pa.float32()),
    pa.field("prefill_seconds", pa.float32()),
)
NO_ROWS = pa.record_batch([])
ROWS_AT_ONCE = 256
MEDIA_ROWS_AT_ONCE = 16  # a long recording is hundreds of requests
MIN_WAITING_BYTES = 8 * 2**20  # so that a small window does not leave the engine's steps half empty

Waiting = tuple[pa.RecordBatch, int, Any]  # a row in the engine, its sample index, and the state from `Task.requests`
Finished = list[tuple[pa.RecordBatch, int, list[Sample]]]  # rows, each with its sample index and its new samples


class ModelStage(Stage):
    """Sends the engine a request for each row, and yields rows as they finish. It includes its prefill node."""

    runs_model = True
    purpose: Purpose = "reply"

    def __init__(self, job: Job, name: str, prefill: Node) -> None:
        super().__init__(job, name)
        self._prefill: Prefill = instantiate(prefill, job)
        self._waiting: dict[int, Waiting] = {}  # by request id

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """Absorb the prefill node before this one. If there is none, add the tokenize, sort and prefill nodes."""
        if prefill := next((graph.nodes[name] for name in node.inputs if is_a(graph.nodes[name], Prefill)), None):
            if node.settings:
                raise Refusal(f"dag.{node.name}.{min(node.settings)} belongs on the tokenize node that opens its step.")
            return [replace(node, inputs=prefill.inputs, settings={"prefill": prefill})]
        # Sorting would hold every row back until its window had passed the earlier tasks.
        sort = not any(is_a(earlier, ModelStage) or is_a(earlier, Prefill) for earlier in graph.before(node))
        settings = {"prefix": f"{node.name}_", **node.settings}
        tokenize = Node(f"{node.name}.tokenize", Tokenize.serving(cls.purpose), node.inputs, settings)
        match = Node(f"{node.name}.prefix_match", PrefixMatch, (tokenize.name,), {"sort": sort})
        prefill = Node(f"{node.name}.prefill", Prefill, (match.name,), {})
        return [tokenize, match, replace(node, inputs=prefill.inputs, settings={"prefill": prefill})]

    @abstractmethod
    def make_task(self, config: TaskConfig) -> Task: ...

    def plan(self, upstream: Upstream) -> StagePlan:
        config = upstream.task_config(self._prefill.name)
        task, checkpoint = self.make_task(config), config.checkpoint
        if task.needs_logits and (problem := fault_in_config(checkpoint.name, checkpoint.config)):
            raise Refusal(f"{problem}.")
        adds, answer = config.fields([*task.spec.fields, *FIELDS]), config.column(task.spec.answer_column)
        fused = (self._prefill.name,)
        return StagePlan(adds, answer, task=task, fused=fused, identity=task.spec.identity, notes=task.spec.notes)

    def summary(self) -> dict[str, Any]:
        return self._prefill.summary()

    def run(self, batches: Batches) -> Batches:
        config = self._task.config
        if self._task.needs_logits and (problem := config.checkpoint.head_fault):  # planning fetches no weights
            raise Refusal(f"{problem}.")
        self._task.prepare()
        start = time.perf_counter()
        self.job.load_models()  # loaded this late so that the earlier stages work meanwhile
        self.job.metrics.stage_seconds[self.name] -= time.perf_counter() - start
        rows_at_once = MEDIA_ROWS_AT_ONCE if config.has_media else ROWS_AT_ONCE
        for batch in (whole.slice(at, rows_at_once) for whole in batches for at in range(0, len(whole), rows_at_once)):
            yield from self._as_batches(self._add_requests(batch) + self._collect())
            while self._is_full(batch):
                yield from self._advance()
        while self._waiting:
            yield from self._advance()
        self._model.engine.cache.flush(is_last=True)

    @cached_property
    def _task(self) -> Task:
        assert self.planned.plan.task
        return self.planned.plan.task

    @cached_property
    def _model(self) -> PooledModel:
        return self.job.models[self._task.config.model_key]

    @cached_property
    def _shares_engine(self) -> bool:
        key = self._task.config.model_key
        return any(earlier.config.model_key == key for earlier in self.planned.upstream.tasks().values())

    @cached_property
    def _is_followed(self) -> bool:
        return any(task.config.follows is self._task for task in self.job.plan.tasks.values())

    @cached_property
    def _is_read_again(self) -> bool:
        return self.job.plan.is_read_again(self._task)

    def _is_full(self, batch: pa.RecordBatch) -> bool:
        """Whether to run the engine before taking more rows. Waiting rows are taken to be the size of this batch's."""
        waiting, options = len(self._waiting), self.job.options
        max_running = options.scheduler.max_running * options.hardware.expert_parallel
        window_bytes = options.prefix_match.window_size
        if waiting * batch.nbytes > max(window_bytes, MIN_WAITING_BYTES) * len(batch):
            return True
        if self._shares_engine:
            # An earlier task drives this engine. Its answers must come here at once, while their prefixes are cached.
            return waiting > 2 * max_running
        # Duplicates wait here and not in the engine's queue, and their other columns may be large.
        most = max(4 * max_running, window_bytes * len(batch) // batch.nbytes)
        return waiting > 0 and (not self._model.engine.wants_rows or waiting > most)

    def _add_requests(self, batch: pa.RecordBatch) -> Finished:
        """Give the rows to the engine. Returns those that need no answer, since they have failed or are skipped."""
        task, config, passed = self._task, self._task.config, []
        prompts = self.job.plan.tasks[config.name].prompts
        rows = config.rows(batch, task.cells(prompts))
        columns = [batch[name].to_pylist() for name in ("noise_id", "sample_index", "error")]
        for at, (prompt, noise_id, sample, error) in enumerate(zip(config.prompts_in(batch), *columns, strict=True)):
            if prompt:
                noise_key = f"{self.name}/{noise_id}.{sample}" if sample else f"{self.name}/{noise_id}"
                try:
                    requests, state = task.requests(prompt, rows[at], prompts, noise_key)
                except RowError as failure:
                    error = f"{self.name}: {failure}"
                else:
                    self._waiting[self._submit(requests)] = batch.slice(at, 1), sample, state
                    continue
            values = {**task.failure, "error": error} if error else {}
            passed.append((batch.slice(at, 1), sample, [values] * task.spec.samples))
        return passed

    def _submit(self, requests: Requests) -> int:
        """A follow-up turn goes to the front of the queue, while its history is still cached."""
        engine, first = self._model.engine, bool(self._task.config.follows)
        for prompt, _ in requests:
            prompt.is_continued, prompt.will_return = self._is_followed, self._is_read_again
        return engine.add_request(*requests[0], first) if len(requests) == 1 else engine.add_requests(requests, first)

    def _advance(self) -> Batches:
        """Run one step, unless rows have already finished. Time spent on prompts is credited to the prefill node."""
        if not (finished := self._collect()):
            engine, seconds = self._model.engine, self.job.metrics.stage_seconds
            before = engine.prompt_seconds
            self._model.step()
            seconds[self._prefill.name] += engine.prompt_seconds - before
            seconds[self.name] -= engine.prompt_seconds - before
            finished = self._collect()
        return self._as_batches(finished)

    def _collect(self) -> Finished:
        finished = []
        for output in self._model.take_finished(self._waiting):
            row, sample_index, state = self._waiting.pop(output.request_id)
            samples = enumerate(self._task.read(output, state))
            finished.append((row, sample_index, [self._with_timings(sample, output, at) for at, sample in samples]))
            self.job.metrics.add(**self._task.usage(output, state))
        return finished

    def _with_timings(self, sample: Sample, output: RequestOutput, index: int) -> Sample:
        request = output.samples[index]
        queued, prefill, decode = request.seconds()
        error = sample.get("error") or request.error
        return sample | {
            "error": f"{self.name}.{error}" if error and self._task.config.prefix else error,
            "num_cached_tokens": output.num_cached_tokens(index),
            "queue_seconds": queued,
            "prefill_seconds": prefill,
            "decode_seconds": decode,
        }

    def _as_batches(self, finished: Finished) -> Batches:
        """Repeat each row for its samples, and add their columns."""
        if not finished:
            yield NO_ROWS  # lets the executor cancel
            return
        config, count = self._task.config, self._task.spec.samples
        names = ["error", *(field.name.removeprefix(config.prefix) for field in self.planned.plan.adds)]
        samples = [sample for _, _, of_row in finished for sample in of_row]
        indexes = [index * count + at for _, index, _ in finished for at in range(count)]
        for start, batch in repeated(pa.concat_batches([row for row, _, _ in finished]), count):
            part = slice(start, start + len(batch))
            values = {name: [sample.get(name) for sample in samples[part]] for name in names}
            yield with_columns(batch, self.planned.plan.adds, config.values(values | {"sample_index": indexes[part]}))


def require_rows(config: TaskConfig, verb: str) -> None:
    """Refuse speech and request lines, which only a decode node takes."""
    if config.input_kind == "speech":
        raise only_transcribes(config.checkpoint, verb)
    if config.input_kind == "request lines":
        raise Refusal(LINES_IGNORED)
