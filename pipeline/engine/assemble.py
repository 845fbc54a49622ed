"""Builds an engine from a checkpoint and the options."""

import logging
from dataclasses import dataclass, replace

from pipeline.backends.protocol import Backend
from pipeline.cache.pool import PagePool
from pipeline.cache.radix import RadixCache
from pipeline.core import machine
from pipeline.core.options import CacheOptions, ModelOptions, Options, SpeculationOptions
from pipeline.engine import profile_run
from pipeline.engine.embedder import MediaEmbedder
from pipeline.engine.engine import Engine
from pipeline.engine.model_loader import load_model, open_model
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.speculative.model_drafter import ModelDrafter
from pipeline.engine.speculative.speculator import NgramDrafter, Speculator
from pipeline.engine.tiering import open_cache
from pipeline.engine.transcriber import Transcriber
from pipeline.errors import Refusal
from pipeline.media.loader import MediaLoader
from pipeline.models.encoder import Encoder
from pipeline.models.loading import footprint, heads
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel

# Sorted rows seldom return to an old prefix, so a larger pool would only fill with pages that nobody reads.
AMPLE_POOL_TOKENS = 2**18
AMPLE_ROW_TOKENS = 2**10
DRAFT_POOL_DIVISOR = 8  # a draft model serves only a few rows at once
DRAFT_OPTION = "speculation.model"
LARGEST_POOL_TOKENS = 2**30  # slots are 32-bit
WAVE_TOKENS = 2**12  # of the prompts that start together on the plain route


@dataclass
class Loaded:
    """What takes long to make, and may serve one engine after another."""

    model: PagedModel | None = None
    encoder: Encoder | None = None
    cache: RadixCache | None = None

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
) -> Engine:
    """Without a `loader` no row has media, and the encoder is not loaded. It takes one of `models` shares of memory."""
    architecture, family, embedder, loaded = checkpoint.architecture, checkpoint.family, None, loaded or Loaded()
    speculator = _open_speculator(checkpoint, backend, options, models)
    if not loaded.model:
        footprint.check_fits(checkpoint, backend, options.model.precision, bool(loader))
    size = machine.in_units(footprint.loaded_bytes(checkpoint, backend, options.model.precision, bool(loader)))
    mend = f"The model does not fit in memory. Its weights alone take about {size}. Use a smaller one."
    try:
        model = loaded.model = loaded.model or load_model(checkpoint, backend, options)
        options = _without_pages(checkpoint, options, model.not_paged) if model.not_paged else options
        if family and loader:
            loaded.encoder = loaded.encoder or Encoder(family, checkpoint.weights, backend)
            embedder = MediaEmbedder(family, loaded.encoder, loader, options.media.cache_size)
        if not loaded.cache:
            mend = "The largest step does not fit in memory. Lower scheduler.chunk_tokens and scheduler.max_running."
            pool = _size_pool(model, options, models)
            mend = "The cache does not fit in memory. Lower cache.device_size."
            model.allocate_cache(pool.capacity_tokens)
            loaded.cache = open_cache(pool, model, checkpoint, options)
    except MemoryError:
        raise Refusal(mend) from None
    scheduler = Scheduler(loaded.cache, options.scheduler, embedder, speculator, in_waves=bool(model.not_paged))
    if family and family.speech:
        return Transcriber(model, scheduler, backend.overlap_scheduling, family.speech, architecture.vocabulary_size)
    # transformers' modules need real token ids, and cannot take them from the step before.
    return Engine(model, scheduler, backend.overlap_scheduling and not architecture.is_general)


def _without_pages(checkpoint: Checkpoint, options: Options, reason: str) -> Options:
    route = f"{checkpoint.name} runs in plain batches, since {reason}"
    usual, cache = CacheOptions(), options.cache
    given = [f"cache.{key}" for key in ("storage", "host_size", "device_size", "dtype") if getattr(cache, key)]
    given += ["cache.write_policy"] * (cache.write_policy != usual.write_policy)
    for key in given + ["speculation"] * (options.speculation.method != "none"):
        raise Refusal(f"{route}, so {key} has no effect. Leave it out.")
    logging.getLogger("prefold").warning(f"Note: {route}. Prefixes are not reused.")
    scheduler = replace(options.scheduler, chunk_tokens=max(options.scheduler.chunk_tokens, WAVE_TOKENS))
    return replace(options, cache=replace(cache, enabled=False, host_size=0), scheduler=scheduler)


def check_speculation(options: Options, checkpoint: Checkpoint) -> None:
    """For a model that will decode."""
    speculation = options.speculation
    if speculation.method == "none" and speculation != SpeculationOptions():
        raise Refusal("The options of speculation need speculation=ngram or speculation=draft.")
    if (speculation.method == "draft") != bool(speculation.model):
        raise Refusal("speculation.model names the small model of speculation=draft. Give both or neither.")
    if speculation.model and checkpoint.family:
        raise Refusal(
            f"speculation=draft is for text models, and {checkpoint.name} takes media. Use speculation=ngram."
        )
    small = Checkpoint(ModelOptions(speculation.model), option=DRAFT_OPTION) if speculation.model else None
    if small and (small.family or small.tokenizer.get_vocab() != checkpoint.tokenizer.get_vocab()):
        raise Refusal(f"speculation.model={small.name} must be a text model with the tokenizer of {checkpoint.name}.")
    if small and (fault := heads.fault_in_config(small.name, small.config)):
        raise Refusal(f"{DRAFT_OPTION}: {fault}.")


def _open_speculator(checkpoint: Checkpoint, backend: Backend, options: Options, models: int) -> Speculator | None:
    speculation, drafter = options.speculation, None
    if speculation.method == "none":
        return None
    if speculation.model:
        model, cache = ModelOptions(speculation.model, precision=options.model.precision), options.cache
        hardware = replace(options.hardware, tensor_parallel=1)
        own = replace(options, model=model, hardware=hardware, speculation=SpeculationOptions())
        own = replace(own, cache=CacheOptions(page_size=cache.page_size, dtype=cache.dtype, host_size=0))
        small, its_backend = open_model(own, DRAFT_OPTION)
        if small.head_fault:
            raise Refusal(f"{DRAFT_OPTION}: {small.head_fault}.")
        engine = assemble_engine(small, its_backend, own, models=models * DRAFT_POOL_DIVISOR)
        vocabulary = min(each.architecture.vocabulary_size for each in (small, checkpoint))
        drafter = ModelDrafter(engine, small.architecture.context_length, vocabulary, its_backend.close)
    return Speculator(drafter or NgramDrafter(), speculation.max_tokens, backend.memory_bound_rows)


def _size_pool(model: PagedModel, options: Options, models: int) -> PagePool:
    architecture, page_size = model.architecture, options.cache.page_size

    def run_profile() -> None:
        steps = profile_run.largest_steps(options, architecture.context_length, architecture.vocabulary_size)
        model.profile_run(steps, profile_run.PAGES * page_size)

    token_bytes = sum(model.row_bytes)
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
    return PagePool(min(tokens, LARGEST_POOL_TOKENS) // page_size, page_size)
