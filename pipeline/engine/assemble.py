"""Builds an engine from a checkpoint and the options."""

from pipeline.backends.protocol import Backend
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import NoReuseCache, RadixCache
from pipeline.engine.engine import Engine
from pipeline.engine.scheduler import Scheduler
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.decoder import Decoder
from pipeline.options import CacheOptions, Options

# Sorted rows seldom return to an old prefix, so a larger pool would only fill with pages that nobody reads.
AMPLE_POOL_TOKENS = 2**18
LARGEST_POOL_TOKENS = 2**30  # slots are 32-bit


def assemble_engine(checkpoint: Checkpoint, backend: Backend, options: Options) -> Engine:
    model = Decoder(checkpoint.architecture, checkpoint.weights, backend)
    pool = _size_pool(checkpoint.architecture, backend, options.cache)
    try:
        model.allocate_cache(pool.capacity_tokens)
    except MemoryError:
        raise Refusal("The cache does not fit in memory. Lower cache.device_size.") from None
    cache = RadixCache(pool) if options.cache.enabled else NoReuseCache(pool)
    return Engine(model, Scheduler(cache, options.scheduler))


def _size_pool(architecture: Architecture, backend: Backend, options: CacheOptions) -> PagePool:
    token_bytes = sum(backend.slot_bytes(attention) for attention in architecture.layers)
    if options.device_size:
        tokens = options.device_size // token_bytes
    else:
        tokens = min(backend.cache_budget() // token_bytes, max(AMPLE_POOL_TOKENS, architecture.context_length))
    if tokens < options.page_size:
        raise Refusal(
            f"The cache has no room for one page of {options.page_size * token_bytes} bytes. "
            "Raise cache.device_size, or free some memory."
        )
    return PagePool(min(tokens, LARGEST_POOL_TOKENS) // options.page_size, options.page_size)
