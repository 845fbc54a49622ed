"""Checks the cache options, and builds the KV cache that they ask for: the device's pool and the lower tiers."""

import json
from typing import NamedTuple

from pipeline.cache.manager import CacheManager
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixTree
from pipeline.cache.states import IDLE_STATES, MIN_SLOTS, StateCache
from pipeline.cache.tiers.controller import Controller, HostPool
from pipeline.cache.tiers.forecast import Forecast
from pipeline.cache.tiers.lower_tiers import MAX_LOAD_BYTES, WORTH_SAVING, LowerTiers
from pipeline.cache.tiers.states import LowerStates, StateStore
from pipeline.cache.tiers.store import Store
from pipeline.cache.tiers.store_folder import StoreFolder
from pipeline.cache.windows import WindowCache, least_pages
from pipeline.core import machine
from pipeline.core.options import CacheOptions, Options
from pipeline.engine import profile_run
from pipeline.engine.profile_run import JobSize
from pipeline.errors import Refusal
from pipeline.models.architecture import Architecture
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel

# Sorted rows seldom return to an old prefix, so a larger pool would only fill with pages that nobody reads.
AMPLE_POOL_TOKENS = 2**18
AMPLE_ROW_TOKENS = 2**10
AMPLE_ROW_STATES = 2  # its own, and one that is saved for its forks or its next turn
AMPLE_STATE_BYTES = 2**30
BUSY_ROWS = 16  # times `Backend.memory_bound_rows`: with this many rows, more make a step no more efficient
STATE_SHARE = 0.5  # the most of a tier that goes to recurrent states
WINDOW_SHARES = 0.5, 0.8  # the least and most that sliding-window layers keep of what one pool would give them
MAX_BIDIRECTIONAL = 2**11  # tokens in one span. It is more than any family's picture
MAX_POOL_TOKENS = 2**30  # slots are 32-bit
HOST_SHARE = 0.25  # of free memory, times `hardware.memory_share`
HOST_TO_DEVICE = 4  # the host's pool is by default at most this many times the device's
HOST_BYTES_PER_SECOND = 2e9  # a cautious rate for one thread's copy, into fresh pages too
PREFILL_SHARE = 0.6  # of a GPU's nominal rate, at best


def check_tiers(options: CacheOptions, has_own_memory: bool) -> None:
    """Refuse options of the lower tiers that would have no effect, and a storage location that cannot be used."""
    lower = {key: getattr(options, key) for key in ("host_size", "storage", "storage_size", "write_policy")}
    given = [key for key, value in lower.items() if value and value != getattr(CacheOptions(), key)]
    has_host = has_own_memory if options.host_size is None else options.host_size
    if given and not options.enabled:
        raise Refusal(f"cache.{given[0]} has no effect with cache.enabled=false. Leave one out.")
    if options.storage_size and not options.storage:
        raise Refusal("cache.storage_size limits cache.storage, which is not set. Set both or neither.")
    if "write_policy" in given and not (options.storage or has_host):
        raise Refusal("cache.write_policy has no tier to write to. Set cache.storage or cache.host_size.")
    if options.storage:
        StoreFolder(options.storage)


def check_no_cache(options: CacheOptions, dtype: str, name: str) -> None:
    """Refuse the options of a KV cache, for a job that has only text encoders. Their keys and values are in `dtype`."""
    given = {key: getattr(options, key) for key in ("storage", "host_size", "device_size")}
    given["dtype"] = options.dtype not in (None, dtype)
    if key := next(filter(given.get, given), None):
        raise Refusal(f"{name} is an encoder and keeps no KV cache, so cache.{key} has no effect. Leave it out.")


def unstored_tokens(architecture: Architecture) -> int:
    """How many tokens at the end of a stored prompt a later job may have to compute again.

    A recurrent state is not stored if it would save only a few tokens.
    """
    return WORTH_SAVING if architecture.is_recurrent else 1


class CacheSizes(NamedTuple):
    pool: PagePool
    states: int  # slots for the states of recurrent layers
    window_pages: int = 0  # if sliding-window layers have a pool of their own


