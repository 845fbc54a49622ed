"""The steps of the profile run, which measures peak activation memory so that the KV cache can have the rest."""

from array import array
from dataclasses import replace
from typing import NamedTuple

from pipeline.core.masks import packed
from pipeline.core.options import Options
from pipeline.core.step import RecurrentSpan, SamplingMetadata, Step
from pipeline.engine.params import NO_LIMIT

# Backends bound the KV entries that they gather at once, and this is well past their bounds.
AMPLE_KEYS = 2**21
MIN_LENGTH = 2**11  # past a speech model's audio positions, at which no token can be sampled
PAGES = 2


class JobSize(NamedTuple):
    """Bounds on what a job can ask of an engine. The defaults are for a job of which nothing is known."""

    requests: int = NO_LIMIT  # at once
    length: int = NO_LIMIT  # of a request, with its answer
    decodes: bool = True

    def covers(self, other: "JobSize") -> bool:
        return all(ours >= theirs for ours, theirs in zip(self, other, strict=True))

    def rows(self, options: Options) -> int:
        """The most that share a step."""
        return min(self.requests, options.scheduler.max_running, options.scheduler.chunk_tokens)


ANY_JOB = JobSize()


def largest_steps(
    options: Options, context_length: int, vocabulary_size: int, job: JobSize = ANY_JOB, gathers_kv: bool = True
) -> list[Step]:
    """Steps that need as much memory as any that the scheduler can make of this job.

    They are: a full prefill chunk at the end of the context; as many rows as may run, sharing nothing; short rows that
    want every token's logits; and the same rows wanting every token's hidden state. Unless attention `gathers_kv`,
    its memory does not grow with the context, and the rows are short.
    """
    sampling, rows, context_length = options.sampling, job.rows(options), min(context_length, job.length)
    tokens = min(options.scheduler.chunk_tokens, job.requests * context_length)
    constrained = sampling.json_schema or sampling.json_schema_column or sampling.regex
    metadata = SamplingMetadata(
        1.0 if sampling.temperature_column else sampling.temperature,
        sampling.top_k or 0,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        penalised=array("i", range(0 if sampling.repetition_penalty == 1 else min(vocabulary_size, context_length))),
        allowed=packed([True] * vocabulary_size) if constrained else b"",
        processed=sampling.logprobs_mode == "processed",
        processor=(lambda logits: logits) if sampling.processors else None,
    )
    steps, keys = [], AMPLE_KEYS if gathers_kv else 0
    for count in (-(-tokens // context_length), rows):
        chunk = min(-(-tokens // count), context_length)
        length = max(chunk, min(context_length, max(keys // count, MIN_LENGTH)))
        step = _step(options, count, range(length - chunk, length))
        outputs = max(count, min(count * sampling.n, tokens, job.requests))
        step.logits_indexes.extend((at % count + 1) * chunk - 1 for at in range(outputs))
        step.sampling = [metadata] * outputs
        steps.append(step)

    short = _step(options, rows, range(chunk))
    every = array("i", range(len(short.tokens)))
    # One sample among the logprobs makes the sampler do all its work on that slice of logits.
    mixed = [metadata] + [SamplingMetadata.for_logprobs([0])] * (len(every) - 1)
    return [*steps, replace(short, logits_indexes=every, sampling=mixed), replace(short, state_indexes=every)]


def _step(options: Options, rows: int, positions: range) -> Step:
    """Every page of a row is the same one, since the outputs are thrown away."""
    size = options.cache.page_size
    step = Step(size, top_logprobs=options.sampling.logprobs)
    for row in range(rows):
        page = row % PAGES
        step.recurrent_spans.append(RecurrentSpan(len(step.tokens), len(step.tokens) + len(positions), row, row))
        step.tokens.extend([0] * len(positions))
        step.positions.extend(positions)
        step.slots.extend(page * size + at % size for at in positions)
        step.table_starts.extend([len(step.pages)] * len(positions))
        step.pages += array("i", [page]) * -(-positions.stop // size)
    return step
