"""The policy of the host and storage tiers: what is saved there and when, and what is loaded back.

A request that matches beyond the device has those tokens loaded into its own pages, just as if it had computed them,
and adds them to the radix tree in the same way.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

from pipeline.cache.manager import PrefixHit, StorageStatus
from pipeline.cache.prefixes import shared_length
from pipeline.cache.radix import Node, RadixTree
from pipeline.cache.tiers.controller import Controller, wait_for_copy
from pipeline.cache.tiers.forecast import Forecast
from pipeline.cache.tiers.states import LowerStates
from pipeline.cache.tiers.store import Store
from pipeline.core.options import WritePolicy
from pipeline.core.step import KvRows, Step

# Fewer new tokens than this are most often a row's own question, which costs more to save than to compute.
WORTH_SAVING = 32
MAX_LOAD_BYTES = 128 * 2**20  # in one step, and prefetched
PREFETCH_ROWS = 64


class LowerTiers:
    """The `Tiers` of a cache manager. It decides what to copy, and the controller does the copying.

    With a `forecast`, the policy is for storage alone. The host then takes only what will return, as it is evicted.
    """

    def __init__(
        self,
        tree: RadixTree,
        controller: Controller,
        store: Store | None,
        policy: WritePolicy,
        states: LowerStates | None = None,
        forecast: Forecast | None = None,
    ) -> None:
        self.tree, self.controller, self.host, self.store = tree, controller, controller.host, store
        self.max_load_tokens = max(1, MAX_LOAD_BYTES // controller.token_bytes)
        self.states, self._policy, self._forecast = states, policy, forecast
        self._host_tokens = 0  # in nodes. Copies in flight may hold more
        self._to_load: list[array[int] | list[KvRows]] = []
        self._held_slots: list[int] = []  # the host's, that the last step loads from
        self._prefetched: dict[int, tuple[list[int], int]] = {}  # by `id`: a prompt's keys, and how many it lacked

    def begin_step(self) -> None:
        """Retire the copies that are done."""
        self.host.release(self._held_slots)
        self._held_slots = []
        self.controller.acknowledge()

    def end_step(self, step: Step, upcoming: Iterable[list[int]]) -> None:
        self.controller.dispatch()
        if self._to_load:
            step.wait_for_layer, self._to_load = self.controller.load(self._to_load, set(self._held_slots)), []
        if self.store:
            self._prefetch(self.store, upcoming)

    def load(self, hit: PrefixHit) -> None:
        """Add a match to what the step being scheduled will load."""
        if hit.host_slots:
            self.host.retain(hit.host_slots)
            self._held_slots += hit.host_slots
            self._to_load.append(hit.host_slots)
        self._to_load += hit.stored

    def flush(self, is_last: bool) -> StorageStatus:
        if self.store and self._policy == "write_back":
            for node in self.tree.root.descendants():
                if _is_due(node) and not any(map(_is_due, node.children.values())):
                    self._save_in_storage(node)
        self.controller.wait_for_writes()
        if not self.store:
            return "stored"
        if is_last:
            self.store.enforce_size()
        is_unwritable = self.store.unwritten or (self.states and self.states.unwritten)
        return "unwritable" if is_unwritable else "overflowed" if self.store.folder.overflowed else "stored"

    def close(self) -> None:
        self.controller.close()

    def match(self, node: Node, keys: list[int], limit: int) -> PrefixHit:
        """Continue a match of `keys[:limit]` that ends at `node` on the device. It holds until the tree changes."""
        if self._forecast:
            self._forecast.arrived(keys[:limit])
        slots, last = node.path_slots(), self.tree.descend(node, keys, limit, on_device=False)
        self._touch(last)
        host_slots = array("i")
        for ancestor in reversed(list(last.lineage())):
            if not ancestor.slots:
                host_slots += ancestor.host_slots
        if not self.store or last.end == limit:
            return PrefixHit(slots, host_slots)
        self.controller.dispatch()  # an entry that is still being written is read from memory
        return PrefixHit(slots, host_slots, wait_for_copy(partial(self.store.read, keys, last.end, limit)))

    def expect(self, keys: list[int]) -> None:
        """A request that starts with these keys will join the queue later."""
        if self._forecast:
            self._forecast.expect(keys)

    def save_prompt(self, keys: list[int], length: int, num_cached: int) -> None:
        """Apply the write policy to the prompt `keys[:length]`, whose first `num_cached` tokens were a cache hit."""
        has_media = min(keys[max(num_cached, 1) : length], default=0) < 0  # the first key may be an adapter's
        is_short = length - num_cached < WORTH_SAVING and not has_media
        node = self.tree.match(keys, num_cached if is_short and self._policy == "write_through_selective" else length)
        if self.states:
            self.states.mark_path(node, WORTH_SAVING)
        for ancestor in reversed(list(node.lineage())):
            ancestor.should_save = True
            if self._policy != "write_back" and not self._forecast:
                self._save_on_host(ancestor)
        if self._policy != "write_back":
            self._save_in_storage(node)
        self._touch(node)
        self.tree.unlock(node)

    def before_eviction(self, node: Node) -> None:
        """Save a node that is about to leave the device. If the host does not take it, its descendants are lost too."""
        if node.should_save:
            if not self._forecast or node.host_slots or node.children or self._forecast.will_return(node):
                self._save_on_host(node)  # any children are on the host, and could not be reached without it
            else:
                self._forecast.dropped(node)
            if self._policy == "write_back":
                self._save_in_storage(node)
        if not node.host_slots:
            self._free_host(node.descendants())

    def _touch(self, node: Node) -> None:
        for ancestor in node.lineage():
            if ancestor.host_slots:
                self.tree.host_order.add(ancestor)

    def _save_on_host(self, node: Node) -> None:
        host, tokens = self.host, len(node.keys)
        if node.host_slots or tokens > host.pages:
            return
        while self._host_tokens + tokens > host.pages and (oldest := self.tree.host_order.pop()):
            if self._forecast and self._forecast.is_awaited(oldest):  # else copies would only replace each other
                self.tree.host_order.add(oldest)
                return
            self._evict_from_host(oldest)
        if host.free_pages < tokens:
            self.controller.wait_for_writes(storage=False)
        if host.free_pages >= tokens:  # or else the step being scheduled loads from them
            node.host_slots = array("i", [host.take() for _ in range(tokens)])
            self._host_tokens += tokens
            self.tree.host_order.add(node)
            self.controller.to_host(node.slots, node.host_slots)

    def _save_in_storage(self, node: Node) -> None:
        if self.states:  # first, so that entries end where states are
            self.states.write_path(node)
        if self.store:
            self.store.extend(node.path_keys(), node.path_slots(), self.controller)

    def _evict_from_host(self, node: Node) -> None:
        self._free_host([node])
        if not node.slots:  # it is in no tier now, so nothing below it can be reached
            self._free_host(node.descendants())
            self.tree.evict(node)

    def _free_host(self, nodes: list[Node]) -> None:
        for node in nodes:
            self.host.release(node.host_slots)
            self._host_tokens -= len(node.host_slots)
            self.tree.host_order.discard(node)
            node.host_slots = array("i")

    def _prefetch(self, store: Store, upcoming: Iterable[list[int]]) -> None:
        """Read the next prompts in other threads, up to one step's load. Errors are dropped: admission reads again."""
        prefetched, tokens = {}, 0
        previous: Sequence[int] = ()
        for keys in islice(upcoming, PREFETCH_ROWS):
            if not (prompt := self._prefetched.get(id(keys))):
                have = max(self.tree.match_length(keys), shared_length(keys, previous))
                prompt = keys, len(keys) - have
                limit = min(len(keys) - 1, have + self.max_load_tokens)  # more would push its own start out of memory
                self.controller.fetchers.submit(store.read, keys.copy(), have, limit)
            prefetched[id(keys)], previous, tokens = prompt, keys, tokens + prompt[1]
            if tokens >= self.max_load_tokens:
                break
        self._prefetched = prefetched


def _is_due(node: Node) -> bool:
    return node.should_save and bool(node.slots)