def size_cache(model: PagedModel, checkpoint: Checkpoint, options: Options, models: int, job: JobSize) -> CacheSizes:
    """The device's pools share `cache.device_size`, or else one of `models` shares of what a profile run leaves."""
    page_size, token_bytes = options.cache.page_size, model.token_bytes
    state_bytes = sum(model.state_bytes) * model.backend.recurrence.slot_copies
    size = options.cache.device_size or _budget(model, options, job) // models
    states = _state_slots(model, options, size, state_bytes)
    ample = max(AMPLE_POOL_TOKENS, AMPLE_ROW_TOKENS * options.scheduler.max_running, model.architecture.context_length)
    tokens = min((size - states * state_bytes) // token_bytes, MAX_POOL_TOKENS if options.cache.device_size else ample)
    if tokens < page_size:
        raise _no_room(page_size * token_bytes, states, state_bytes)
    window_pages = 0 if states or tokens >= ample else _window_pages(model, checkpoint, options, tokens // page_size)
    if window_pages:
        tokens = _tokens_beside_windows(model, size, window_pages * page_size, ample)
    return CacheSizes(PagePool(tokens // page_size, page_size), states, window_pages)


def _budget(model: PagedModel, options: Options, job: JobSize) -> int:
    """The bytes that the job's largest steps leave for caches."""

    def run_profile() -> None:
        sizes = model.architecture.context_length, model.architecture.vocabulary_size
        steps = profile_run.largest_steps(options, *sizes, job, model.backend.gathers_kv)
        states = max(len(step.recurrent_spans) for step in steps)
        model.profile_run(steps, profile_run.PAGES * options.cache.page_size, states)

    with model.backend.active():
        return model.backend.cache_budget(run_profile)


def _no_room(page_bytes: int, states: int, state_bytes: int) -> Refusal:
    also = f" and {states} recurrent states of {state_bytes:,} bytes" if states else ""
    return Refusal(
        f"The cache has no room for one page of {page_bytes} bytes{also}. "
        "Raise cache.device_size or hardware.memory_share, or free some memory."
    )


def _state_slots(model: PagedModel, options: Options, size: int, state_bytes: int) -> int:
    """How many recurrent states a cache of `size` bytes holds."""
    if not state_bytes:
        return 0
    return max(min(int(size * STATE_SHARE) // state_bytes, _ample_states(model, options)), MIN_SLOTS)


def _ample_states(model: PagedModel, options: Options) -> int:
    """The most state slots worth having. On a CPU, large states by default go only to enough rows to keep it busy."""
    backend, most = model.backend, AMPLE_ROW_STATES * options.scheduler.max_running + IDLE_STATES
    if backend.has_own_memory or options.cache.device_size:
        return most
    busy = BUSY_ROWS * backend.memory_bound_rows + IDLE_STATES
    return min(most, max(busy, AMPLE_STATE_BYTES // sum(model.state_bytes)))


def _window_pages(model: PagedModel, checkpoint: Checkpoint, options: Options, pages: int) -> int:
    """The pool of sliding-window layers, where one pool for all layers would have `pages`. Zero if they get none.

    The lower tiers hold every layer's KV for every token, so asking for them rules out a second pool.
    """
    cache, window, page_size = options.cache, _window(model), options.cache.page_size
    asks_for_tiers = cache.storage or cache.host_size or cache.write_policy != CacheOptions().write_policy
    if asks_for_tiers or not 0 < window < model.architecture.context_length:
        return 0
    least = least_pages(window, options.scheduler.chunk_tokens + _overrun(checkpoint), page_size)
    if not all(model.reaches):
        for_rows = least + options.scheduler.max_running * least_pages(window, 0, page_size)
        pages = int(min(max(for_rows, pages * WINDOW_SHARES[0]), pages * WINDOW_SHARES[1]))
    return pages if pages >= least else 0


def _tokens_beside_windows(model: PagedModel, size: int, window_slots: int, most: int) -> int:
    """How many tokens the other layers hold in `size` bytes, once the sliding-window layers have their slots."""
    window_bytes = sum(width for width, reach in zip(model.row_bytes, model.reaches, strict=True) if reach)
    full_bytes = model.token_bytes - window_bytes
    return min((size - window_slots * window_bytes) // full_bytes, most) if full_bytes else most


def _window(model: PagedModel) -> int:
    return max(filter(None, model.reaches), default=0)


def _overrun(checkpoint: Checkpoint) -> int:
    return MAX_BIDIRECTIONAL if checkpoint.media and checkpoint.media.bidirectional else 0


def open_cache(sizes: CacheSizes, model: PagedModel, checkpoint: Checkpoint, options: Options) -> CacheManager:
    tree, reuse = RadixTree(sizes.pool), options.cache.enabled
    if sizes.window_pages:
        pool, chunk_tokens = PagePool(sizes.window_pages, sizes.pool.page_size), options.scheduler.chunk_tokens
        windows = WindowCache(tree, pool, _window(model), chunk_tokens, _overrun(checkpoint))
        return CacheManager(tree, reuse=reuse, windows=windows)
    tiers = _open_tiers(tree, sizes, model, checkpoint, options) if reuse else None
    states = StateCache(tree, sizes.states, tiers.states if tiers else None, reuse) if sizes.states else None
    return CacheManager(tree, tiers, reuse, states)


def _open_tiers(
    tree: RadixTree, sizes: CacheSizes, model: PagedModel, checkpoint: Checkpoint, options: Options
) -> LowerTiers | None:
    cache, (host_tokens, host_states) = options.cache, _size_host(sizes, model, options)
    if not (host_tokens or cache.storage):
        return None
    try:
        controller = Controller(model, HostPool(host_tokens, model.row_bytes))
    except MemoryError:
        raise Refusal("The host's cache does not fit in memory. Lower cache.host_size.") from None
    store = state_store = None
    if cache.storage:
        folder, identity = StoreFolder(cache.storage, cache.storage_size), _identity(model, checkpoint, options)
        store = Store(folder, identity, model.row_bytes, 2 * MAX_LOAD_BYTES)
        state_store = StateStore(store, folder, identity, model.state_bytes, MAX_LOAD_BYTES)
    forecast = Forecast(tree, host_tokens) if host_tokens and not _asks_for_host(cache) else None
    policy = "write_back" if forecast and not store else cache.write_policy
    states = LowerStates(tree, controller, host_states, state_store, policy, forecast) if sizes.states else None
    return LowerTiers(tree, controller, store, policy, states, forecast)


def _size_host(sizes: CacheSizes, model: PagedModel, options: Options) -> tuple[int, int]:
    """How many tokens and how many recurrent states the host holds."""
    size, token_bytes, state_bytes = options.cache.host_size, sum(model.row_bytes), sum(model.state_bytes)
    if options.hardware.ranks > 1:  # the other ranks' pages are out of this process's reach
        size = 0
    elif size is None:
        spare = int(machine.free_memory() * HOST_SHARE * options.hardware.memory_share)
        on_device = sizes.pool.capacity_tokens * token_bytes + sizes.states * state_bytes
        is_wanted = model.backend.has_own_memory and (_asks_for_host(options.cache) or _copying_beats_computing(model))
        size = min(spare, HOST_TO_DEVICE * on_device) if is_wanted else 0
    elif 0 < size < token_bytes + state_bytes:
        also = f" and one recurrent state of {state_bytes:,} bytes" if state_bytes else ""
        raise Refusal(
            f"cache.host_size has no room for one token of {token_bytes:,} bytes{also}. Raise it, or set it to 0."
        )
    states = max(int(size * STATE_SHARE) // state_bytes, 1) if 0 < state_bytes < size else 0
    return min((size - states * state_bytes) // token_bytes, MAX_POOL_TOKENS), states


def _asks_for_host(options: CacheOptions) -> bool:
    return options.host_size is not None or options.write_policy != CacheOptions().write_policy


def _copying_beats_computing(model: PagedModel) -> bool:
    """Whether copying a token's KV to the host and back is faster than computing it on the GPU.

    Nothing is timed, since the same command must give the same steps.
    """
    token_bytes = sum(model.row_bytes) + sum(model.state_bytes) / AMPLE_ROW_TOKENS  # a prompt has one state
    copied_per_second = HOST_BYTES_PER_SECOND / (2 * token_bytes)
    return copied_per_second * model.architecture.flops_per_token > PREFILL_SHARE * model.backend.peak_flops


def _identity(model: PagedModel, checkpoint: Checkpoint, options: Options) -> str:
    """Everything besides the prompt that the bits of its KV depend on. It goes into the names of stored entries."""
    backend, media = model.backend, options.media
    facts: list[object] = [checkpoint.fingerprint, options.model.precision, backend.arithmetic, backend.cache_dtype]
    facts += [media.split_images, media.max_image_tokens]
    if model.draft_head:  # its entries have hidden states too
        facts.append({"taps": model.draft_head.taps})
    return json.dumps(facts if model.fuses_gate else [*facts, "unfused"])
