"""The plain route, for a model that our pages cannot serve. Rows run in padded batches, with the model's own cache."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.backends.protocols import Backend
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.architecture import Architecture
from pipeline.models.fallback.modules import Modules, Pass, submit
from pipeline.models.paged import PagedModel

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
Tokens = tuple[int, ...]
ByPlace = dict[tuple[int, int], Tensor]  # by where a token's page table starts, and its position


class Wanted(NamedTuple):
    """A row's tokens so far, and the positions whose logits and states it needs."""

    tokens: Tokens
    outputs: list[int]
    states: list[int]


@dataclass
class _Batch:
    """Rows that began together, and take a token each until the last has ended."""

    rows: list[Tokens]  # what the cache has seen of each. Empty for one that has left
    mask: Tensor
    cache: dict[str, Any]


Found = dict[int, tuple[Tensor, Tensor]]  # by the index of a `Wanted`


class Batches:
    """Runs rows in padded batches, and keeps each batch's cache from one step to the next."""

    def __init__(self, modules: Modules, context_length: int, uses_cache: bool) -> None:
        """Without `uses_cache`, every step computes its rows from their start."""
        self.uses_cache = uses_cache
        self.computed = 0  # tokens of rows that were computed from their start
        self._modules, self._context_length = modules, context_length
        self._arguments = inspect.signature(modules.model.forward).parameters
        self._has_attention = any("attention" in type(module).__name__.lower() for module in modules.model.modules())
        self._batches: list[_Batch] = []

    def run(self, rows: Sequence[Wanted]) -> list[tuple[Tensor, Tensor]]:
        """Each row's logits and states. A row is known by its tokens, so this is right under any schedule."""
        continuing = defaultdict(list)
        for index, row in enumerate(rows):
            if len(row.tokens) > 1 and min(row.outputs + row.states) == len(row.tokens) - 1:
                continuing[row.tokens[:-1]].append(index)
        found: Found = {}
        batches, self._batches = self._batches, []
        for batch in (batch for batch in batches if batch.mask.shape[1] < self._context_length):
            members = [continuing[tokens].pop() if continuing[tokens] else None for tokens in batch.rows]
            if any(member is not None for member in members):
                found |= self._extend(batch, members, rows)
        for newcomers in _of_similar_length(rows, [index for index in range(len(rows)) if index not in found]):
            found |= self._begin(newcomers, rows)
        return [found[index] for index in range(len(rows))]

    def _begin(self, members: list[int], rows: Sequence[Wanted]) -> Found:
        """Start a batch. Only a cache needs padding on the left. On the right, no causal model can notice it."""
        texts = [rows[index].tokens for index in members]
        width = max(map(len, texts))
        shifts = [width - len(text) if self.uses_cache else 0 for text in texts]

        def padded(values: Sequence[int], shift: int) -> list[int]:
            return [*[0] * shift, *values, *[0] * (width - shift - len(values))]

        columns = (texts, [[1] * len(text) for text in texts], [range(len(text)) for text in texts])
        ids, mask, positions = (self._modules.integers([*map(padded, column, shifts)]) for column in columns)
        self.computed += sum(map(len, texts))
        starts = {index: at * width + shifts[at] for at, index in enumerate(members)}
        return self._pass(_Batch(texts, mask, {}), ids, positions, starts, rows)

    def _extend(self, batch: _Batch, members: list[int | None], rows: Sequence[Wanted]) -> Found:
        batch.rows = [() if index is None else rows[index].tokens for index in members]
        ids = self._modules.integers([row[-1:] or (0,) for row in batch.rows])
        positions = self._modules.integers([[max(len(row) - 1, 0)] for row in batch.rows])
        batch.mask = torch.cat([batch.mask, torch.ones_like(ids)], 1)
        starts = {index: at - len(batch.rows[at]) + 1 for at, index in enumerate(members) if index is not None}
        return self._pass(batch, ids, positions, starts, rows)

    def _pass(
        self, batch: _Batch, ids: Tensor, positions: Tensor, starts: dict[int, int], rows: Sequence[Wanted]
    ) -> Found:
        """Run one forward pass. `starts` says where each row's position 0 would lie in the flattened batch."""
        inputs = {"input_ids": ids, "attention_mask": batch.mask, "use_cache": self.uses_cache, **batch.cache}
        if self.uses_cache and "position_ids" in self._arguments:  # else its own numbering is right, wherever it starts
            inputs["position_ids"] = positions
        if batch.cache and not self._has_attention:
            del inputs["attention_mask"]  # a state-space model would multiply its one token by all of it
        outputs = [start + at for index, start in starts.items() for at in rows[index].outputs]
        states = [start + at for index, start in starts.items() for at in rows[index].states]
        result: Pass = self._modules.run(outputs, states, **inputs)
        if self.uses_cache:
            name = next(name for name in CACHE_NAMES if name in result.output and name in self._arguments)
            batch.cache = {name: result.output[name]}
            self._batches.append(batch)
        logits = result.logits.split([len(rows[index].outputs) for index in starts])
        hidden = result.states.split([len(rows[index].states) for index in starts])
        return dict(zip(starts, zip(logits, hidden, strict=True), strict=True))


