"""The states of recurrent layers: a slot for each running sequence, and saved states at nodes of the radix tree.

Attention can resume at any token, and a recurrent layer only where its state was saved. The queue shows where the
coming rows will leave a prompt, so states are saved at just those positions.
"""

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple, Protocol

from pipeline.cache.pool import PagePool
from pipeline.cache.radix import Node, RadixTree
from pipeline.cache.sequence import CachedSequence
from pipeline.core.step import NO_STATE, RecurrentSpan, StateRows, Step

MIN_SLOTS = 2  # one to resume from, and one to write
IDLE_STATES = 16  # this many are kept though no waiting row needs them, for a later window or job
MAX_AWAITED_SAVES = 4  # a sequence waits for room for this many saved states, and saves any more if it can


class StateHit(NamedTuple):
    """The state after `position` tokens: in a slot, or else in rows from a lower tier. Position 0 needs neither."""

    position: int = 0
    slot: int = NO_STATE
    rows: StateRows | None = None


class StateTiers(Protocol):
    """The tiers below the device. `tiers.states` implements and documents this, and needs NumPy."""

    def save_points(self, length: int) -> Iterable[int]: ...
    def match(self, node: Node, keys: list[int], piece_ends: list[int], after: int) -> StateHit | None: ...
    def write_path(self, node: Node) -> None: ...


@dataclass
class _Slots:
    """The slots of one sequence. Each mention of a slot here holds a reference to it."""

    own: int  # that it writes its state to
    by_position: dict[int, int]  # its present state; and that after each draft token, until those are verified
    save_at: list[int]  # the positions still to save, in descending order
    unchecked: list[int] = field(default_factory=list)  # saved states, kept for its forks and the lower tiers
    continued: int = NO_STATE  # the saved state after its prompt, kept for the next turn


