"""The managers of the ranks' caches. They are all in rank 0's process, and only the pages are on each rank's device."""

from collections.abc import Sequence

from pipeline.cache.manager import CacheManager, StorageStatus


class RankCaches:
    """An `EngineCache` over one `CacheManager` for each rank. The sizes that it reports are those of one rank."""

    def __init__(self, ranks: Sequence[CacheManager]) -> None:
        self.ranks, first = ranks, ranks[0]
        self.reuse, self.rows_to_foresee = first.reuse, first.rows_to_foresee
        self.pool, self.states, self.capacity_tokens = first.pool, first.states, first.capacity_tokens
        self.tiers, self.hits = first.tiers, first.hits  # None and empty, since ranks have no lower tiers

    def evict_all(self) -> None:
        for cache in self.ranks:
            cache.evict_all()

    def flush(self, is_last: bool = False) -> StorageStatus:
        return "stored"

    def close(self) -> None:
        for cache in self.ranks:
            cache.close()