def _of_similar_length(rows: Sequence[Wanted], indexes: list[int]) -> Iterator[list[int]]:
    """Group the rows into batches that padding at most doubles."""
    indexes = sorted(indexes, key=lambda index: len(rows[index].tokens))
    while indexes:
        width, batch, tokens = len(rows[indexes[-1]].tokens), list[int](), 0
        while indexes and (len(batch) + 1) * width <= 2 * (tokens + len(rows[indexes[-1]].tokens)):
            tokens += len(rows[indexes[-1]].tokens)
            batch.append(indexes.pop())
        yield batch


class PlainDecoder(PagedModel):
    """Gives `Batches` the engine's steps. No layer has a cache of ours, and a slot holds only a token id."""

    layers = ()
    takes_placeholders = False  # transformers' modules need real token ids

    def __init__(self, architecture: Architecture, batches: Batches, reason: str, backend: Backend) -> None:
        super().__init__(architecture, backend)
        self.batches, self.not_paged = batches, reason
        self._tokens: dict[int, int] = {}  # by slot

    @property
    def row_bytes(self) -> list[int]:
        return [4]

    def profile_run(self, steps: Any, slots: int, states: int = 0) -> None:
        """There is nothing to measure, since the model allocates its own cache."""

    def _wanted(self, step: Step) -> dict[int, Wanted]:
        """Each row that wants an output, by where its page table starts."""
        self._tokens.update(zip(step.slots, step.tokens, strict=True))
        rows, size = {}, step.page_size
        kinds = set(step.logits_indexes), set(step.state_indexes)
        for table, group in groupby(range(len(step.tokens)), step.table_starts.__getitem__):
            indexes = list(group)
            outputs, states = ([step.positions[at] for at in indexes if at in wanted] for wanted in kinds)
            if outputs or states:
                length = step.positions[indexes[-1]] + 1
                tokens = tuple(self._tokens[step.pages[table + at // size] * size + at % size] for at in range(length))
                rows[table] = Wanted(tokens, outputs, states)
        return rows

    def _execute(self, step: Step) -> PendingOutputs:
        rows, before = self._wanted(step), self.batches.computed
        results, logits, states = self.batches.run([*rows.values()]), ByPlace(), ByPlace()
        for (table, row), (row_logits, row_states) in zip(rows.items(), results, strict=True):
            logits |= {(table, position): found for position, found in zip(row.outputs, row_logits, strict=True)}
            states |= {(table, position): found for position, found in zip(row.states, row_states, strict=True)}
        step.prompt_tokens = self.batches.computed - before

        def stacked(found: ByPlace, indexes: Sequence[int]) -> Tensor:
            tensors = [found[step.table_starts[at], step.positions[at]] for at in indexes]
            return torch.stack(tensors) if tensors else torch.empty(0)

        batch = self.backend.attention.prepare(step)
        return submit(self.backend, batch, stacked(logits, step.logits_indexes), stacked(states, step.state_indexes))
