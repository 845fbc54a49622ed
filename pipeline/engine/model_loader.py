"""Opens a checkpoint and its backend, and loads the model that suits them."""

from dataclasses import replace
from typing import Literal, NamedTuple, NoReturn

from pipeline.backends import hardware
from pipeline.backends.protocols import Backend
from pipeline.backends.select import check_hardware, open_backend
from pipeline.core.options import CacheOptions, NumberType, Options
from pipeline.engine.cache_setup import check_tiers
from pipeline.engine.parallel.experts.leader import ExpertLeader, check_expert_parallel
from pipeline.engine.parallel.ranks import rank_options
from pipeline.engine.parallel.tensors import TensorLeader, check_tensor_parallel, open_shard_backend
from pipeline.errors import Refusal
from pipeline.models import families
from pipeline.models.adapted_decoder import AdaptedDecoder
from pipeline.models.decoder import Decoder
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel
from pipeline.models.text_encoder.model import TextEncoder


class Route(NamedTuple):
    """How a model runs: on our decoder, as transformers' modules over our pages, or in plain batches."""

    name: Literal["built_in", "general", "plain"]
    reason: str = ""  # for plain batches


def open_model(options: Options, option: str = "model") -> tuple[Checkpoint, Backend]:
    """Open the checkpoint and its backend. What cannot run is refused here, before any weight is fetched."""
    check_hardware(options)
    checkpoint = Checkpoint(options.model, options.media, option)
    backend = backend_for(checkpoint, options)
    if options.model.precision not in (allowed := backend.weights.quantised_precisions) and checkpoint.is_quantised:
        fix = "Leave model.precision out" + "".join(f", or use {other}" for other in allowed if other != "full")
        raise Refusal(f"{checkpoint.name} is already quantised. {fix}.")
    if (positions := checkpoint.architecture.encoder_positions) % options.cache.page_size:
        raise Refusal(f"For {checkpoint.name}, cache.page_size must divide the {positions} positions of its audio.")
    check_tiers(options.cache, backend.has_own_memory)
    return checkpoint, backend


def defaults_to_float16(checkpoint: Checkpoint, options: Options) -> bool:
    """Whether the number type is left to us, and float16 is the faster one for a model not known to overflow it."""
    if options.hardware.dtype or families.overflows_float16(checkpoint.config):
        return False
    return hardware.emulates_bfloat16(check_hardware(options), options.hardware.device)


def with_dtype(options: Options, dtype: NumberType) -> Options:
    return replace(options, hardware=replace(options.hardware, dtype=dtype))


def backend_for(checkpoint: Checkpoint, options: Options) -> Backend:
    options = with_dtype(options, "float16") if defaults_to_float16(checkpoint, options) else options
    architecture = checkpoint.architecture
    if options.hardware.tensor_parallel > 1:
        check_tensor_parallel(options, architecture)
        return open_shard_backend(options, architecture, 0)
    if options.hardware.expert_parallel > 1:
        check_expert_parallel(options, architecture)
        options = rank_options(options, 0)
    return open_backend(options, architecture.attentions)


def load_model(checkpoint: Checkpoint, backend: Backend, options: Options) -> PagedModel:
    architecture, weights = checkpoint.architecture, checkpoint.weights
    if architecture.text_encoder:
        return TextEncoder(architecture, weights, backend)
    if architecture.is_fallback:
        from pipeline.models.fallback.routes import open_fallback  # this import takes seconds

        return open_fallback(checkpoint, backend)
    if options.hardware.tensor_parallel > 1:
        return TensorLeader(architecture, weights, backend, options)
    if options.hardware.expert_parallel > 1:
        return ExpertLeader(architecture, weights, backend, options)
    if checkpoint.media and checkpoint.media.own_decoder:
        return checkpoint.media.own_decoder(architecture, weights, backend, checkpoint.config)
    return (AdaptedDecoder if options.model.is_adapted else Decoder)(architecture, weights, backend)


def route_of(model: PagedModel) -> Route:
    if model.not_paged:
        return Route("plain", model.not_paged)
    return Route("general" if model.architecture.is_fallback else "built_in")


def forecast_route(checkpoint: Checkpoint) -> Route:
    """The route that `load_model` will take, or its refusal, as far as the config tells. No weight is fetched."""
    if not checkpoint.architecture.is_fallback:
        return Route("built_in")
    from pipeline.models.fallback.routes import forecast  # this import takes seconds

    reason = forecast(checkpoint).not_paged
    return Route("plain" if reason else "general", reason)


def refuse_media(checkpoint: Checkpoint, reason: str) -> NoReturn:
    """Refuse media for a model in plain batches, which have no way to take an encoder's embeddings."""
    fix = "Use another model, or media.enabled=false for the text alone"
    raise Refusal(f"{checkpoint.name} runs in plain batches, since {reason}. Plain batches take no media. {fix}.")


def check_plain_batches(checkpoint: Checkpoint, options: Options, reason: str, has_media: bool) -> None:
    """Refuse what needs our pages, for a model that cannot use them."""
    route, cache = f"{checkpoint.name} runs in plain batches, since {reason}", options.cache
    given = {f"cache.{key}": getattr(cache, key) for key in ("storage", "host_size", "device_size", "dtype")}
    given["cache.write_policy"] = cache.write_policy != CacheOptions().write_policy
    given["speculation"] = options.speculation.method != "none"
    if key := next(filter(given.get, given), None):
        raise Refusal(f"{route}, so {key} has no effect. Leave it out.")
    if has_media:
        refuse_media(checkpoint, reason)
