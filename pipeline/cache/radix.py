"""A radix tree from token keys to the slots that hold their keys and values.

The page that holds a token also holds every earlier token of that page's span, on the same path. So a match
shares its whole pages, and copies only the head of the last one.
"""

from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pipeline.cache.pool import PagePool


@dataclass(eq=False, slots=True)
class Node:
    keys: list[int]
    slots: "array[int]"
    parent: "Node | None"
    end: int  # tokens from the root to the end of this node
    children: dict[int, "Node"] = field(default_factory=dict)
    locks: int = 0

    def lineage(self) -> Iterator["Node"]:
        """This node and its ancestors, without the root."""
        node = self
        while node.parent is not None:
            yield node
            node = node.parent


class RadixCache:
    reuses = True

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.root = Node([], array("i"), None, 0)
        # Oldest first. A child always comes before its parent, so the first is a leaf.
        self._unlocked: OrderedDict[Node, None] = OrderedDict()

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
        if node.end < length:
            size = self.pool.page_size
            slots = array("i", [pages[at // size] * size + at % size for at in range(node.end, length)])
            leaf = Node(keys[node.end : length], slots, node, length)
            self.pool.retain(self.pages_of(leaf))
            node.children[leaf.keys[0]] = leaf
            node = leaf
        self._lock(node)
        self.unlock(locked)
        return node

    def unlock(self, node: Node) -> None:
        for ancestor in node.lineage():
            ancestor.locks -= 1
            if not ancestor.locks:
                self._unlocked[ancestor] = None

    def make_room(self, pages: int) -> bool:
        """Evict until `pages` are free, and say whether they are."""
        while self.pool.free_pages < pages and self._unlocked:
            leaf, _ = self._unlocked.popitem(last=False)
            assert leaf.parent is not None
            del leaf.parent.children[leaf.keys[0]]
            self.pool.release(self.pages_of(leaf))
        return self.pool.free_pages >= pages

    def evict_all(self) -> None:
        self.make_room(self.pool.pages)

    def pages_of(self, node: Node) -> set[int]:
        return {slot // self.pool.page_size for slot in node.slots}

    def _lock(self, node: Node) -> Node:
        for ancestor in node.lineage():
            ancestor.locks += 1
            self._unlocked.pop(ancestor, None)
        return node

    def _descend(self, node: Node, keys: list[int], limit: int) -> Node:
        """The caller must lock the result: a node made by a split is not yet in the eviction order."""
        while node.end < limit and (child := node.children.get(keys[node.end])):
            wanted = keys[node.end : min(child.end, limit)]
            if wanted != child.keys:
                differences = (i for i, key in enumerate(wanted) if key != child.keys[i])
                return self._split(child, next(differences, len(wanted)))
            node = child
        return node

    def _split(self, node: Node, length: int) -> Node:
        assert node.parent is not None
        head = Node(node.keys[:length], node.slots[:length], node.parent, node.parent.end + length, locks=node.locks)
        node.parent.children[head.keys[0]] = head
        node.keys, node.slots, node.parent = node.keys[length:], node.slots[length:], head
        head.children[node.keys[0]] = node
        if head.slots[-1] // self.pool.page_size == node.slots[0] // self.pool.page_size:
            self.pool.retain([node.slots[0] // self.pool.page_size])
        return head


class NoReuseCache(RadixCache):
    """Keeps nothing, so nothing matches."""

    reuses = False

    def insert(self, locked: Node, keys: list[int], length: int, pages: Sequence[int]) -> Node:
        return locked
