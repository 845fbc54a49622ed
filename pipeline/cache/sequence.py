"""The part of a request that the cache works on."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from pipeline.cache.radix import Node, RadixTree


@dataclass(eq=False, kw_only=True, slots=True, weakref_slot=True)
class CachedSequence:
    generates: ClassVar[bool] = True  # the output at its last known token is its next token
    lookahead: ClassVar[int] = 0  # how many of the following tokens a position's output depends on

    keys: list[int] = field(init=False)  # the cache key of each known token
    pages: "array[int]" = field(default_factory=lambda: array("i"))  # its page table
    node: Node | None = None  # the end of its locked prefix. None while it has no place in the cache
    num_computed: int = 0  # positions whose KV is in its pages, or will be after the steps scheduled so far
    cached_tokens: int | None = None  # its cache hit when it was first admitted
    num_unchecked: int = 0  # the length of its prompt, until an output shows whether that KV is finite
    continued_length: int = 0  # the length of its prompt, if a later turn goes on from that or from its reply

    def fork_points(self) -> Iterable[int]:
        """The positions from which requests that it has yet to start will resume."""
        return ()

    def resume_points(self, tree: RadixTree, start: int) -> set[int]:
        """The positions past `start` from which any later request is known to resume: a waiting one, or its own."""
        points = {point - self.lookahead for point in tree.waiting.branch_points(self.keys, max(start, 0))}
        return {point for point in (*points, self.continued_length, *self.fork_points()) if point > start}
