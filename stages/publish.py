"""The node that computes each prompt into `cache.storage`, for a later job to restore."""

import time
from types import MappingProxyType

import pyarrow as pa

from pipeline.dag.stage import Batches
from pipeline.engine.request_group import RequestOutput
from pipeline.errors import BrokenRun, Refusal
from pipeline.tasks.embed import PREFILL_ONLY
from pipeline.tasks.task import Sample, Task, TaskConfig, TaskSpec
from stages.model_stage import ModelStage, require_rows

HELD_SECONDS = 2.0  # between waits for the storage


class _ComputePrompt(Task):
    params = PREFILL_ONLY
    needs_logits = False

    def read(self, output: RequestOutput, state: None) -> list[Sample]:
        return [{}]


class Publish(ModelStage):
    """Computes each prompt, and passes its row on only once the KV cache is in storage."""

    def make_task(self, config: TaskConfig) -> Task:
        require_rows(config, "publish its prompts")
        cache = self.job.options.cache
        if not cache.storage or cache.write_policy != "write_through":
            raise Refusal(f"The node {self.name!r} needs cache.storage, and cache.write_policy=write_through.")
        spec = TaskSpec(
            answer_column="num_input_tokens",
            option_groups=("sampling.max_tokens",),  # a truncated prompt leaves room for the later job's answer
            answer_tokens=config.options.sampling.max_tokens,
            identity=MappingProxyType({"cache.storage": cache.storage}),
        )
        return _ComputePrompt(config, spec)

    def run(self, batches: Batches) -> Batches:
        held, since = [], time.monotonic()
        for batch in super().run(batches):
            if len(batch):
                held.append(batch)
            if time.monotonic() - since > HELD_SECONDS:
                yield from self._once_stored(held)
                held, since = [], time.monotonic()
            yield batch[:0]
        yield from self._once_stored(held)

    def _once_stored(self, batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
        outcome = self._model.engine.cache.flush()
        if outcome == "unwritable":
            storage = self.job.options.cache.storage
            raise BrokenRun(f"Cannot publish to cache.storage={storage}. Make room there, and run again.")
        if outcome == "overflowed":
            raise BrokenRun("The prompts do not fit in cache.storage_size. Raise it, and add output.overwrite=true.")
        return batches
