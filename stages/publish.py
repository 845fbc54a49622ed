import time
from typing import Any

import pyarrow as pa

from pipeline.cache.tiers.tiered_radix import TieredCache
from pipeline.dag.stage import Batches
from pipeline.engine.engine import Answer
from pipeline.errors import BrokenRun, Refusal
from stages.answering import Answering, Sample

HELD_SECONDS = 2.0


class Publish(Answering):
    """Computes each prompt for `cache.storage`. A row is done once its keys and values are there."""

    needs_logits = False

    def prepare(self) -> list[pa.Field]:
        step, cache = self.step, self.job.options.cache
        step.refuse_speech("publish its prompts")
        if not cache.storage or cache.write_policy != "write_through":
            raise Refusal(f"The node {self.name!r} needs cache.storage, and cache.write_policy=write_through.")
        self.job.facts["cache.storage"] = cache.storage
        step.groups_used.add("sampling.max_tokens")  # a truncated prompt leaves room for it
        step.answer_tokens = step.options.sampling.max_tokens
        self.answer = step.column("num_input_tokens")
        return []

    def ask(self, handle: int, row: dict[str, Any], prompt: pa.Scalar, key: str) -> None:
        self.step.host.engine.embed(handle, "last")  # needs no logits, and tells whether the numbers are finite

    def read(self, answer: Answer, asked: None) -> list[Sample]:
        return [{}]

    def run(self, batches: Batches) -> Batches:
        held, since = [], time.monotonic()
        for batch in super().run(batches):
            held += [batch] * bool(len(batch))
            if time.monotonic() - since > HELD_SECONDS:
                yield from self._once_stored(held)
                held, since = [], time.monotonic()
            yield batch[:0]
        yield from self._once_stored(held)

    @property
    def _cache(self) -> TieredCache:
        cache = self.step.host.engine.scheduler.cache
        assert isinstance(cache, TieredCache)
        return cache

    def _once_stored(self, batches: list[pa.RecordBatch]) -> list[pa.RecordBatch]:
        self._cache.flush()
        if (store := self._cache.store) and store.unwritten:
            raise BrokenRun(f"Cannot publish to cache.storage={store.folder.url}. Make room there, and run again.")
        if store and store.folder.overflowed:
            raise BrokenRun("The prompts do not fit in cache.storage_size. Raise it, and add output.overwrite=true.")
        return batches
