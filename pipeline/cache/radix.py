"""A radix tree from token keys to the slots that hold their keys and values.

The page that holds a token also holds every earlier token of that page's span, on the same path. So a match
shares its whole pages, and copies only the head of the last one.
"""

from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pipeline.cache.plan import EvictionOrder, Plan
from pipeline.cache.pool import PagePool
from pipeline.core.step import KvRows, Step


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    shortest = min(len(first), len(second))
    if first[:shortest] == second[:shortest]:
        return shortest
    return next((at for at in range(shortest) if first[at] != second[at]), shortest)


class Below(NamedTuple):
    """What the lower tiers have beyond a match on the device: the host's part, and then storage's."""

    host_slots: "array[int]" = array("i")
    stored: Sequence[list[KvRows]] = ()

    @property
    def stored_tokens(self) -> int:
        return sum(len(layers[0]) for layers in self.stored)


@dataclass(eq=False, slots=True)
class Node:
    keys: list[int]
    slots: "array[int]"  # none if it has left the device
    parent: "Node | None"
    end: int  # tokens from the root to the end of this node
    children: dict[int, "Node"] = field(default_factory=dict)
    locks: int = 0
    host: "array[int]" = field(default_factory=lambda: array("i"))  # its slots there
    lasting: bool = False  # part of a sound prompt that the lower tiers should have

    def lineage(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent

    def descendants(self) -> list["Node"]:
        nodes = list(self.children.values())
        for node in nodes:
            nodes += node.children.values()
        return nodes

    def path(self) -> list[int]:
        keys: list[int] = []
        for ancestor in reversed(list(self.lineage())):
            keys += ancestor.keys
        return keys

    def opening(self) -> list[int]:
        """The keys that a row must start with to read any of this node."""
        return [*self.parent.path(), self.keys[0]] if self.parent else []


class RadixCache:
    """On the device alone. `TieredCache` fills in the methods that do nothing here."""

    reuses = True
    has_tiers = False
    most_loaded = 1  # a step admits no further row once it loads this many tokens

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.root = Node([], array("i"), None, 0)
        self.plan = Plan()
        self.hits: Counter[str] = Counter()  # tokens, by lower tier
        # A child always comes before its parent, so what is evicted has no child on the device.
        self._unlocked: EvictionOrder[Node] = EvictionOrder(
            lambda node: any(child.slots for child in node.children.values()) or self.plan.needs(node.opening())
        )

    def match(self, keys: list[int], limit: int) -> Node:
        """Lock and return the node that ends the longest cached prefix of `keys[:limit]`."""
        return self._lock(self._descend(self.root, keys, limit))

    def slots(self, node: Node) -> "array[int]":
        slots = array("i")
        for ancestor in reversed(list(node.lineage())):
            slots += ancestor.slots
        return slots

    def insert(self, locked: Node, keys: list[int], length: int, pages: Sequence[int]) -> Node:
        """Offer `keys[:length]`, which lie in `pages`, and move the caller's lock from `locked` to their end."""
        node = self._descend(locked, keys, length)
        size = self.pool.page_size
        while node.end < length:
            if child := node.children.get(keys[node.end]):  # it is on the host, and now returns
                shared = shared_length(child.keys, keys[node.end : min(child.end, length)])
                child = child if shared == len(child.keys) else self._split(child, shared)
            else:
                child = node.children[keys[node.end]] = Node(keys[node.end : length], array("i"), node, length)
            child.slots = array("i", [pages[at // size] * size + at % size for at in range(node.end, child.end)])
            self.pool.retain(self.pages_of(child))
            node = child
        self._lock(node)
        self.unlock(locked)
        return node

    def unlock(self, node: Node) -> None:
        for ancestor in node.lineage():
            ancestor.locks -= 1
            if not ancestor.locks:
                self._unlocked.add(ancestor)

    def make_room(self, pages: int) -> bool:
        """Evict until `pages` are free, and say whether they are."""
        while self.pool.free_pages < pages and (leaf := self._unlocked.pop()):
            self._evict(leaf)
        return self.pool.free_pages >= pages

    def evict_all(self) -> None:
        self.make_room(self.pool.pages)

    def pages_of(self, node: Node) -> set[int]:
        return {slot // self.pool.page_size for slot in node.slots}

    def begin_step(self) -> None:
        """The step before has been handed to the model."""

    def below(self, node: Node, keys: list[int], limit: int) -> Below:
        """How `keys[:limit]` goes on from its match. It holds until the tree next changes."""
        return Below()

    def load(self, below: Below, slots: Iterable[int], step: Step) -> None:
        """Have the step fill these slots with it."""

    def end_step(self, step: Step, upcoming: Iterable[list[int]]) -> None:
        """The step is planned. `upcoming` has the keys of the rows that wait, in order."""

    def keep(self, keys: list[int], length: int, reused: int) -> None:
        """`keys[:length]` is a prompt that has been computed and is sound. Its first `reused` were found cached."""

    def flush(self) -> None:
        """Wait until storage has all that it should."""

    def finish(self) -> None:
        """No more rows are coming."""

    def close(self) -> None:
        """Stop copying, finished or not."""

    def _evict(self, node: Node) -> None:
        assert node.parent is not None
        del node.parent.children[node.keys[0]]
        self.pool.release(self.pages_of(node))

    def _lock(self, node: Node) -> Node:
        for ancestor in node.lineage():
            ancestor.locks += 1
            self._unlocked.discard(ancestor)
        return node

    def _descend(self, node: Node, keys: list[int], limit: int, on_device: bool = True) -> Node:
        """The caller must lock the result: a node made by a split is not yet in the eviction order."""
        while node.end < limit and (child := node.children.get(keys[node.end])):
            if on_device and not child.slots:
                break
            wanted = keys[node.end : min(child.end, limit)]
            if wanted != child.keys:
                return self._split(child, shared_length(wanted, child.keys))
            node = child
        return node

    def _split(self, node: Node, length: int) -> Node:
        assert node.parent is not None
        head = Node(node.keys[:length], node.slots[:length], node.parent, node.parent.end + length, locks=node.locks)
        node.parent.children[head.keys[0]] = head
        node.keys, node.slots, node.parent = node.keys[length:], node.slots[length:], head
        head.children[node.keys[0]] = node
        if head.slots and head.slots[-1] // self.pool.page_size == node.slots[0] // self.pool.page_size:
            self.pool.retain([node.slots[0] // self.pool.page_size])
        return head


class NoReuseCache(RadixCache):
    """Keeps nothing, so nothing matches."""

    reuses = False

    def insert(self, locked: Node, keys: list[int], length: int, pages: Sequence[int]) -> Node:
        return locked
