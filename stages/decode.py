from typing import Any

import pyarrow as pa

from pipeline.dag.stage import Batches, Stage
from pipeline.engine.engine import Answer
from pipeline.engine.request import Ending, Request
from pipeline.job import Job
from pipeline.prompts.detokenizer import Detokenizer
from pipeline.tables.columns import with_columns

FIELDS = (
    pa.field("sample_index", pa.int32()),
    pa.field("generated_text", pa.string()),
    pa.field("generated_tokens", pa.list_(pa.int32())),
    pa.field("finish_reason", pa.string()),
    pa.field("num_cached_tokens", pa.int32()),
    pa.field("num_generated_tokens", pa.int32()),
    pa.field("queue_seconds", pa.float32()),
    pa.field("prefill_seconds", pa.float32()),
    pa.field("decode_seconds", pa.float32()),
)
LOGPROBS = pa.field("logprobs", pa.list_(pa.float32()))
TOP_LOGPROBS = pa.field("top_logprobs", pa.list_(pa.list_(pa.struct({"token": pa.int32(), "logprob": pa.float32()}))))
LANGUAGE = pa.field("spoken_language", pa.string())

Sample = dict[str, Any]


class Decode(Stage):
    """Drives the engine, and yields each row with all its samples as it finishes."""

    needs = ("handle", "row_index", "error")
    runs_model = True

    def __init__(self, job: Job, name: str) -> None:
        super().__init__(job, name)
        sampling, checkpoint = job.options.sampling, job.checkpoint
        self.adds = [*FIELDS, *[LOGPROBS] * (sampling.logprobs is not None), *[TOP_LOGPROBS] * bool(sampling.logprobs)]
        self.adds += [LANGUAGE] * bool(checkpoint.family and checkpoint.family.speech)
        end_tokens = frozenset() if sampling.ignore_eos else checkpoint.end_tokens
        self._detokenizer = Detokenizer(checkpoint.tokenizer.backend_tokenizer, sampling.stop or (), end_tokens)
        reached_stop = self._detokenizer.reached_stop if sampling.stop else None
        self._ending = Ending(checkpoint.architecture.context_length, self._detokenizer.end_tokens, reached_stop)
        self._rows: dict[int, pa.RecordBatch] = {}

    def run(self, batches: Batches) -> Batches:
        for batch in batches:
            yield self._joined(self._request(batch))
            most_rows = self._most_rows(batch)
            while not self.job.engine().wants_rows or len(self._rows) > most_rows:
                yield self._step()
        while self.job.engine().busy:
            yield self._step()
        self.job.metrics.credit_prefill(stepped_by=self.name)

    def _most_rows(self, batch: pa.RecordBatch) -> int:
        """Duplicates wait here and not in the engine's queue, and their other columns may be large."""
        options = self.job.options
        return max(
            4 * options.scheduler.max_running, options.prefix_match.window_size * len(batch) // int(batch.nbytes)
        )

    def _request(self, batch: pa.RecordBatch) -> list[tuple[pa.RecordBatch, Sample]]:
        """Ask the engine for every sound row, and return the samples of those that have already failed."""
        sampling, failed = self.job.options.sampling, []
        for index, row in enumerate(batch.select(self.needs).to_pylist()):
            if row["error"] is None:
                self._rows[row["handle"]] = batch.slice(index, 1)
                self.job.engine().generate(row["handle"], sampling, self._ending, f"{self.name}/{row['row_index']}")
            else:
                sample = {"error": row["error"], "finish_reason": "error", "num_generated_tokens": 0}
                failed += [(batch.slice(index, 1), sample | {"sample_index": i}) for i in range(sampling.n)]
        return failed

    def _step(self) -> pa.RecordBatch:
        samples = []
        for answer in self.job.engine().step():
            row = self._rows.pop(answer.handle)
            samples += [(row, self._sample(answer, index, each)) for index, each in enumerate(answer.samples)]
        return self._joined(samples)

    def _sample(self, answer: Answer, index: int, request: Request) -> Sample:
        top = request.sampling.logprobs
        queued, prefill, decode = request.seconds()
        return {
            "sample_index": index,
            "generated_text": None if request.error else self._detokenizer.text(request.generated),
            "generated_tokens": request.generated,
            "finish_reason": request.finish_reason,
            "error": request.error,
            "num_cached_tokens": request.prompt_length if answer.borrowed else request.cached_tokens or 0,
            "num_generated_tokens": len(request.choices),
            "spoken_language": answer.language,
            "queue_seconds": queued,
            "prefill_seconds": prefill,
            "decode_seconds": decode,
            "logprobs": top is not None and [choice.logprob for choice in request.choices],
            "top_logprobs": top and [(choice.top or [])[:top] for choice in request.choices],
        }

    def _joined(self, samples: list[tuple[pa.RecordBatch, Sample]]) -> pa.RecordBatch:
        if not samples:
            return pa.record_batch([])
        names = ["error", *(field.name for field in self.adds)]
        values = {name: [sample.get(name) for _, sample in samples] for name in names}
        return with_columns(pa.concat_batches([row for row, _ in samples]), self.adds, values)
