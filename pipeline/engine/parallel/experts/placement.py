"""Decides which rank a row runs on: with the rows that share its prefix, or else where there is least to do."""

from collections.abc import Sequence

from pipeline.cache.prefixes import WaitingPrompts
from pipeline.engine.request import Request
from pipeline.engine.scheduler import Scheduler

SHORTEST_PREFIX = 16  # tokens. Texts begin alike by chance, and so few are not worth uneven ranks


class Placement:
    """A prefix that more than one rank's share of the unfinished rows have is an instruction, and binds no row."""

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
        """A row that `follows_up` on another goes to its history, however short that is."""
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
