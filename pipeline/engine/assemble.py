"""Builds an engine from a checkpoint and the options."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial

from pipeline.backends.protocols import Backend
from pipeline.core import machine
from pipeline.core.options import Options
from pipeline.engine.cache_setup import CacheSizes, open_cache, size_cache
from pipeline.engine.embedder import MediaEmbedder
from pipeline.engine.encoding import EncoderEngine
from pipeline.engine.engine import Engine
from pipeline.engine.model_loader import check_plain_batches, load_model, refuse_media
from pipeline.engine.parallel.experts.caches import RankCaches
from pipeline.engine.parallel.experts.scheduler import RankScheduler
from pipeline.engine.parts import EngineCache, SchedulerClass
from pipeline.engine.profile_run import ANY_JOB, JobSize
from pipeline.engine.scheduler import Scheduler, StaticScheduler
from pipeline.engine.speculative.head_drafter import HeadDrafter
from pipeline.engine.speculative.setup import attach_head, find_head, open_drafter
from pipeline.engine.speculative.speculator import Speculator
from pipeline.engine.transcription import Transcriber
from pipeline.errors import Refusal
from pipeline.media.loader import MediaLoader
from pipeline.models.encoder import Encoder
from pipeline.models.loading import footprint
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel
from pipeline.models.preprocessor import Preprocessor

STATIC_BATCH_TOKENS = 2**12  # of the prompts that start together under static batching
STEP_TOO_LARGE = "The largest step does not fit in memory. Lower scheduler.chunk_tokens and scheduler.max_running."
CACHE_TOO_LARGE = "The cache does not fit in memory. Lower cache.device_size."


@dataclass
class Loaded:
    """The parts that take long to make. `assemble_engine` fills them in, and reuses them for a later engine."""

    model: PagedModel | None = None
    encoder: Encoder | None = None
    cache: EngineCache | None = None
    leaves_room_for: JobSize = ANY_JOB  # the largest job whose steps fit beside the cache

    def load_encoder(self, checkpoint: Checkpoint, backend: Backend) -> Encoder:
        assert checkpoint.media
        self.encoder = self.encoder or Encoder(checkpoint.media, checkpoint.architecture, checkpoint.weights, backend)
        return self.encoder

    def free_cache(self) -> None:
        assert self.cache and self.model
        self.cache.close()
        self.cache = None
        self.model.allocate_cache(0)

    def clear(self) -> None:
        if self.cache:
            self.cache.close()
        if self.model:
            self.model.close()
        self.model = self.encoder = self.cache = None


def assemble_engine(
    checkpoint: Checkpoint,
    backend: Backend,
    options: Options,
    loader: MediaLoader | None = None,
    models: int = 1,
    loaded: Loaded | None = None,
    job: JobSize = ANY_JOB,
) -> Engine:
    """Build an engine whose cache takes one of `models` shares of memory. Without a `loader`, no encoder is loaded."""
    loaded, needs_encoder = loaded or Loaded(), bool(loader and loader.is_needed)
    if loaded.cache and not loaded.leaves_room_for.covers(job):
        loaded.free_cache()
        job = JobSize(decodes=job.decodes)  # of any size, so that this seldom recurs
    drafter = open_drafter(checkpoint, options, models, partial(assemble_engine, job=job))

    with _refusing_out_of_memory(lambda: _model_too_large(checkpoint, backend, options, needs_encoder)):
        model = loaded.model = loaded.model or _load_with_head(checkpoint, backend, options, needs_encoder)
        if model.architecture.is_bidirectional:
            return EncoderEngine(model, options.scheduler)
        backend.sampler.expect(model.architecture.vocabulary_size, model.architecture.logit_transform)
        if model.not_paged:
            check_plain_batches(checkpoint, options, model.not_paged, needs_encoder)
            options = _for_static_batching(checkpoint, options, model.not_paged)
        embedder = _open_embedder(loaded, checkpoint, backend, options, loader)

    with _refusing_out_of_memory(lambda: STEP_TOO_LARGE):
        if backend.graphs:  # first, since the cache takes what they leave
            _start_graphs(model, checkpoint, options, job)
        if not loaded.cache:
            sizes = size_cache(model, checkpoint, options, models, job)
            loaded.leaves_room_for = job if backend.has_own_memory and not options.cache.device_size else ANY_JOB
            loaded.cache = _allocate_cache(sizes, model, checkpoint, options)

    if model.draft_head:
        drafter = HeadDrafter(model.draft_head, loaded.cache.pool, options.scheduler.chunk_tokens)
    rules = checkpoint.transcription
    return Engine(
        model,
        loaded.cache,
        options.scheduler,
        backend.overlap_scheduling and model.takes_placeholders,
        embedder,
        Speculator(drafter, options.speculation.max_tokens, backend.memory_bound_rows) if drafter else None,
        _scheduler_class(model, options),
        Transcriber(rules, checkpoint.architecture.vocabulary_size) if rules else None,
        checkpoint.architecture.long_rope_after,
    )


@contextmanager
def _refusing_out_of_memory(message: Callable[[], str]) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise Refusal(message()) from None


def _model_too_large(checkpoint: Checkpoint, backend: Backend, options: Options, needs_encoder: bool) -> str:
    ranks = options.hardware.expert_parallel
    weights = footprint.loaded_bytes(checkpoint, backend, options.model.precision, needs_encoder, ranks)
    size = machine.format_bytes(weights) + (" on each rank" if ranks > 1 else "")
    return f"The model does not fit in memory. Its weights alone take about {size}. Use a smaller one."


def _load_with_head(checkpoint: Checkpoint, backend: Backend, options: Options, needs_encoder: bool) -> PagedModel:
    """Load the model, with its draft head if the options ask for one."""
    head, precision, ranks = find_head(options, checkpoint), options.model.precision, options.hardware.expert_parallel
    footprint.check_fits(checkpoint, backend, precision, needs_encoder, head.fetch() if head else 0, ranks)
    model = load_model(checkpoint, backend, options)
    if head:
        attach_head(model, head)
    return model


def _open_embedder(
    loaded: Loaded, checkpoint: Checkpoint, backend: Backend, options: Options, loader: MediaLoader | None
) -> MediaEmbedder | None:
    """The media encoder is loaded now if the job needs it, and otherwise when a row first brings media."""
    assert loaded.model
    if not (checkpoint.media and loader):
        return None
    load_encoder: Callable[[], Encoder] = partial(loaded.load_encoder, checkpoint, backend)
    if loaded.model.not_paged:  # a row may still bring media in its messages, and then fails
        load_encoder = partial(refuse_media, checkpoint, loaded.model.not_paged)
    preprocessor = Preprocessor(checkpoint.media, loader, backend.pictures)
    embedder = MediaEmbedder(checkpoint.media, load_encoder, preprocessor, options.media.cache_size)
    if loader.is_needed:
        load_encoder()
    elif backend.has_own_memory:  # the KV pool will leave no room for it later
        with suppress(Refusal):
            load_encoder()
    return embedder


def _allocate_cache(sizes: CacheSizes, model: PagedModel, checkpoint: Checkpoint, options: Options) -> EngineCache:
    with _refusing_out_of_memory(lambda: CACHE_TOO_LARGE):
        model.allocate_cache(sizes.pool.capacity_tokens, sizes.states, sizes.window_pages * sizes.pool.page_size)
        if (ranks := options.hardware.expert_parallel) > 1:
            return RankCaches([open_cache(deepcopy(sizes), model, checkpoint, options) for _ in range(ranks)])
        return open_cache(sizes, model, checkpoint, options)


def _scheduler_class(model: PagedModel, options: Options) -> SchedulerClass:
    if options.hardware.expert_parallel > 1:
        return RankScheduler
    return StaticScheduler if model.not_paged else Scheduler


def _start_graphs(model: PagedModel, checkpoint: Checkpoint, options: Options, job: JobSize) -> None:
    reason = model.start_graphs(job.rows(options) if job.decodes else 0, options.cache.page_size)
    if reason and job.decodes:
        note = f"hardware.cuda_graphs has no effect on {checkpoint.name}, since {reason}"
        logging.getLogger("prefold").warning(f"Note: {note}. Steps of few rows will be slower.")


def _for_static_batching(checkpoint: Checkpoint, options: Options, reason: str) -> Options:
    """The options for a model that cannot use the paged cache."""
    route, cache = f"{checkpoint.name} runs in plain batches, since {reason}", options.cache
    logging.getLogger("prefold").warning(f"Note: {route}. Prefixes are not reused.")
    scheduler = replace(options.scheduler, chunk_tokens=max(options.scheduler.chunk_tokens, STATIC_BATCH_TOKENS))
    return replace(options, cache=replace(cache, enabled=False, host_size=0), scheduler=scheduler)
