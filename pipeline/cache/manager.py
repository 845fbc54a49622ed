"""The KV cache manager. The scheduler asks it for room in tokens, and it handles pages, slots, locks and tiers."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Literal, NamedTuple, Protocol

from pipeline.cache.radix import Node, RadixTree
from pipeline.cache.sequence import CachedSequence
from pipeline.cache.states import StateCache
from pipeline.cache.windows import WindowCache
from pipeline.core.step import KvRows, Step

StorageStatus = Literal["stored", "unwritable", "overflowed"]
MAX_STATE_LOADS = 8  # in one step
ROWS_TO_FORESEE = 256  # with states or windows, the queue should be this long to show where rows will branch


class PrefixHit(NamedTuple):
    """A cached prefix in three consecutive parts: on the device, on the host, and in pieces from storage."""

    device_slots: "array[int]"
    host_slots: "array[int]" = array("i")
    stored: Sequence[list[KvRows]] = ()

    @property
    def num_tokens(self) -> int:
        return self.piece_ends[-1] if self.stored else len(self.device_slots) + len(self.host_slots)

    @property
    def piece_ends(self) -> list[int]:
        """Where its part in memory ends, and then each piece from storage."""
        in_memory = len(self.device_slots) + len(self.host_slots)
        return list(accumulate((len(layers[0]) for layers in self.stored), initial=in_memory))


class Tiers(Protocol):
    """The tiers below the device. `tiers.lower_tiers` implements and documents this, and needs NumPy."""

    max_load_tokens: int

    def begin_step(self) -> None: ...
    def end_step(self, step: Step, upcoming: Iterable[list[int]]) -> None: ...
    def match(self, node: Node, keys: list[int], limit: int) -> PrefixHit: ...
    def load(self, hit: PrefixHit) -> None: ...
    def expect(self, keys: list[int]) -> None: ...
    def save_prompt(self, keys: list[int], length: int, num_cached: int) -> None: ...
    def before_eviction(self, node: Node) -> None: ...
    def flush(self, is_last: bool) -> StorageStatus: ...
    def close(self) -> None: ...


class CacheManager:
    """Owns the device's pages, the prefix cache and the lower tiers.

    A model may have `states` for recurrent layers, or else `windows` for sliding-window layers if it has no tiers.
    Without `reuse`, nothing is added to the prefix cache, so nothing matches.
    """

    def __init__(
        self,
        tree: RadixTree,
        tiers: Tiers | None = None,
        reuse: bool = True,
        states: StateCache | None = None,
        windows: WindowCache | None = None,
    ) -> None:
        self.tree, self.pool, self.reuse = tree, tree.pool, reuse
        self.tiers, self.states, self.windows = tiers, states, windows
        self.max_chunk_tokens = windows.max_chunk_tokens if windows else self.pool.capacity_tokens  # of one sequence
        self.rows_to_foresee = ROWS_TO_FORESEE if (states or windows) and reuse else 0
        self.capacity_tokens = self.pool.capacity_tokens
        self.hits: Counter[str] = Counter()  # tokens, by lower tier

    def begin_step(self) -> None:
        if self.tiers:
            self.tiers.begin_step()

    def end_step(self, step: Step, upcoming: Iterable[CachedSequence]) -> None:
        """Start the copies that the scheduled step needs, and prefetch for the requests that come next."""
        if self.tiers:
            self.tiers.end_step(step, (sequence.keys for sequence in upcoming))
        if self.windows:
            self.windows.end_step(step)

    def add_waiting(self, sequence: CachedSequence) -> None:
        """Note that the sequence is queued, so that its prefix is evicted last, until `remove_waiting`."""
        self.tree.waiting.add(sequence.keys)

    def remove_waiting(self, sequence: CachedSequence) -> None:
        self.tree.waiting.discard(sequence.keys)

    def expect(self, sequence: CachedSequence) -> None:
        """Note that this sequence, or one with the same prefix, will join the queue later."""
        if self.tiers:
            self.tiers.expect(sequence.keys)

    def can_admit(self, step: Step) -> bool:
        """False once the step loads as much from the lower tiers as one step may."""
        has_tokens_left = not self.tiers or len(step.load_slots) < self.tiers.max_load_tokens
        return has_tokens_left and len(step.state_loads) < MAX_STATE_LOADS

    def reserve(
        self, sequence: CachedSequence, length: int, max_cached: int, step: Step, num_running: int
    ) -> PrefixHit | None:
        """Lock its cached prefix and allocate pages up to `length`. None if it must wait for running requests.

        Follow it with `commit` or `free`, before anything else changes the cache.
        """
        hit = self._reserve_pages(sequence, length, max_cached, num_running)
        if not (hit and self.states):
            return hit
        matched = hit.num_tokens
        while hit and sequence.node:
            state = self.states.match(sequence.node, sequence.keys, hit.piece_ends)
            is_at_end = state.position == hit.num_tokens
            if is_at_end and self.states.reserve(sequence, state, matched, step, may_wait=num_running > 0):
                return hit
            self.free(sequence)
            # The hit is of use only up to its last state.
            hit = None if is_at_end else self._reserve_pages(sequence, length, state.position, num_running)
        return None

    def commit(self, sequence: CachedSequence, hit: PrefixHit, step: Step) -> None:
        """Have the step copy the parts of the hit that are not in shared pages into the sequence's own."""
        on_device, sequence.num_computed = len(hit.device_slots), hit.num_tokens
        in_shared_pages = on_device - on_device % self.pool.page_size
        step.copy_from += hit.device_slots[in_shared_pages:]
        step.copy_to.extend(self.pool.slots(sequence.pages, in_shared_pages, on_device))
        if self.tiers and sequence.num_computed > on_device:
            self.tiers.load(hit)
            step.load_slots.extend(self.pool.slots(sequence.pages, on_device, sequence.num_computed))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.num_computed
            self.hits["host"] += len(hit.host_slots)
            self.hits["storage"] += sequence.num_computed - on_device - len(hit.host_slots)

    def allocate(self, sequence: CachedSequence, length: int, spare_pages: int = 0) -> bool:
        """Give the sequence pages for `length` tokens, evicting as needed. False if there is no room."""
        if self.windows:
            self.windows.slide(sequence)
        return self._extend(sequence, length, spare_pages)

    def allocate_if_free(self, sequence: CachedSequence, count: int) -> int:
        """Make room for up to `count` tokens after the computed ones, without evicting. Returns how many fit."""
        size, start = self.pool.page_size, sequence.num_computed
        count = min(count, (len(sequence.pages) + self.pool.free_pages) * size - start)
        count = self.states.room_for_drafts(count) if self.states else count
        count = self.windows.room_for_drafts(sequence, count) if self.windows else count
        return count if self._extend(sequence, start + count) else 0

    def advance(self, sequence: CachedSequence, start: int, step: Step, is_last: bool) -> None:
        """The step has been given its tokens from `start`. If `is_last`, it needs no further step."""
        if self.states:
            if self.states.has_saves(sequence):
                self.share(sequence)
            self.states.advance(sequence, start, step, is_last)

    def is_steady(self, sequence: CachedSequence) -> bool:
        """Whether its next tokens may each go through `advance_steadily`, with `allocate` only for a new page."""
        return not self.states or self.states.is_steady(sequence)

    def advance_steadily(self, sequences: Sequence[CachedSequence], step: Step) -> None:
        """The step has been given one token of each, and none is its sequence's last."""
        if self.states:
            self.states.advance_steadily(sequences, step)

    def advance_tentatively(self, sequence: CachedSequence, start: int, step: Step) -> None:
        """Like `advance`, for draft tokens. The sequence may later be rolled back to any of them."""
        if self.states:
            self.states.advance_drafts(sequence, start, step)

    def share(self, sequence: CachedSequence) -> None:
        """Add its computed tokens to the prefix cache, where other requests can match them."""
        if self.reuse and sequence.node:
            length = min(sequence.num_computed, len(sequence.keys))
            sequence.node = self.tree.insert(sequence.node, sequence.keys, length, sequence.pages)
            if self.windows:
                self.windows.restore(sequence)

    def prompt_checked(self, sequence: CachedSequence, is_finite: bool) -> None:
        """Record whether the prompt's outputs are finite. Only then is its KV copied to the host or storage."""
        length, sequence.num_unchecked = sequence.num_unchecked, 0
        if self.tiers and is_finite:
            self.tiers.save_prompt(sequence.keys, length, min(sequence.cached_tokens or 0, length))
        if self.states:
            self.states.prompt_checked(sequence)

    def can_free_early(self, sequence: CachedSequence) -> bool:
        """Whether the sequence may be freed while its last step is still in flight.

        It may not if a lower tier or the next turn needs its cache, which could then be evicted.
        """
        if self.tiers:
            return not (sequence.num_unchecked or sequence.continued_length)
        return not (self.states and sequence.continued_length)

    def free(self, sequence: CachedSequence) -> None:
        """Free the sequence's pages. What it computed stays in the prefix cache until it is evicted."""
        self.share(sequence)
        if self.states:
            self.states.free(sequence)
        if self.windows:
            self.windows.free(sequence)
        if sequence.node:
            self.tree.unlock(sequence.node)
            self.pool.release(sequence.pages)
            sequence.node, sequence.pages, sequence.num_computed = None, array("i"), 0

    def evict_all(self) -> None:
        self._make_room(self.pool.pages)

    def flush(self, is_last: bool = False) -> StorageStatus:
        """Wait for every write that is due, and say whether storage took them all. The last flush also prunes it."""
        return self.tiers.flush(is_last) if self.tiers else "stored"

    def close(self) -> None:
        """Stop all copies, finished or not."""
        if self.tiers:
            self.tiers.close()

    def _reserve_pages(
        self, sequence: CachedSequence, length: int, max_cached: int, num_running: int
    ) -> PrefixHit | None:
        size, node = self.pool.page_size, self.tree.match(sequence.keys, max_cached)
        slots, matched = node.path_slots(), node.end
        if self.windows and (usable := self.windows.usable_length(slots)) < matched:
            self.tree.unlock(node)
            node, slots = self.tree.match(sequence.keys, usable), slots[:usable]
        sequence.node, sequence.pages = node, array("i", [slot // size for slot in slots[size - 1 :: size]])
        self.pool.retain(sequence.pages)
        if self.windows:
            self.windows.admit(sequence, slots, matched)
        # A spare page for each running request keeps the newcomer from being preempted at once.
        if self.allocate(sequence, length, spare_pages=num_running):
            return self.tiers.match(node, sequence.keys, max_cached) if self.tiers else PrefixHit(slots)
        self.free(sequence)
        if num_running:
            return None
        self.evict_all()  # its match pins more pages than it saves, and nothing else will ever free any
        return self._reserve_pages(sequence, length, max_cached, num_running)

    def _extend(self, sequence: CachedSequence, length: int, spare_pages: int = 0) -> bool:
        missing = -(-length // self.pool.page_size) - len(sequence.pages)
        if missing > 0 and not self._make_room(missing + spare_pages):
            return False
        for _ in range(missing):
            sequence.pages.append(self.pool.take())
        return not self.windows or self.windows.allocate(sequence, length, spare_pages)

    def _make_room(self, pages: int) -> bool:
        while self.pool.free_pages < pages and (node := self.tree.device_order.pop()):
            if self.tiers:
                self.tiers.before_eviction(node)
            if self.states:
                self.states.evict(node)
            self.tree.evict(node)
        return self.pool.free_pages >= pages
