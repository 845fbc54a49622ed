"""The prefix cache: a radix tree from cache keys to the slots that hold their KV, on the device or the host.

A cache key is a token id, or a negative hash for a position of a media item or the first position under an adapter.
Prefixes match to the token. The page that holds a token also holds every earlier token of that page's span, on the
same path. So a match shares its whole pages, and copies only the start of the last one.
"""

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from pipeline.cache.eviction import EvictionOrder
from pipeline.cache.pool import PagePool
from pipeline.cache.prefixes import WaitingPrompts, shared_length
from pipeline.core.step import NO_STATE


@dataclass(eq=False, slots=True)
class Node:
    """A run of tokens. The nodes on the device are the top of the tree, and those only on the host hang below."""

    keys: list[int]
    slots: "array[int]"  # empty if it has left the device
    parent: "Node | None"
    end: int  # tokens from the root to the end of this node
    children: dict[int, "Node"] = field(default_factory=dict)
    locks: int = 0
    host_slots: "array[int]" = field(default_factory=lambda: array("i"))
    should_save: bool = False  # the lower tiers should have it
    state: int = NO_STATE  # the slot of the recurrent state at its end, if that is saved
    is_state_stored: bool = False  # that state has been given to storage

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

    def path_keys(self) -> list[int]:
        """The keys from the root to the end of this node."""
        keys: list[int] = []
        for ancestor in reversed(list(self.lineage())):
            keys += ancestor.keys
        return keys

    def path_slots(self) -> "array[int]":
        slots = array("i")
        for ancestor in reversed(list(self.lineage())):
            slots += ancestor.slots
        return slots


class RadixTree:
    """The cached prefixes. A node on the device retains its pages. Locked nodes and their ancestors stay there."""

    def __init__(self, pool: PagePool) -> None:
        self.pool = pool
        self.root = Node([], array("i"), None, 0)
        self.waiting = WaitingPrompts()
        # The unlocked nodes. A child always comes before its parent, so what is evicted has no child on the device.
        self.device_order: EvictionOrder[Node] = EvictionOrder(
            lambda node: any(child.slots for child in node.children.values()) or self._is_wanted(node)
        )
        self.host_order: EvictionOrder[Node] = EvictionOrder(self._is_wanted)

    def match(self, keys: list[int], limit: int) -> Node:
        """Lock and return the node that ends the longest prefix of `keys[:limit]` on the device."""
        return self._lock(self.descend(self.root, keys, limit))

    def insert(self, locked: Node, keys: list[int], length: int, pages: Sequence[int]) -> Node:
        """Add `keys[:length]`, which lie in `pages`, and move the caller's lock from `locked` to their end."""
        node = self.descend(locked, keys, length)
        while node.end < length:
            if child := node.children.get(keys[node.end]):  # it is on the host, and now returns
                shared = shared_length(child.keys, keys[node.end : min(child.end, length)])
                child = child if shared == len(child.keys) else self._split(child, shared)
            else:
                child = node.children[keys[node.end]] = Node(keys[node.end : length], array("i"), node, length)
            child.slots = self.pool.slots(pages, node.end, child.end)
            self.pool.retain(self.pages_of(child))
            node = child
        self._lock(node)
        self.unlock(locked)
        return node

    def descend(self, node: Node, keys: list[int], limit: int, on_device: bool = True) -> Node:
        """Follow the keys down from `node`. Lock a result on the device: after a split it is in no eviction order."""
        while node.end < limit and (child := node.children.get(keys[node.end])):
            if on_device and not child.slots:
                break
            wanted = keys[node.end : min(child.end, limit)]
            if wanted != child.keys:
                return self._split(child, shared_length(wanted, child.keys))
            node = child
        return node

    def match_length(self, keys: list[int]) -> int:
        """How far the keys match on the device or the host. It does not change the tree."""
        node = self.root
        while node.end < len(keys) and (child := node.children.get(keys[node.end])):
            if (shared := shared_length(child.keys, keys[node.end : child.end])) < len(child.keys):
                return node.end + shared
            node = child
        return node.end

    def unlock(self, node: Node) -> None:
        for ancestor in node.lineage():
            ancestor.locks -= 1
            if not ancestor.locks:
                self.device_order.add(ancestor)

    def evict(self, node: Node) -> None:
        """Release its pages on the device. It stays in the tree only if the host has a copy."""
        self.pool.release(self.pages_of(node))
        node.slots = array("i")
        if node.parent and not node.host_slots:
            del node.parent.children[node.keys[0]]

    def pages_of(self, node: Node) -> set[int]:
        size = self.pool.page_size
        return {slot // size for slot in node.slots[::size] + node.slots[-1:]}

    def _is_wanted(self, node: Node) -> bool:
        """Whether a waiting request will read any of this node."""
        assert node.parent is not None
        return self.waiting.any_starts_with([*node.parent.path_keys(), node.keys[0]])

    def _lock(self, node: Node) -> Node:
        for ancestor in node.lineage():
            ancestor.locks += 1
            self.device_order.discard(ancestor)
        return node

    def _split(self, node: Node, length: int) -> Node:
        """Move its first `length` tokens into a new parent, and return that."""
        assert node.parent is not None
        head = Node(node.keys[:length], node.slots[:length], node.parent, node.parent.end + length, locks=node.locks)
        node.parent.children[head.keys[0]] = head
        node.keys, node.slots, node.parent = node.keys[length:], node.slots[length:], head
        head.children[node.keys[0]] = node
        head.should_save = node.should_save
        if head.slots and head.slots[-1] // self.pool.page_size == node.slots[0] // self.pool.page_size:
            self.pool.retain([node.slots[0] // self.pool.page_size])
        if node.host_slots:
            head.host_slots, node.host_slots = node.host_slots[:length], node.host_slots[length:]
            self.host_order.add(head)
        return head
