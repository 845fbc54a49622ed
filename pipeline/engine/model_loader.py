"""Opens a checkpoint and its backend, and loads the model that suits them."""

from pipeline.backends.protocol import Backend
from pipeline.backends.select import check_hardware, open_backend
from pipeline.core.options import Options
from pipeline.engine.parallel import ranks
from pipeline.engine.tiering import check_tiers
from pipeline.errors import Refusal
from pipeline.models.adapted_decoder import AdaptedDecoder
from pipeline.models.decoder import Decoder
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel
from pipeline.models.shard import divided
from pipeline.models.speech_decoder import SpeechDecoder


def open_model(options: Options, option: str = "model") -> tuple[Checkpoint, Backend]:
    """Refuses what cannot run, before any weight is fetched."""
    check_hardware(options)
    checkpoint = Checkpoint(options.model, options.media, option)
    backend = backend_for(checkpoint, options)
    if checkpoint.architecture.quantised:
        if not backend.reads_quantised:
            raise Refusal(f"{checkpoint.name} is quantised by MLX. Use hardware=metal or mlx, or the original model.")
        if options.model.precision != "full":
            raise Refusal(f"{checkpoint.name} is already quantised. Leave model.precision out.")
    if (sound := checkpoint.architecture.sound_positions) % options.cache.page_size:
        raise Refusal(f"For {checkpoint.name}, cache.page_size must divide the {sound} positions of its sound.")
    check_tiers(options.cache, backend.has_own_memory)
    return checkpoint, backend


def backend_for(checkpoint: Checkpoint, options: Options) -> Backend:
    architecture, count = checkpoint.architecture, options.hardware.tensor_parallel
    if count == 1:
        return open_backend(options, architecture.layers)
    ranks.check_ranks(options, architecture)
    return open_backend(ranks.of_rank(options, 0), divided(architecture, count).layers)


def load_model(checkpoint: Checkpoint, backend: Backend, options: Options) -> PagedModel:
    architecture, weights = checkpoint.architecture, checkpoint.weights
    if architecture.is_general:  # these imports take seconds
        from pipeline.models.fallback.modules import Modules
        from pipeline.models.fallback.routes import open_general

        return open_general(architecture, Modules(checkpoint.config, weights, checkpoint.trusts_code), backend)
    if options.hardware.tensor_parallel > 1:
        if options.model.is_adapted:  # by one step of the DAG
            ranks.check_ranks(options, architecture)
        return ranks.Leader(architecture, weights, backend, options)
    kind = SpeechDecoder if architecture.sound_positions else AdaptedDecoder if options.model.is_adapted else Decoder
    return kind(architecture, weights, backend)
