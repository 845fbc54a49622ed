"""Drafts with a trained head.

The model stores the hidden states that the head reads beside its KV cache, slot for slot. So a row has them even after
a cache hit, a fork or a preemption. The head runs only for rows that draft, and first catches up with those states.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from pipeline.backends.protocols import Activations
from pipeline.cache.manager import CacheManager
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixTree
from pipeline.cache.sequence import CachedSequence
from pipeline.core.step import Step, consecutive
from pipeline.engine.request import Request
from pipeline.engine.step_builder import describe_span
from pipeline.models.draft_heads.head import DraftHead

# An entry costs about one layer's work. With more missing for each token to come, drafts could not repay them.
MAX_ENTRIES_PER_TOKEN = 128


@dataclass(eq=False, slots=True)
class Entries(CachedSequence):
    """A request's sequence in the head's cache. Drafted entries lie past `num_computed`, so none is ever shared."""

    request: Request
    _first_key: int = field(init=False)

    def __post_init__(self) -> None:
        keys = self.request.keys  # an entry depends on the next token too
        self.keys, self._first_key = [hash((keys[0], keys[1]))], keys[0]

    @property
    def is_stale(self) -> bool:
        """Whether the request has left the model's cache, or has begun again with other RoPE."""
        return self.request.node is None or self.request.keys[0] != self._first_key

    def add_new_keys(self) -> None:
        self.keys += self.request.keys[len(self.keys) + 1 :]


class HeadDrafter:
    """A `Drafter`. The head has its own prefix cache, so it processes a shared prefix only once."""

    def __init__(self, head: DraftHead, model_pool: PagePool, chunk_tokens: int) -> None:
        self.head, self._model_pool, self._chunk_tokens = head, model_pool, chunk_tokens
        self.cache = CacheManager(RadixTree(PagePool(model_pool.pages, model_pool.page_size)))
        self._entries: dict[Request, Entries] = {}

    def draft(self, requests: Sequence[Request], counts: Sequence[int]) -> list[list[int]]:
        for stale in [entries for entries in self._entries.values() if entries.is_stale]:
            self._free(stale)
        drafts: dict[Request, list[int]] = {request: [] for request in requests}
        wanted, share = dict(zip(requests, counts, strict=True)), max(self._chunk_tokens // len(requests), 1)
        rows = [entries for request in requests if (entries := self._caught_up(request, wanted[request], share))]
        results = self._follow({row: len(row.keys) for row in rows}, self._step(), predicts=True) if rows else None
        while results is not None:
            for row, token in zip(rows, self.head.predict(results), strict=True):
                drafts[row.request].append(token)
            kept = [index for index, row in enumerate(rows) if len(drafts[row.request]) < wanted[row.request]]
            rows = [rows[index] for index in kept]
            results = self.head.go_on(self._step_after(rows, drafts), results, kept) if rows else None
        return list(drafts.values())

    def close(self) -> None:
        for entries in list(self._entries.values()):
            self._free(entries)

    def _caught_up(self, request: Request, count: int, share: int) -> Entries | None:
        """Catch the head up with a request, until at most `share` entries are left, and allocate for its drafts.

        Returns None if the request gets no draft.
        """
        if request.num_computed < len(request.tokens) - 1:  # it was preempted, and its KV is not yet recomputed
            return None
        entries, step = self._entries.setdefault(request, Entries(request)), self._step()
        entries.add_new_keys()
        last = len(entries.keys) - 1
        known = entries.num_computed if entries.node else self.cache.tree.match_length(entries.keys)
        is_too_far_behind = last - known > MAX_ENTRIES_PER_TOKEN * request.tokens_left
        if is_too_far_behind or not self._allocate(entries, last + count, step):
            self._free(entries)
            return None
        entries.num_computed = min(entries.num_computed, last)
        if step.copy_to or last - entries.num_computed >= share:
            while entries.num_computed < last:
                self._follow({entries: min(entries.num_computed + self._chunk_tokens, last)}, step, predicts=False)
                step = self._step()
        return entries

    def _allocate(self, entries: Entries, length: int, step: Step) -> bool:
        if entries.node:
            return self.cache.allocate(entries, length)
        # The hit stops two entries short, so that a step before the last one runs and copies the hit's partial page.
        hit = self.cache.reserve(entries, length, max(len(entries.keys) - 2, 0), step, num_running=1)
        if hit:
            self.cache.commit(entries, hit, step)
        return bool(hit)

    def _follow(self, ends: dict[Entries, int], step: Step, predicts: bool) -> Activations | None:
        """Compute each row's entries up to its end, from the model's states."""
        source = self._step()
        for row, end in ends.items():
            request, start = row.request, row.num_computed
            _add_span(source, request, self._model_pool, request.pages, start, request.tokens[start:end])
            _add_span(step, request, self.cache.pool, row.pages, start, request.tokens[start + 1 : end + 1])
            if predicts:
                step.logits_indexes.append(len(step.tokens) - 1)
        results = self.head.follow(self._for_head(step), source)
        for row, end in ends.items():
            is_prompt, row.num_computed = row.num_computed < row.request.prompt_length, end
            if is_prompt:
                self.cache.share(row)
        return results

    def _step_after(self, rows: list[Entries], drafts: dict[Request, list[int]]) -> Step:
        """The step of each row's last draft token."""
        step = self._step()
        for row in rows:
            tokens = drafts[row.request]
            _add_span(step, row.request, self.cache.pool, row.pages, row.num_computed + len(tokens) - 1, tokens[-1:])
        step.logits_indexes = consecutive(0, len(rows))
        return self._for_head(step)

    def _step(self) -> Step:
        return Step(self._model_pool.page_size)

    def _for_head(self, step: Step) -> Step:
        return step if self.head.has_multimodal_rope else replace(step, mrope_positions=[])

    def _free(self, entries: Entries) -> None:
        self.cache.free(entries)
        del self._entries[entries.request]


def _add_span(step: Step, request: Request, pool: PagePool, pages: "array[int]", start: int, tokens: list[int]) -> None:
    end = start + len(tokens)
    describe_span(step, request, start, end, len(step.tokens))
    step.tokens.extend(tokens)
    step.positions += consecutive(start, end)
    step.slots += pool.slots(pages, start, end)
    step.table_starts += array("i", [len(step.pages)]) * len(tokens)
    step.pages += pages
