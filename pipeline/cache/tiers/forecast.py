"""Predicts which prefixes will be read again. A host tier that is on by default stores only those.

Copying a token's KV to the host can take as long as a GPU takes to compute it, and most prompts are never read again.
"""

from collections.abc import Iterable

import cachetools

from pipeline.cache.radix import Node, RadixTree

BLOCK = 32  # keys. A prefix is known by a hash for each of its whole blocks, which covers the blocks before it too


class Forecast:
    """A prefix is expected to be read again if it is queued, was announced with `expect`, or was reread before."""

    def __init__(self, tree: RadixTree, host_tokens: int) -> None:
        self._tree, blocks = tree, max(host_tokens // BLOCK, 1)
        self._expected = cachetools.LRUCache[int, None](blocks)
        # A ghost cache, of what the host would hold had it taken everything. True for a block that has returned.
        self._ghosts = cachetools.LRUCache[int, bool](blocks)

    def expect(self, keys: list[int]) -> None:
        """A request that starts with these keys will come, and is not in the queue yet."""
        self._expected.update(dict.fromkeys(_hashes(keys)))

    def arrived(self, keys: list[int]) -> None:
        """A request is looking for these keys in the cache."""
        for block in _hashes(keys):
            self._expected.pop(block, None)
            if block in self._ghosts:
                self._ghosts[block] = True

    def will_return(self, node: Node) -> bool:
        """Whether most of the node will be read again."""
        return self.is_awaited(node) or _most(map(self._ghosts.get, _blocks_of(node)))

    def is_awaited(self, node: Node) -> bool:
        """Whether a request that is known to come will read most of it."""
        keys = node.path_keys()
        if self._tree.waiting.any_starts_with(keys[: node.end - len(node.keys) // 2]):
            return True
        # The short end of a prompt, where its recurrent state may be, goes by the block before it.
        return _most(block in self._expected for block in _blocks_of(node) or _hashes(keys)[-1:])

    def state_will_return(self, node: Node) -> bool:
        """Whether the recurrent state at the node's end will be read again. A reader must share the whole path."""
        keys = node.path_keys()
        is_foreseen = any(block in self._expected or self._ghosts.get(block) for block in _hashes(keys)[-1:])
        return is_foreseen or self._tree.waiting.any_starts_with(keys)

    def dropped(self, node: Node) -> None:
        """The node leaves the device, and the host has not taken it."""
        self._ghosts.update({block: False for block in _blocks_of(node) if block not in self._ghosts})


def _most(flags: Iterable[object]) -> bool:
    return sum(1 if flag else -1 for flag in flags) > 0


def _blocks_of(node: Node) -> list[int]:
    """The hashes of the blocks that end in it."""
    return _hashes(node.path_keys())[(node.end - len(node.keys)) // BLOCK :]


def _hashes(keys: list[int]) -> list[int]:
    hashes = [0]
    for end in range(BLOCK, len(keys) + 1, BLOCK):
        hashes.append(hash((hashes[-1], *keys[end - BLOCK : end])))
    return hashes[1:]
