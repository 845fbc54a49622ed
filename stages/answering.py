"""What decode, classify, score and embed have in common."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import pyarrow as pa

from pipeline.dag.graph import Graph, Node, is_a
from pipeline.dag.stage import Batches, Stage, upstream
from pipeline.engine.engine import Answer
from pipeline.errors import Refusal, RowError
from pipeline.models.loading.heads import fault_in_config
from pipeline.plan.job import Job
from pipeline.tables.columns import with_columns
from pipeline.tables.repeats import repeated
from stages.prefill import Prefill
from stages.prefix_match import PrefixMatch
from stages.tokenize import Tokenize

FIELDS = (
    pa.field("num_cached_tokens", pa.int32()),
    pa.field("queue_seconds", pa.float32()),
    pa.field("prefill_seconds", pa.float32()),
)
LEAST_WAITING_BYTES = 8 * 2**20  # so that a small window does not leave the engine's steps half empty

Sample = dict[str, Any]  # a value for each column that it has


class Answering(Stage):
    """Asks the engine something of each prompt, drives it, and yields each row with all its samples as it finishes."""

    runs_model = True
    takes_handles = True
    needs_logits = True
    failure: Sample = {}  # noqa: RUF012

    @classmethod
    def expand(cls, node: Node, graph: Graph, job: Job) -> list[Node]:
        """Unless it reads a prefill node, it is a whole step, and its settings are that step's."""
        if any(is_a(each, Prefill) for each in graph.inputs(node)):
            if node.settings:
                raise Refusal(f"dag.{node.name}.{min(node.settings)} belongs on the tokenize node that opens its step.")
            return [node]
        # Sorting would hold every row back until its window had passed the steps before.
        sort = not any(is_a(each, Answering) or is_a(each, Prefill) for each in graph.before(node))
        tokenize = Node(f"{node.name}.tokenize", Tokenize, node.inputs, {"prefix": f"{node.name}_", **node.settings})
        match = Node(f"{node.name}.prefix_match", PrefixMatch, (tokenize.name,), {"sort": sort})
        prefill = Node(f"{node.name}.prefill", Prefill, (match.name,), {})
        return [tokenize, match, prefill, replace(node, inputs=(prefill.name,), settings={})]

    @property
    def columns(self) -> Sequence[str]:
        """The cells that `ask` reads."""
        return ()

    @abstractmethod
    def prepare(self) -> list[pa.Field]:
        """Check the step's options, and return the columns of an answer."""

    @abstractmethod
    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> Any:
        """Returns what `read` will need. `key` names the row and sample. A `RowError` must come before any asking."""

    @abstractmethod
    def read(self, answer: Answer, asked: Any) -> list[Sample]: ...

    def plan(self, schema: pa.Schema) -> pa.Schema:
        checkpoint = self.step.checkpoint
        if self.needs_logits and (fault := fault_in_config(checkpoint.name, checkpoint.config)):
            raise Refusal(f"{fault}.")
        self._fields = [*self.prepare(), *FIELDS]
        self.adds = self.step.fields(self._fields)
        self._rows: dict[int, tuple[pa.RecordBatch, int, Any]] = {}
        self._inbox: list[Answer] = []
        return super().plan(schema)

    def run(self, batches: Batches) -> Batches:
        if self.needs_logits and (fault := self.step.checkpoint.head_fault):  # planning fetches no weights
            raise Refusal(f"{fault}.")
        for batch in batches:
            yield from self._joined(self._request(batch) + self._collect())
            while self._is_full(batch) or self._holds_a_window(batch):
                yield from self._advance()
        while self._rows:
            yield from self._advance()
        self.step.host.engine.scheduler.cache.finish()

    @cached_property
    def _shares_engine(self) -> bool:
        earlier = upstream(self.inputs[0].inputs)
        return any(stage.runs_model and stage.step.host is self.step.host for stage in earlier)

    def _is_full(self, batch: pa.RecordBatch) -> bool:
        options, host = self.job.options, self.step.host
        if self._shares_engine:
            # An earlier step drives this engine. Its answers must come here at once, while their prefixes are cached.
            return len(self._rows) > 2 * options.scheduler.max_running
        # Duplicates wait here and not in the engine's queue, and their other columns may be large.
        most = max(4 * options.scheduler.max_running, options.prefix_match.window_size * len(batch) // batch.nbytes)
        return bool(self._rows) and (not host.engine.wants_rows or len(self._rows) > most)

    def _holds_a_window(self, batch: pa.RecordBatch) -> bool:
        """Whether the waiting rows, if they are the size of this batch's, take more than a window's bytes."""
        budget = max(self.job.options.prefix_match.window_size, LEAST_WAITING_BYTES)
        return bool(len(self._rows) * batch.nbytes > budget * len(batch))

    def _request(self, batch: pa.RecordBatch) -> list[tuple[pa.RecordBatch, Sample]]:
        """Ask for every sound row, and return the samples of those that have failed or are skipped."""
        step, unasked = self.step, []
        prompts, rows = batch[step.column("input_ids")], step.rows(batch, self.columns)
        columns = (batch[name].to_pylist() for name in (step.column("handle"), "row_index", "sample_index", "error"))
        for at, (handle, row_index, sample, error) in enumerate(zip(*columns, strict=True)):
            if handle is not None:
                try:
                    asked = self.ask(
                        handle, rows[at], prompts[at], f"{self.name}/{row_index}" + f".{sample}" * bool(sample)
                    )
                    step.host.deliver(handle, self._inbox)
                    self._rows[handle] = batch.slice(at, 1), sample, asked
                    continue
                except RowError as fault:
                    step.host.engine.drop(handle)
                    error = f"{self.name}: {fault}"
            values = self.failure | {"error": error} if error else {}
            unasked += self._numbered(batch.slice(at, 1), sample, [values] * self.samples_of_each)
        return unasked

    def _advance(self) -> Batches:
        """This stage's time holds the engine's, of which the prompts' share belongs to the prefill stage."""
        if not self._inbox:
            with self.job.metrics.crediting_prefill(self.step.host.engine, self.name, self.inputs[0].name):
                self.step.host.advance()
        return self._joined(self._collect())

    def _collect(self) -> list[tuple[pa.RecordBatch, Sample]]:
        samples = []
        for answer in self._inbox:
            row, sample, asked = self._rows.pop(answer.handle)
            read = [each | self._accounts(answer, index, each) for index, each in enumerate(self.read(answer, asked))]
            self.job.metrics.add(
                input_tokens=answer.samples[0].prompt_length,
                cached_tokens=read[0]["num_cached_tokens"],
                generated_tokens=sum(each.get("num_generated_tokens") or 0 for each in read),
            )
            samples += self._numbered(row, sample, read)
        self._inbox.clear()
        return samples

    def _accounts(self, answer: Answer, index: int, sample: Sample) -> Sample:
        request = answer.samples[index]
        queued, prefill, decode = request.seconds()
        error = sample.get("error") or request.error
        return {
            "error": f"{self.name}.{error}" if error and self.step.prefix else error,
            "num_cached_tokens": request.prompt_length if answer.borrowed else request.cached_tokens or 0,
            "queue_seconds": queued,
            "prefill_seconds": prefill,
            "decode_seconds": decode,
        }

    def _numbered(self, row: pa.RecordBatch, sample: int, samples: list[Sample]) -> list[tuple[pa.RecordBatch, Sample]]:
        return [(row, each | {"sample_index": sample * len(samples) + at}) for at, each in enumerate(samples)]

    def _joined(self, samples: list[tuple[pa.RecordBatch, Sample]]) -> Batches:
        """`samples` has all of each row's, side by side."""
        if not samples:
            yield pa.record_batch([])
            return
        names = ["error", "sample_index", *(field.name for field in self._fields)]
        rows = pa.concat_batches([row for row, _ in samples[:: self.samples_of_each]])
        for start, batch in repeated(rows, self.samples_of_each):
            values = {name: [sample.get(name) for _, sample in samples[start : start + len(batch)]] for name in names}
            yield with_columns(batch, self.adds, self.step.values(values))
