"""Gives an engine the cache that the options ask for."""

import json

from pipeline.cache.pool import PagePool
from pipeline.cache.radix import NoReuseCache, RadixCache
from pipeline.cache.tiers.controller import Controller, HostPool
from pipeline.cache.tiers.store import Store
from pipeline.cache.tiers.store_folder import StoreFolder
from pipeline.cache.tiers.tiered_radix import LOADED_BYTES, TieredCache
from pipeline.core import machine
from pipeline.core.options import CacheOptions, Options
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel

HOST_SHARE = 0.25  # of free memory, times `hardware.memory_share`
HOST_TO_DEVICE = 4
MOST_HOST_TOKENS = 2**30  # slots are 32-bit


def check_tiers(options: CacheOptions, has_own_memory: bool) -> None:
    lower = {key: getattr(options, key) for key in ("host_size", "storage", "storage_size", "write_policy")}
    given = [key for key, value in lower.items() if value and value != getattr(CacheOptions(), key)]
    has_host = has_own_memory if options.host_size is None else options.host_size
    if given and not options.enabled:
        raise Refusal(f"cache.{given[0]} has no effect with cache.enabled=false. Leave one out.")
    if options.storage_size and not options.storage:
        raise Refusal("cache.storage_size bounds cache.storage, which is not set.")
    if "write_policy" in given and not (options.storage or has_host):
        raise Refusal("cache.write_policy has no tier to write to. Set cache.storage or cache.host_size.")
    if options.storage:
        StoreFolder(options.storage)


def open_cache(pool: PagePool, model: PagedModel, checkpoint: Checkpoint, options: Options) -> RadixCache:
    cache = options.cache
    if not cache.enabled:
        return NoReuseCache(pool)
    host, store = _open_host(pool, model, options), None
    if cache.storage:
        folder = StoreFolder(cache.storage, cache.storage_size)
        store = Store(folder, _identity(model, checkpoint, options), model.row_bytes, 2 * LOADED_BYTES)
    return (
        TieredCache(pool, Controller(model, host), host, store, cache.write_policy)
        if host or store
        else RadixCache(pool)
    )


def _open_host(pool: PagePool, model: PagedModel, options: Options) -> HostPool | None:
    size, token_bytes = options.cache.host_size, sum(model.row_bytes)
    if options.hardware.tensor_parallel > 1:  # each rank holds a part of every row
        return None
    if size is None:
        spare = int(machine.free_memory() * HOST_SHARE * options.hardware.memory_share)
        size = min(spare, HOST_TO_DEVICE * pool.capacity_tokens * token_bytes) * model.backend.has_own_memory
    elif 0 < size < token_bytes:
        raise Refusal(f"cache.host_size has no room for one token of {token_bytes:,} bytes. Raise it, or set it to 0.")
    try:
        return HostPool(min(size // token_bytes, MOST_HOST_TOKENS), model.row_bytes) if size >= token_bytes else None
    except MemoryError:
        raise Refusal("The host's cache does not fit in memory. Lower cache.host_size.") from None


def _identity(model: PagedModel, checkpoint: Checkpoint, options: Options) -> str:
    """Everything besides a prompt's keys that shapes the bits of its keys and values."""
    backend, media = model.backend, options.media
    facts = checkpoint.fingerprint, options.model.precision, backend.arithmetic, backend.cache_dtype
    return json.dumps([*facts, media.split_images, media.max_image_tokens, *["unfused"] * (not model.fuses_gate)])
