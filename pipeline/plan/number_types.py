"""The default number types that have changed since a release, and the options that restore the old ones."""

from collections.abc import Container
from dataclasses import replace

from pipeline.backends.protocols import Backend
from pipeline.core.compatibility import FLOAT16, INTEGER_KV, SHORT_SUMS, Change
from pipeline.core.options import Options
from pipeline.engine.model_loader import defaults_to_float16, with_dtype
from pipeline.models.loading.checkpoint import Checkpoint


def newer_defaults(checkpoint: Checkpoint, backend: Backend, options: Options) -> set[Change]:
    """The changed defaults that this backend uses, given the options that it was opened with."""
    is_taken = {
        FLOAT16: defaults_to_float16(checkpoint, options),
        SHORT_SUMS: backend.weights.has_short_sums and options.model.short_sums,
        INTEGER_KV: backend.cache_dtype == "k16v8" and not options.cache.dtype,
    }
    return {change for change in is_taken if is_taken[change]}


def without(changes: Container[Change], options: Options) -> Options:
    if FLOAT16 in changes:
        options = with_dtype(options, "bfloat16")
    if SHORT_SUMS in changes:
        options = replace(options, model=replace(options.model, short_sums=False))
    if INTEGER_KV in changes:
        options = replace(options, cache=replace(options.cache, dtype="float16"))
    return options


def notes_on(checkpoint: Checkpoint, backend: Backend, options: Options) -> list[str]:
    """A note if `model.short_sums=false` has no effect on this model."""
    if options.model.short_sums:
        return []
    if not backend.weights.has_short_sums:
        return ["model.short_sums=false has no effect. Only int8 and int4 have short sums, and only on avx2."]
    if checkpoint.is_quantised:
        return [f"model.short_sums=false has no effect on those weights of {checkpoint.name} that come quantised."]
    return []