class StateCache:
    """A step's spans run in order, so a slot may be freed and written again within one step."""

    def __init__(self, tree: RadixTree, slots: int, tiers: StateTiers | None = None, reuse: bool = True) -> None:
        self.tree, self.pool, self._tiers, self._reuse = tree, PagePool(slots, 1), tiers, reuse
        self._saved: OrderedDict[Node, list[int]] = OrderedDict()  # with their prefixes, least recently used first
        self._sequences: dict[CachedSequence, _Slots] = {}

    def match(self, node: Node, keys: list[int], piece_ends: list[int]) -> StateHit:
        """The last state within a cache hit, which ends on the device at `node`, and below it at `piece_ends`."""
        saved = (StateHit(ancestor.end, ancestor.state) for ancestor in node.lineage() if ancestor.state != NO_STATE)
        hit = next(saved, StateHit())
        return (self._tiers and self._tiers.match(node, keys, piece_ends, hit.position)) or hit

    def reserve(self, sequence: CachedSequence, hit: StateHit, matched: int, step: Step, may_wait: bool) -> bool:
        """Give the sequence a state slot, and plan where its state is saved. False if it should wait.

        `matched` is the number of tokens for which its KV was found in the cache.
        """
        assert sequence.node
        save_at, source = self._save_points(sequence, hit.position, matched), self._hold(hit.slot)
        self._touch(sequence.node)
        needed = 1 if hit.rows is None else 2
        if self.pool.would_grow(needed + len(save_at)):
            self._evict_idle()
        if not self._make_room(needed + min(len(save_at), MAX_AWAITED_SAVES)):
            if may_wait:
                self._release(source)
                return False
            self._make_room(needed, may_evict_all=True)
        if hit.rows is not None:
            if (source := self._take_unused(step)) == NO_STATE:
                return False
            step.state_loads.append((source, hit.rows))
            save_at.append(hit.position)
        slots = self._sequences[sequence] = _Slots(self.pool.take(), {hit.position: source}, save_at)
        if sequence.continued_length:
            prompt_end = (node.state for node in sequence.node.lineage() if node.end == sequence.continued_length)
            slots.continued = self._hold(next(prompt_end, NO_STATE))
        return True

    def has_saves(self, sequence: CachedSequence) -> bool:
        return bool(self._sequences[sequence].save_at)

    def advance(self, sequence: CachedSequence, start: int, step: Step, is_last: bool) -> None:
        """Add spans for the sequence's tokens from `start`, which end the step. Any to save must be in the tree."""
        slots, end = self._sequences[sequence], sequence.num_computed
        offset, source = len(step.tokens) - end, slots.by_position.pop(start)
        self._release(*slots.by_position.values())

        def run(until: int, target: int) -> None:
            nonlocal start, source
            step.recurrent_spans.append(RecurrentSpan(offset + start, offset + until, source, target))
            self._release(source)
            start, source = until, target

        while slots.save_at and slots.save_at[-1] <= end:
            node = self.tree.descend(self.tree.root, sequence.keys, slots.save_at.pop())
            # A slot is left for a later save, which spares more work.
            if node.end > start and node.state == NO_STATE and self._make_room(2 if slots.save_at else 1):
                run(node.end, self.pool.take())
            if node.end == start:
                self._save(node, source)
            if node.end == sequence.continued_length and slots.continued == NO_STATE:
                slots.continued = self._hold(node.state)
            elif sequence.num_unchecked:
                slots.unchecked.append(self._hold(node.state))
        if is_last and not (sequence.continued_length and sequence.generates):
            self._release(slots.own)
            slots.own = NO_STATE
        if start < end:
            run(end, self._hold(slots.own))
        slots.by_position = {end: source}

    def is_steady(self, sequence: CachedSequence) -> bool:
        """Whether its state is in its own slot, and has no saves to come."""
        slots = self._sequences[sequence]
        return not slots.save_at and slots.by_position == {sequence.num_computed: slots.own}

    def advance_steadily(self, sequences: Sequence[CachedSequence], step: Step) -> None:
        """Add a span for each of the step's last tokens, which updates its sequence's own slot in place."""
        for at, sequence in enumerate(sequences, len(step.tokens) - len(sequences)):
            slots = self._sequences[sequence]
            slots.by_position = {sequence.num_computed: slots.own}
            step.recurrent_spans.append(RecurrentSpan(at, at + 1, slots.own, slots.own))

    def room_for_drafts(self, count: int) -> int:
        self._make_room(count)
        return min(count, self.pool.free_pages)

    def advance_drafts(self, sequence: CachedSequence, start: int, step: Step) -> None:
        """Add spans for draft tokens. Any may be rejected, so the state after each gets its own slot."""
        states, offset = self._sequences[sequence].by_position, len(step.tokens) - sequence.num_computed
        for at in range(start, sequence.num_computed):
            states[at + 1] = self.pool.take()
            step.recurrent_spans.append(RecurrentSpan(offset + at, offset + at + 1, states[at], states[at + 1]))

    def prompt_checked(self, sequence: CachedSequence) -> None:
        if slots := self._sequences.get(sequence):
            self._release(*slots.unchecked)
            slots.unchecked = []

    def free(self, sequence: CachedSequence) -> None:
        """Take back its slots, while its path is still locked. The state after a reply is saved for the next turn."""
        if not (slots := self._sequences.pop(sequence, None)):
            return
        assert sequence.node
        if 0 < sequence.continued_length < sequence.node.end and sequence.generates:
            self._save(sequence.node, slots.by_position.get(sequence.node.end, NO_STATE))
        self._release(slots.own, *slots.by_position.values(), *slots.unchecked, slots.continued)

    def evict(self, node: Node) -> None:
        if node.state != NO_STATE:
            if self._tiers:
                self._tiers.write_path(node)
            self._release(node.state)
            node.state = NO_STATE
            del self._saved[node]

    def _save_points(self, sequence: CachedSequence, start: int, matched: int) -> list[int]:
        """Where later requests will resume. A match that has no state at its end is a branch that the queue missed."""
        if not self._reuse:
            return []
        points = {matched, *sequence.resume_points(self.tree, start)}
        if self._tiers:
            points.update(self._tiers.save_points(sequence.num_unchecked))
        return sorted((point for point in points if point > start), reverse=True)

    def _save(self, node: Node, slot: int) -> None:
        if node.state == NO_STATE and slot != NO_STATE:
            node.state, self._saved[node] = self._hold(slot), node.path_keys()
            self._touch(node)

    def _touch(self, node: Node) -> None:
        """Mark a path's states as recently used. Ancestors are marked last, since more rows share them."""
        for ancestor in node.lineage():
            if ancestor.state != NO_STATE:
                self._saved.move_to_end(ancestor)

    def _evict_idle(self) -> None:
        """Evict old states even while there is room, so that the pool's other slots are never touched."""
        for node in list(islice(self._unheld(), max(len(self._saved) - IDLE_STATES, 0))):
            if not self.tree.waiting.any_starts_with(self._saved[node]):
                self.evict(node)

    def _make_room(self, count: int, may_evict_all: bool = False) -> bool:
        """Evict saved states. Those that waiting rows need go last, and may keep half of the pool."""
        if self.pool.free_pages >= count:
            return True
        wanted = []
        for node in list(self._unheld()):
            if self.tree.waiting.any_starts_with(self._saved[node]):
                wanted.append(node)
                continue
            self.evict(node)
            if self.pool.free_pages >= count:
                return True
        spare = len(wanted) - (0 if may_evict_all else self.pool.pages // 2)
        for node in wanted[: max(min(spare, count - self.pool.free_pages), 0)]:
            self.evict(node)
        return self.pool.free_pages >= count

    def _unheld(self) -> Iterator[Node]:
        """The saved states whose eviction would free their slots, least recently used first."""
        return (node for node in self._saved if self.pool.ref_counts[node.state] == 1)

    def _take_unused(self, step: Step) -> int:
        """A slot that none of the step's spans uses so far, since loads come before them all. There may be none."""
        used = {slot for span in step.recurrent_spans for slot in (span.source, span.target)}
        taken = [self.pool.take() for _ in range(min(len(used) + 1, self.pool.free_pages))]
        slot = self._hold(next((slot for slot in taken if slot not in used), NO_STATE))
        self._release(*reversed(taken))
        return slot

    def _hold(self, slot: int) -> int:
        if slot != NO_STATE:
            self.pool.retain([slot])
        return slot

    def _release(self, *slots: int) -> None:
        self.pool.release(slot for slot in slots if slot != NO_STATE)
