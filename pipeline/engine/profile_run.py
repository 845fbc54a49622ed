"""Steps that need as much memory as any that the scheduler can make, for a backend that measures it."""

from array import array
from dataclasses import replace

from pipeline.core.options import Options
from pipeline.core.step import SamplingMetadata, Step

# Backends bound the keys that they gather at once, and this is well past their bounds.
AMPLE_KEYS = 2**21
LEAST_LENGTH = 2**11  # past the sound of a speech model, where no token can be chosen
PAGES = 2


def largest_steps(options: Options, context_length: int, vocabulary_size: int) -> list[Step]:
    """One long piece of a prompt at the end of the context, and then as many rows as may run, sharing nothing.

    Then short rows that want every token's logits, and every token's state.
    """
    tokens, sampling = options.scheduler.chunk_tokens, options.sampling
    rows = min(options.scheduler.max_running, tokens)
    constrained = sampling.json_schema or sampling.json_schema_column or sampling.regex
    draw = SamplingMetadata(
        1.0 if sampling.temperature_column else sampling.temperature,
        sampling.top_k or 0,
        sampling.top_p,
        sampling.min_p,
        sampling.repetition_penalty,
        uniform=0.5,
        penalised=[] if sampling.repetition_penalty == 1 else list(range(min(vocabulary_size, context_length))),
        allowed=b"\1" * vocabulary_size if constrained else b"",
        processed=sampling.logprobs_mode == "processed",
        processor=(lambda logits: logits) if sampling.processors else None,
    )
    steps = []
    for count in (-(-tokens // context_length), rows):
        each = min(-(-tokens // count), context_length)
        length = max(each, min(context_length, max(AMPLE_KEYS // count, LEAST_LENGTH)))
        step = _step(options, count, range(length - each, length))
        outputs = max(count, min(count * sampling.n, tokens))
        step.logits_indexes.extend((at % count + 1) * each - 1 for at in range(outputs))
        step.sampling = [draw] * outputs
        steps.append(step)

    short = _step(options, rows, range(each))
    every = array("i", range(len(short.tokens)))
    # One draw among the reads makes the sampler do all its work on their slice.
    reads = [draw] + [SamplingMetadata.for_logprobs([0])] * (len(every) - 1)
    return [*steps, replace(short, logits_indexes=every, sampling=reads), replace(short, state_indexes=every)]


def _step(options: Options, rows: int, positions: range) -> Step:
    step = Step(options.cache.page_size, top_logprobs=options.sampling.logprobs)
    for row in range(rows):
        _add_row(step, positions, page=row % PAGES)
    return step


def _add_row(step: Step, positions: range, page: int) -> None:
    """Every page of the row is the same one: the answers are thrown away."""
    size = step.page_size
    step.tokens.extend([0] * len(positions))
    step.positions.extend(positions)
    step.slots.extend(page * size + at % size for at in positions)
    step.table_starts.extend([len(step.pages)] * len(positions))
    step.pages += array("i", [page]) * -(-positions.stop // size)
