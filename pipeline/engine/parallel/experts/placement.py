"""Assigns each row to a rank: the one that has its prefix, or else the least loaded."""

from collections.abc import Sequence

from pipeline.cache.prefixes import WaitingPrompts
from pipeline.engine.request import Request
from pipeline.engine.scheduler import Scheduler

SHORTEST_PREFIX = 16  # tokens. A shorter shared prefix saves too little to be worth unbalancing the ranks


class Placement:
    """Keeps rows with a common prefix on one rank, unless they are more than one rank's share of the rows.

    Such a prefix is taken to be an instruction, which every rank should cache.
    """

    def __init__(self, ranks: Sequence[Scheduler]) -> None:
        self._ranks = ranks
        self._prompts = WaitingPrompts()
        self._keys: dict[Request, list[int]] = {}  # copies, since a request's own grow

    def add(self, request: Request) -> None:
        """Count a new row. Every row in hand should be counted before any is placed."""
        self._keys[request] = request.keys.copy()
        self._prompts.add(self._keys[request])

    def remove(self, request: Request) -> None:
        if keys := self._keys.pop(request, None):
            self._prompts.discard(keys)

    def rank_for(self, request: Request, follows_up: bool) -> int:
        """Choose the request's rank. If it `follows_up` on a turn, it goes where that is cached, however short."""
        ranks, keys = self._ranks, request.keys
        by_load = sorted(range(len(ranks)), key=lambda rank: len(ranks[rank].waiting) + len(ranks[rank].running))
        if not ranks[0].cache.reuse:
            return by_load[0]
        trees = [ranks[rank].cache.tree for rank in by_load]
        matches = [max(tree.match_length(keys), tree.waiting.match_length(keys)) for tree in trees]
        enough = max(matches) + 1 - (1 if follows_up else SHORTEST_PREFIX)
        if matches[0] >= enough or self._is_instruction(keys[:enough]):
            return by_load[0]
        return next(rank for rank, match in zip(by_load, matches, strict=True) if match >= enough)

    def _is_instruction(self, prefix: list[int]) -> bool:
        return self._prompts.count_starting_with(prefix) > -(-len(self._keys) // len(self._ranks))
