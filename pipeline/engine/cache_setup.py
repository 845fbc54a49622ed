"""Checks the cache options, and builds the KV cache that they ask for: the device's pool and the lower tiers."""

import json

from pipeline.cache.manager import CacheManager
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixTree
from pipeline.cache.tiers.controller import Controller, HostPool
from pipeline.cache.tiers.lower_tiers import MAX_LOAD_BYTES, LowerTiers
from pipeline.cache.tiers.store import Store
from pipeline.cache.tiers.store_folder import StoreFolder
from pipeline.core import machine
from pipeline.core.options import CacheOptions, Options
from pipeline.engine import profile_run
from pipeline.errors import Refusal
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel

# Sorted rows seldom return to an old prefix, so a larger pool would only fill with pages that nobody reads.
AMPLE_POOL_TOKENS = 2**18
AMPLE_ROW_TOKENS = 2**10
MAX_POOL_TOKENS = 2**30  # slots are 32-bit
HOST_SHARE = 0.25  # of free memory, times `hardware.memory_share`
HOST_TO_DEVICE = 4  # the host's pool is by default at most this many times the device's


def check_tiers(options: CacheOptions, has_own_memory: bool) -> None:
    """Refuse options of the lower tiers that would have no effect, and a storage location that cannot be used."""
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


def size_pool(model: PagedModel, options: Options, models: int) -> PagePool:
    """The device's pool: `cache.device_size`, or else one of `models` shares of the memory left by a profile run."""
    architecture, page_size, token_bytes = model.architecture, options.cache.page_size, sum(model.row_bytes)

    def run_profile() -> None:
        steps = profile_run.largest_steps(options, architecture.context_length, architecture.vocabulary_size)
        model.profile_run(steps, profile_run.PAGES * page_size)

    if options.cache.device_size:
        tokens = options.cache.device_size // token_bytes
    else:
        ample = max(AMPLE_POOL_TOKENS, AMPLE_ROW_TOKENS * options.scheduler.max_running, architecture.context_length)
        with model.backend.active():
            tokens = min(model.backend.cache_budget(run_profile) // models // token_bytes, ample)
    if tokens < page_size:
        raise Refusal(
            f"The cache has no room for one page of {page_size * token_bytes} bytes. "
            "Raise cache.device_size or hardware.memory_share, or free some memory."
        )
    return PagePool(min(tokens, MAX_POOL_TOKENS) // page_size, page_size)


def open_cache(pool: PagePool, model: PagedModel, checkpoint: Checkpoint, options: Options) -> CacheManager:
    cache, tree = options.cache, RadixTree(pool)
    if not cache.enabled:
        return CacheManager(tree, reuse=False)
    host, store = _open_host(pool, model, options), None
    if cache.storage:
        folder = StoreFolder(cache.storage, cache.storage_size)
        store = Store(folder, _identity(model, checkpoint, options), model.row_bytes, 2 * MAX_LOAD_BYTES)
    tiers = LowerTiers(tree, Controller(model, host), store, cache.write_policy) if host.pages or store else None
    return CacheManager(tree, tiers)


def _open_host(pool: PagePool, model: PagedModel, options: Options) -> HostPool:
    size, token_bytes = options.cache.host_size, sum(model.row_bytes)
    if options.hardware.tensor_parallel > 1:  # each rank holds a part of every row
        size = 0
    elif size is None:
        spare = int(machine.free_memory() * HOST_SHARE * options.hardware.memory_share)
        size = min(spare, HOST_TO_DEVICE * pool.capacity_tokens * token_bytes) if model.backend.has_own_memory else 0
    elif 0 < size < token_bytes:
        raise Refusal(f"cache.host_size has no room for one token of {token_bytes:,} bytes. Raise it, or set it to 0.")
    try:
        return HostPool(min(size // token_bytes, MAX_POOL_TOKENS), model.row_bytes)
    except MemoryError:
        raise Refusal("The host's cache does not fit in memory. Lower cache.host_size.") from None


def _identity(model: PagedModel, checkpoint: Checkpoint, options: Options) -> str:
    """Everything besides the prompt that the bits of its KV depend on. It goes into the names of stored entries."""
    backend, media = model.backend, options.media
    facts: list[object] = [checkpoint.fingerprint, options.model.precision, backend.arithmetic, backend.cache_dtype]
    facts += [media.split_images, media.max_image_tokens]
    return json.dumps(facts if model.fuses_gate else [*facts, "unfused"])
