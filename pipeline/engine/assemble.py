"""Builds an engine from a checkpoint and the options."""

from dataclasses import replace

from pipeline.backends.protocol import Backend
from pipeline.backends.select import check_hardware, open_backend
from pipeline.cache.pool import PagePool
from pipeline.engine import rehearsal
from pipeline.engine.embedder import MediaEmbedder
from pipeline.engine.engine import Engine
from pipeline.engine.model_drafter import ModelDrafter
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.speculation import NgramDrafter, Speculator
from pipeline.engine.tiering import check_tiers, open_cache
from pipeline.engine.transcriber import Transcriber
from pipeline.errors import Refusal
from pipeline.media.loader import MediaLoader
from pipeline.models.adapted_decoder import AdaptedDecoder
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.decoder import Decoder
from pipeline.models.encoder import Encoder
from pipeline.models.speech_decoder import SpeechDecoder
from pipeline.options import CacheOptions, ModelOptions, Options, SpeculationOptions

# Sorted rows seldom return to an old prefix, so a larger pool would only fill with pages that nobody reads.
AMPLE_POOL_TOKENS = 2**18
AMPLE_ROW_TOKENS = 2**10
DRAFT_POOL_DIVISOR = 8  # a draft model serves only a few rows at once
LARGEST_POOL_TOKENS = 2**30  # slots are 32-bit


def open_model(options: Options) -> tuple[Checkpoint, Backend]:
    """Refuses what cannot run, before any weight is fetched."""
    check_hardware(options)
    checkpoint = Checkpoint(options.model, options.media)
    backend = open_backend(options, checkpoint.architecture.layers)
    if checkpoint.architecture.quantised:
        if not backend.reads_quantised:
            raise Refusal(f"{checkpoint.name} is quantised by MLX. Use hardware=metal or mlx, or the original model.")
        if options.model.precision != "full":
            raise Refusal(f"{checkpoint.name} is already quantised. Leave model.precision out.")
    if (sound := checkpoint.architecture.sound_positions) % options.cache.page_size:
        raise Refusal(f"For {checkpoint.name}, cache.page_size must divide the {sound} positions of its sound.")
    check_tiers(options.cache, backend.has_own_memory)
    return checkpoint, backend


def assemble_engine(
    checkpoint: Checkpoint, backend: Backend, options: Options, loader: MediaLoader | None = None, models: int = 1
) -> Engine:
    """Without a `loader` no row has media, and the encoder is not loaded. It takes one of `models` shares of memory."""
    architecture, family, embedder = checkpoint.architecture, checkpoint.family, None
    speculator = _open_speculator(checkpoint, backend, options, models)
    mend = "The model does not fit in memory. Use a smaller one."
    try:
        kind = AdaptedDecoder if options.model.is_adapted else Decoder
        model = (SpeechDecoder if architecture.sound_positions else kind)(architecture, checkpoint.weights, backend)
        if family and loader:
            encoder = Encoder(family, checkpoint.weights, backend)
            embedder = MediaEmbedder(family, encoder, loader, options.media.cache_size)
        mend = "The largest step does not fit in memory. Lower scheduler.chunk_tokens and scheduler.max_running."
        pool = _size_pool(model, options, models)
        mend = "The cache does not fit in memory. Lower cache.device_size."
        model.allocate_cache(pool.capacity_tokens)
    except MemoryError:
        raise Refusal(mend) from None
    scheduler = Scheduler(open_cache(pool, model, checkpoint, options), options.scheduler, embedder, speculator)
    if family and family.speech:
        return Transcriber(model, scheduler, backend.runs_ahead, family.speech, architecture.vocabulary_size)
    return Engine(model, scheduler, backend.runs_ahead)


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
    small = Checkpoint(ModelOptions(speculation.model)) if speculation.model else None
    if small and (small.family or small.tokenizer.get_vocab() != checkpoint.tokenizer.get_vocab()):
        raise Refusal(f"speculation.model={small.name} must be a text model with the tokenizer of {checkpoint.name}.")


def _open_speculator(checkpoint: Checkpoint, backend: Backend, options: Options, models: int) -> Speculator | None:
    speculation, drafter = options.speculation, None
    if speculation.method == "none":
        return None
    if speculation.model:
        model, cache = ModelOptions(speculation.model, precision=options.model.precision), options.cache
        own = replace(options, model=model, speculation=SpeculationOptions())
        own = replace(own, cache=CacheOptions(page_size=cache.page_size, dtype=cache.dtype, host_size=0))
        small, its_backend = open_model(own)
        engine = assemble_engine(small, its_backend, own, models=models * DRAFT_POOL_DIVISOR)
        vocabulary = min(each.architecture.vocabulary_size for each in (small, checkpoint))
        drafter = ModelDrafter(engine, small.architecture.context_length, vocabulary, its_backend.close)
    return Speculator(drafter or NgramDrafter(), speculation.max_tokens, backend.memory_bound_rows)


def _size_pool(model: Decoder, options: Options, models: int) -> PagePool:
    architecture, page_size = model.architecture, options.cache.page_size

    def rehearse() -> None:
        steps = rehearsal.largest_steps(options, architecture.context_length, architecture.vocabulary_size)
        model.rehearse(steps, rehearsal.PAGES * page_size)

    token_bytes = sum(model.row_bytes)
    if options.cache.device_size:
        tokens = options.cache.device_size // token_bytes
    else:
        ample = max(AMPLE_POOL_TOKENS, AMPLE_ROW_TOKENS * options.scheduler.max_running, architecture.context_length)
        with model.backend.active():
            tokens = min(model.backend.cache_budget(rehearse) // models // token_bytes, ample)
    if tokens < page_size:
        raise Refusal(
            f"The cache has no room for one page of {page_size * token_bytes} bytes. "
            "Raise cache.device_size or hardware.memory_share, or free some memory."
        )
    return PagePool(min(tokens, LARGEST_POOL_TOKENS) // page_size, page_size)
