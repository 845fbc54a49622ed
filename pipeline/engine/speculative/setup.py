"""Checks the speculation options, and opens the drafter that they ask for."""

from collections.abc import Callable
from dataclasses import replace

from pipeline.core.options import CacheOptions, ModelOptions, Options, SpeculationOptions
from pipeline.engine.engine import Engine
from pipeline.engine.model_loader import open_model
from pipeline.engine.speculative.drafters import ModelDrafter, NgramDrafter
from pipeline.engine.speculative.speculator import Drafter
from pipeline.errors import Refusal
from pipeline.models.decoder import Decoder
from pipeline.models.draft_heads.eagle import StoredEagle
from pipeline.models.draft_heads.head import StoredHead
from pipeline.models.draft_heads.mtp import StoredMtp
from pipeline.models.loading import heads
from pipeline.models.loading.checkpoint import Checkpoint
from pipeline.models.paged import PagedModel

DRAFT_POOL_DIVISOR = 8  # a draft model serves only a few rows at once
DRAFT_OPTION = "speculation.model"
DRAFT_MODELS = {"draft": "a small model with the same tokenizer", "eagle": "an EAGLE-3 head trained for the model"}


def check_speculation(options: Options, checkpoint: Checkpoint) -> None:
    """Refuse speculation options that conflict, or a draft model or head that does not suit this one."""
    speculation = options.speculation
    if speculation.method == "none" and speculation != SpeculationOptions():
        raise Refusal("The options of speculation need speculation=ngram, draft, mtp or eagle.")
    if speculation.method in DRAFT_MODELS and not speculation.model:
        raise Refusal(f"speculation={speculation.method} needs speculation.model, {DRAFT_MODELS[speculation.method]}.")
    if speculation.method not in DRAFT_MODELS and speculation.model:
        raise Refusal(
            f"speculation={speculation.method} takes no speculation.model. Leave it out, or use speculation=draft "
            "for a small model or speculation=eagle for an EAGLE-3 head."
        )
    if find_head(options, checkpoint):
        return
    if speculation.model and checkpoint.has_released_media:
        raise Refusal(
            f"speculation=draft is for text models, and {checkpoint.name} takes media. Use speculation=ngram."
        )
    small = Checkpoint(ModelOptions(speculation.model), option=DRAFT_OPTION) if speculation.model else None
    if small and (small.has_released_media or small.tokenizer.get_vocab() != checkpoint.tokenizer.get_vocab()):
        raise Refusal(f"speculation.model={small.name} must be a text model with the tokenizer of {checkpoint.name}.")
    if small and (fault := heads.fault_in_config(small.name, small.config)):
        raise Refusal(f"{DRAFT_OPTION}: {fault}.")


def find_head(options: Options, checkpoint: Checkpoint) -> StoredHead | None:
    """The draft head that the options ask for, if any. No weight is fetched."""
    speculation = options.speculation
    if not speculation.uses_head:
        return None
    asked, otherwise = f"speculation={speculation.method}", "Use speculation=ngram or draft"
    if not checkpoint.architecture.layers:
        raise Refusal(f"{asked} needs the built-in decoder, and {checkpoint.name} does not run on it. {otherwise}.")
    if options.hardware.tensor_parallel > 1:
        raise Refusal(f"{asked} runs on one device, and hardware.tensor_parallel divides the model. {otherwise}.")
    return StoredEagle(speculation.model, DRAFT_OPTION, checkpoint) if speculation.model else StoredMtp(checkpoint)


def attach_head(model: PagedModel, stored: StoredHead) -> None:
    assert isinstance(model, Decoder)
    with model.backend.active():
        model.attach(stored.load(model))


def open_drafter(
    checkpoint: Checkpoint, options: Options, models: int, assemble: Callable[..., Engine]
) -> Drafter | None:
    """The n-gram or draft-model drafter, if the options ask for one. `assemble` builds an engine."""
    if options.speculation.method == "none" or options.speculation.uses_head:
        return None
    if not options.speculation.model:
        return NgramDrafter()
    draft_options = replace(
        options,
        model=ModelOptions(
            options.speculation.model, precision=options.model.precision, short_sums=options.model.short_sums
        ),
        hardware=replace(options.hardware, tensor_parallel=1, expert_parallel=1),
        speculation=SpeculationOptions(),
        cache=CacheOptions(page_size=options.cache.page_size, dtype=options.cache.dtype, host_size=0),
    )
    small, backend = open_model(draft_options, DRAFT_OPTION)
    if small.head_fault:
        raise Refusal(f"{DRAFT_OPTION}: {small.head_fault}.")
    engine = assemble(small, backend, draft_options, models=models * DRAFT_POOL_DIVISOR)
    vocabulary_size = min(small.architecture.vocabulary_size, checkpoint.architecture.vocabulary_size)
    return ModelDrafter(engine, small.architecture.context_length, vocabulary_size, backend.close)
