"""Counts what is left of a job's prompts once prefixes are shared and duplicates are merged."""

import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from pipeline.dag.stage import Operator
from pipeline.engine.params import Prompt
from pipeline.estimate.excerpt import Excerpt, run_on
from pipeline.plan.job import Job
from pipeline.plan.plan import PlannedStage
from pipeline.tables.columns import with_columns
from pipeline.tables.pieces import PIECE_INDEX
from pipeline.tasks.task import Task

SURVEY_SECONDS = 15.0
SURVEY_TOKENS = 2**25


class RowPrompt(NamedTuple):
    keys: bytes  # as int32: the token ids, with a negative number for a media item or an adapter
    merges: bool  # whether the engine merges it with an equal prompt
    reads_every_position: bool


class PromptCounts(NamedTuple):
    requests: float = 0  # after duplicates are merged
    length: float = 0  # of their prompts together
    tokens: float = 0  # to compute
    outputs: float = 0  # the computed tokens whose logits or states are read, whatever the answer is
    attended: float = 0  # positions that those tokens attend to
    media_tokens: float = 0  # of distinct items


class Block(NamedTuple):
    """The prompts that some rows give one model."""

    rows: int
    prompts: list[RowPrompt]


def is_first(stage: PlannedStage) -> bool:
    """Whether a model stage's prompts can be made without any model's answer."""
    return not stage.upstream.tasks()


def prompts_of(stage: PlannedStage, batches: Iterable[pa.RecordBatch], job: Job) -> list[RowPrompt]:
    """A model stage's prompts, from batches that have passed its tokenize node."""
    task = stage.plan.task
    assert task
    merges, found = _merges_duplicates(task, job), {}
    for batch in batches:
        pieces = batch[PIECE_INDEX.name].to_pylist() if stage.split else [0] * len(batch)
        places = zip(batch["row_index"].to_pylist(), pieces, batch["sample_index"].to_pylist(), strict=True)
        # A row may have failed after its prompt was computed. One that failed before has no tokens.
        prompts = task.config.prompts_in(with_columns(batch, (), {"error": [None] * len(batch)}))
        for (row, piece, sample), prompt in zip(places, prompts, strict=True):
            if prompt and prompt.tokens:
                place = row, piece, sample if stage.upstream.samples > 1 else 0  # its own samples repeat it
                found[place] = RowPrompt(_keys(prompt), merges, task.spec.reads_every_position)
    return list(found.values())


def survey(stages: Sequence[PlannedStage], excerpt: Excerpt, operators: Sequence[Operator], job: Job) -> list[Block]:
    """Tokenise the excerpt for model stages that come first, or as much of it as the limits allow."""
    blocks, tokens, deadline = list[Block](), 0, time.perf_counter() + SURVEY_SECONDS
    for rows in excerpt.blocks:
        prompts = []
        for stage in stages:
            before = {earlier.name for earlier in stage.upstream.stages()}
            batches = run_on(rows, [operator for operator in operators if operator.name in before], job)
            prompts += prompts_of(stage, batches, job)
        blocks.append(Block(len(rows), prompts))
        tokens += sum(len(prompt.keys) // 4 for prompt in prompts)
        if len(blocks) > 1 and (tokens > SURVEY_TOKENS or time.perf_counter() > deadline):
            break
    return blocks


def count(blocks: Sequence[Block], shares_prefixes: bool) -> PromptCounts:
    """Count the prompts' work. Once they are sorted, each shares its longest prefix with the one just before it."""
    totals, items, previous = np.zeros(5), dict[int, int](), RowPrompt(b"", False, False)
    for prompt in sorted(prompt for block in blocks for prompt in block.prompts):
        if prompt == previous and prompt.merges:
            continue
        keys, before = np.frombuffer(prompt.keys, np.int32), np.frombuffer(previous.keys, np.int32)
        overlap = min(len(keys), len(before)) if shares_prefixes else 0
        shared = int(np.append(keys[:overlap] != before[:overlap], True).argmax())
        new = len(keys) - shared
        totals += 1, len(keys), new, new * prompt.reads_every_position, new * (shared + len(keys) + 1) / 2
        if (media := keys[1:][keys[1:] < 0]).size:
            items.update(zip(*(part.tolist() for part in np.unique(media, return_counts=True)), strict=True))
        previous = prompt
    return PromptCounts(*totals.tolist())._replace(media_tokens=sum(items.values()))


def extrapolate(blocks: Sequence[Block], rows: float, shares_prefixes: bool) -> PromptCounts:
    """Extrapolate the counts to `rows` rows, at the rate at which the second half of the blocks added to them."""
    seen, whole = sum(block.rows for block in blocks), count(blocks, shares_prefixes)
    if rows <= seen:
        return whole
    half = blocks[: len(blocks) // 2]
    added = np.subtract(whole, count(half, shares_prefixes)) / (seen - sum(block.rows for block in half))
    return PromptCounts(*(np.array(whole) + added * (rows - seen)).tolist())


def _keys(prompt: Prompt) -> bytes:
    keys = np.array(prompt.tokens, np.int32)
    for item, runs in prompt.media:
        for start, length in runs:
            keys[start : start + length] = ~(item.key % 2**31)
    if prompt.adapter:
        keys[0] = ~(prompt.adapter.mixed_into(int(keys[0])) % 2**31)
    return keys.tobytes()


def _merges_duplicates(task: Task, job: Job) -> bool:
    """Whether equal prompts are sure to ask the same. A row's cells may bring settings of their own."""
    config = task.config
    has_settings = config.input_kind == "request lines" or task.cells(job.plan.tasks[config.name].prompts)
    is_sampled = config.options.sampling.temperature and "sampling" in task.spec.option_groups
    return job.options.scheduler.merge_duplicates and not has_settings and not is_sampled
