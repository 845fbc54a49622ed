"""The radix tree over three tiers. A node may have slots on the device, on the host, or both; storage is asked last.

The nodes on the device are the top of the tree. A row that matches further has those tokens loaded into its own pages,
just as if it had computed them, and offers them to the tree in the same way.
"""

from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import islice

from pipeline.cache.plan import EvictionOrder
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import Below, Node, RadixCache, shared_length
from pipeline.cache.tiers.controller import Controller, HostPool, surfaced
from pipeline.cache.tiers.store import Store
from pipeline.core.options import WritePolicy
from pipeline.core.step import KvRows, Step

# Fewer new tokens than this are most often a row's own question, which costs more to keep than to compute.
WORTH_KEEPING = 32
LOADED_BYTES = 128 * 2**20  # in one step, and read ahead
ROWS_AHEAD = 64


class TieredCache(RadixCache):
    has_tiers = True

    def __init__(
        self, pool: PagePool, controller: Controller, host: HostPool | None, store: Store | None, policy: WritePolicy
    ) -> None:
        super().__init__(pool)
        self.controller, self.host, self.store = controller, host, store
        self.most_loaded = max(1, LOADED_BYTES // controller.token_bytes)
        self._policy = policy
        self._on_host: EvictionOrder[Node] = EvictionOrder(lambda node: self.plan.needs(node.opening()))
        self._host_tokens = 0  # in nodes. Copies in flight may hold more
        self._arriving: list[array[int] | list[KvRows]] = []
        self._fetched: dict[int, tuple[list[int], int]] = {}  # by identity: a waiting row's keys, and those it lacked

    def begin_step(self) -> None:
        self.controller.begin_step()

    def below(self, node: Node, keys: list[int], limit: int) -> Below:
        host_node = self._descend(node, keys, limit, on_device=False)
        self._touch(host_node)
        host_slots = array("i")
        for each in reversed([each for each in host_node.lineage() if not each.slots]):
            host_slots += each.host
        if not self.store or host_node.end == limit:
            return Below(host_slots)
        self.controller.dispatch()  # an entry that is still being written is read from memory
        return Below(host_slots, surfaced(partial(self.store.read, keys, host_node.end, limit)))

    def load(self, below: Below, slots: Iterable[int], step: Step) -> None:
        self.controller.hold(below.host_slots)
        self._arriving += [below.host_slots] * bool(below.host_slots) + [*below.stored]
        step.load_slots.extend(slots)

    def end_step(self, step: Step, upcoming: Iterable[list[int]]) -> None:
        self.controller.dispatch()
        if self._arriving:
            step.wait_for_layer, self._arriving = self.controller.load(self._arriving), []
        if self.store:
            self._fetch_ahead(self.store, upcoming)

    def keep(self, keys: list[int], length: int, reused: int) -> None:
        has_media = min(keys[max(reused, 1) : length], default=0) < 0  # the first key may be an adapter's
        is_short = length - reused < WORTH_KEEPING and not has_media
        node = self.match(keys, reused if is_short and self._policy == "write_through_selective" else length)
        lineage = list(node.lineage())[::-1]
        for each in lineage:
            each.lasting = True
        if self._policy != "write_back":
            for each in lineage:
                self._save_on_host(each)
            self._save_in_storage(node)
        self._touch(node)
        self.unlock(node)

    def flush(self) -> None:
        if self._policy == "write_back":
            for node in self.root.descendants():
                if _is_lasting(node) and not any(map(_is_lasting, node.children.values())):
                    self._save_in_storage(node)
        self.controller.settle()

    def finish(self) -> None:
        self.flush()
        if self.store:
            self.store.keep_bound()

    def close(self) -> None:
        self.controller.close()

    def _evict(self, node: Node) -> None:
        if node.lasting:
            self._save_on_host(node)
            if self._policy == "write_back":
                self._save_in_storage(node)
        self.pool.release(self.pages_of(node))
        node.slots = array("i")
        if not node.host:
            self._drop(node)

    def _split(self, node: Node, length: int) -> Node:
        head = super()._split(node, length)
        head.host, node.host, head.lasting = node.host[:length], node.host[length:], node.lasting
        if head.host:
            self._on_host.add(head)
        return head

    def _touch(self, node: Node) -> None:
        for each in node.lineage():
            if each.host:
                self._on_host.add(each)

    def _save_on_host(self, node: Node) -> None:
        host, tokens = self.host, len(node.keys)
        if not host or node.host or tokens > host.pages:
            return
        while self._host_tokens + tokens > host.pages and (oldest := self._on_host.pop()):
            self._leave_host(oldest) if oldest.slots else self._drop(oldest)
        if host.free_pages < tokens:
            self.controller.settle(storage=False)
        if host.free_pages >= tokens:  # or else the step being planned loads from them
            node.host = array("i", [host.take() for _ in range(tokens)])
            self._host_tokens += tokens
            self._on_host.add(node)
            self.controller.to_host(node.slots, node.host)

    def _save_in_storage(self, node: Node) -> None:
        if self.store:
            slots = self.slots(node)
            self.store.extend(
                node.path(), lambda start, end, write: self.controller.to_storage(slots[start:end], write)
            )

    def _leave_host(self, node: Node) -> None:
        if self.host:
            self.host.release(node.host)
        self._host_tokens -= len(node.host)
        self._on_host.discard(node)
        node.host = array("i")

    def _drop(self, node: Node) -> None:
        """It is not on the device, and so nothing below it is."""
        for each in (node, *node.descendants()):
            self._leave_host(each)
        assert node.parent
        del node.parent.children[node.keys[0]]

    def _fetch_ahead(self, store: Store, upcoming: Iterable[list[int]]) -> None:
        fetched, tokens = {}, 0
        previous: Sequence[int] = ()
        for keys in islice(upcoming, ROWS_AHEAD):
            if not (row := self._fetched.get(id(keys))):
                have = max(self._reach(keys), shared_length(keys, previous))
                row = keys, len(keys) - have
                limit = min(len(keys) - 1, have + self.most_loaded)  # more would push its own start out of memory
                self.controller.prefetch(partial(store.read, keys.copy(), have, limit))
            fetched[id(keys)], previous, tokens = row, keys, tokens + row[1]
            if tokens >= self.most_loaded:
                break
        self._fetched = fetched

    def _reach(self, keys: list[int]) -> int:
        """How far the tree matches, without a change to it."""
        node = self.root
        while node.end < len(keys) and (child := node.children.get(keys[node.end])):
            if (shared := shared_length(child.keys, keys[node.end : child.end])) < len(child.keys):
                return node.end + shared
            node = child
        return node.end


def _is_lasting(node: Node) -> bool:
    return node.lasting and bool(node.slots)
