"""Gives the scheduler a media item's embeddings: from a cache, or by encoding what other threads have decoded ahead."""

import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial

from pipeline.backends.protocols import Activations
from pipeline.core import machine
from pipeline.core.lru_cache import LruCache
from pipeline.errors import Refusal, RowError
from pipeline.media.item import Item
from pipeline.models.encoder import Encoder
from pipeline.models.families.media import MediaFamily
from pipeline.models.preprocessor import Calls, Preprocessor

MAX_THREADS = 8


class MediaEmbedder:
    def __init__(
        self, family: MediaFamily, load: Callable[[], Encoder], preprocessor: Preprocessor, cache_size: int
    ) -> None:
        """`load` is called for the first item, so that conversations with no media never load the encoder."""
        self.encoded = 0
        self.seconds = 0.0
        self.bidirectional = family.bidirectional
        self.mrope_positions = family.mrope_positions
        self._family = family
        self._load = load
        self._prepare = preprocessor.prepare
        self._cache: LruCache[Activations] = LruCache(cache_size, lambda rows: rows.nbytes)
        self._thread_count = min(machine.usable_cores(), MAX_THREADS)
        self._threads = ThreadPoolExecutor(self._thread_count, "media")
        self._ahead: dict[int, Future[Calls]] = {}

    def expect(self, items: Iterable[Item]) -> None:
        """Decode the first few of the items that come next. Any other that was decoded is forgotten."""
        ahead: dict[int, Future[Calls]] = {}
        for item in items:
            if len(ahead) > self._thread_count:
                break
            if item.key not in self._cache and item.key not in ahead:
                started = self._ahead.pop(item.key, None)
                ahead[item.key] = started or self._threads.submit(self._prepare, item)
        for stale in self._ahead.values():
            stale.cancel()
        self._ahead = ahead

    def rows(self, item: Item) -> Activations:
        return self._cache.get(item.key, partial(self._encode, item))

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    @cached_property
    def _encoder(self) -> Encoder | str:
        """The encoder, or why it cannot be loaded. It is too late to refuse the job, so the rows with media fail."""
        try:
            return self._load()
        except Refusal as error:
            return str(error)
        except MemoryError:
            return "there is not enough memory to load the model's encoder"

    def _encode(self, item: Item) -> Activations:
        if isinstance(self._encoder, str):
            raise RowError(self._encoder)
        start, decoding = time.perf_counter(), self._ahead.pop(item.key, None)
        try:
            rows = self._encoder.encode(decoding.result() if decoding else self._prepare(item))
        except MemoryError:
            fix = "lower hardware.memory_share, or media.max_image_tokens if the model takes that"
            raise RowError(f"{item.source.name}: there is not enough memory to encode it; {fix}") from None
        self.encoded += 1
        self.seconds += time.perf_counter() - start
        if rows.shape[0] != (count := self._family.count(item)):
            raise RowError(f"{item.source.name}: the encoder gave {rows.shape[0]} rows for {count} placeholders")
        return rows
