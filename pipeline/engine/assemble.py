"""Builds an engine from a checkpoint and the options."""

from pipeline.backends.protocol import Backend
from pipeline.backends.select import check_hardware, open_backend
from pipeline.cache.pool import PagePool
from pipeline.engine import rehearsal
from pipeline.engine.embedder import MediaEmbedder
from pipeline.engine.engine import Engine
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.tiering import check_tiers, open_cache
from pipeline.engine.transcriber import Transcriber
from pipeline.errors import Refusal
from pipeline.media.loader import MediaLoader
from pipeline.models.checkpoint import Checkpoint
from pipeline.models.decoder import Decoder
from pipeline.models.encoder import Encoder
from pipeline.models.speech_decoder import SpeechDecoder
from pipeline.options import Options

# Sorted rows seldom return to an old prefix, so a larger pool would only fill with pages that nobody reads.
AMPLE_POOL_TOKENS = 2**18
AMPLE_ROW_TOKENS = 2**10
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
    mend = "The model does not fit in memory. Use a smaller one."
    try:
        model = (SpeechDecoder if architecture.sound_positions else Decoder)(architecture, checkpoint.weights, backend)
        if family and loader:
            encoder = Encoder(family, checkpoint.weights, backend)
            embedder = MediaEmbedder(family, encoder, loader, options.media.cache_size)
        mend = "The largest step does not fit in memory. Lower scheduler.chunk_tokens and scheduler.max_running."
        pool = _size_pool(model, options, models)
        mend = "The cache does not fit in memory. Lower cache.device_size."
        model.allocate_cache(pool.capacity_tokens)
    except MemoryError:
        raise Refusal(mend) from None
    scheduler = Scheduler(open_cache(pool, model, checkpoint, options), options.scheduler, embedder)
    if family and family.speech:
        return Transcriber(model, scheduler, backend.runs_ahead, family.speech, architecture.vocabulary_size)
    return Engine(model, scheduler, backend.runs_ahead)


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
