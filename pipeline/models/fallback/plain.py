"""The plain route, for a model that our pages cannot serve. Rows run in padded batches, with the model's own cache."""

import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipeline.backends.protocol import Backend, LayerCache
from pipeline.core.step import PendingOutputs, Step
from pipeline.models.architecture import Architecture
from pipeline.models.fallback.modules import Modules, Pass, submit
from pipeline.models.paged import PagedModel

CACHE_NAMES = ("cache", "past_key_values", "cache_params", "state")
Tokens = tuple[int, ...]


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
    def __init__(self, modules: Modules, context_length: int, remembers: bool) -> None:
        """Unless it `remembers`, every step computes its rows from their start."""
        self.remembers = remembers
        self.computed = 0  # tokens of rows that were computed from their start
        self._modules, self._context_length = modules, context_length
        self._arguments = inspect.signature(modules.model.forward).parameters
        self._has_attention = any("attention" in type(each).__name__.lower() for each in modules.model.modules())
        self._batches: list[_Batch] = []

    def run(self, rows: Sequence[Wanted]) -> list[tuple[Tensor, Tensor]]:
        """Each row's logits and states. A row is known by its tokens, so whatever the scheduler does is sound."""
        going_on = defaultdict(list)
        for index, row in enumerate(rows):
            if len(row.tokens) > 1 and min(row.outputs + row.states) == len(row.tokens) - 1:
                going_on[row.tokens[:-1]].append(index)
        found: Found = {}
        batches, self._batches = self._batches, []
        for batch in (each for each in batches if each.mask.shape[1] < self._context_length):
            members = [going_on[tokens].pop() if going_on[tokens] else None for tokens in batch.rows]
            if any(member is not None for member in members):
                found |= self._extend(batch, members, rows)
        for newcomers in _alike(rows, [index for index in range(len(rows)) if index not in found]):
            found |= self._begin(newcomers, rows)
        return [found[index] for index in range(len(rows))]

    def _begin(self, members: list[int], rows: Sequence[Wanted]) -> Found:
        """Padding goes on the left only for the cache's sake. On the right, no causal model can notice it."""
        texts = [rows[index].tokens for index in members]
        width = max(map(len, texts))
        shifts = [(width - len(each)) * self.remembers for each in texts]

        def padded(values: Sequence[int], shift: int) -> list[int]:
            return [*[0] * shift, *values, *[0] * (width - shift - len(values))]

        columns = (texts, [[1] * len(each) for each in texts], [range(len(each)) for each in texts])
        ids, mask, positions = (self._modules.integers([*map(padded, column, shifts)]) for column in columns)
        self.computed += sum(map(len, texts))
        starts = {index: at * width + shifts[at] for at, index in enumerate(members)}
        return self._pass(_Batch(texts, mask, {}), ids, positions, starts, rows)

    def _extend(self, batch: _Batch, members: list[int | None], rows: Sequence[Wanted]) -> Found:
        batch.rows = [() if index is None else rows[index].tokens for index in members]
        ids = self._modules.integers([each[-1:] or (0,) for each in batch.rows])
        positions = self._modules.integers([[max(len(each) - 1, 0)] for each in batch.rows])
        batch.mask = torch.cat([batch.mask, torch.ones_like(ids)], 1)
        starts = {index: at - len(batch.rows[at]) + 1 for at, index in enumerate(members) if index is not None}
        return self._pass(batch, ids, positions, starts, rows)

    def _pass(
        self, batch: _Batch, ids: Tensor, positions: Tensor, starts: dict[int, int], rows: Sequence[Wanted]
    ) -> Found:
        """`starts` has where each row's position 0 would lie in the flattened batch."""
        inputs = {"input_ids": ids, "attention_mask": batch.mask, "use_cache": self.remembers, **batch.cache}
        inputs |= {"position_ids": positions} if "position_ids" in self._arguments else {}
        if batch.cache and not self._has_attention:
            del inputs["attention_mask"]  # a state-space model would multiply its one token by all of it
        outputs = [start + at for index, start in starts.items() for at in rows[index].outputs]
        states = [start + at for index, start in starts.items() for at in rows[index].states]
        result: Pass = self._modules.run(outputs, states, **inputs)
        if self.remembers:
            name = next(name for name in CACHE_NAMES if name in result.output and name in self._arguments)
            batch.cache = {name: result.output[name]}
            self._batches.append(batch)
        logits = result.logits.split([len(rows[index].outputs) for index in starts])
        hidden = result.states.split([len(rows[index].states) for index in starts])
        return dict(zip(starts, zip(logits, hidden, strict=True), strict=True))


def _alike(rows: Sequence[Wanted], indexes: list[int]) -> Iterator[list[int]]:
    """In batches that padding at most doubles."""
    indexes = sorted(indexes, key=lambda index: len(rows[index].tokens))
    while indexes:
        width, batch, tokens = len(rows[indexes[-1]].tokens), list[int](), 0
        while indexes and (len(batch) + 1) * width <= 2 * (tokens + len(rows[indexes[-1]].tokens)):
            tokens += len(rows[indexes[-1]].tokens)
            batch.append(indexes.pop())
        yield batch


class PlainDecoder(PagedModel):
    """Its slots hold only token ids."""

    layers = ()
    takes_placeholders = False

    def __init__(self, architecture: Architecture, batches: Batches, reason: str, backend: Backend) -> None:
        super().__init__(architecture, backend)
        self.batches, self.not_paged = batches, reason
        self._tokens: dict[int, int] = {}

    @property
    def row_bytes(self) -> list[int]:
        return [4]

    def profile_run(self, steps: Any, slots: int) -> None:
        """Its memory is the model's own."""

    def _run(self, step: Step, layers: Sequence[Any], caches: Sequence[LayerCache]) -> PendingOutputs:
        self._tokens.update(zip(step.slots, step.tokens, strict=True))
        outputs, states = set(step.logits_indexes), set(step.state_indexes)
        rows, places = [], []
        for table, group in groupby(range(len(step.tokens)), step.table_starts.__getitem__):
            indexes, size = list(group), step.page_size
            wanted = [[at for at in indexes if at in each] for each in (outputs, states)]
            if any(wanted):
                length = step.positions[indexes[-1]] + 1
                tokens = tuple(self._tokens[step.pages[table + at // size] * size + at % size] for at in range(length))
                rows.append(Wanted(tokens, *([step.positions[at] for at in each] for each in wanted)))
                places.append(wanted)
        before = self.batches.computed
        found = self.batches.run(rows)
        step.prompt_tokens = self.batches.computed - before

        def in_order(kind: int, indexes: Sequence[int]) -> Tensor:
            by_index = {
                at: row
                for each, got in zip(places, found, strict=True)
                for at, row in zip(each[kind], got[kind], strict=True)
            }
            return torch.stack([by_index[at] for at in indexes]) if indexes else torch.empty(0)

        batch = self.backend.batch(step, self.architecture.rotary)
        return submit(self.backend, batch, step, in_order(0, step.logits_indexes), in_order(1, step.state_indexes))
