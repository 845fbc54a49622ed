"""RoPE's keys and tensors in a GGUF file, as transformers' `rope_parameters`."""

import math
from typing import Any

from pipeline.errors import Refusal
from pipeline.models.families.gguf.metadata import Metadata
from pipeline.models.families.gguf.tensors import FIX, Tensors

DEFAULT_BASE = 10_000.0
SCALINGS = {kind: kind for kind in ("none", "linear", "yarn", "longrope")}


def rope_parameters(metadata: Metadata, tensors: Tensors, size: int) -> dict[str, Any]:
    """`size` is that of the part of a head that is rotated."""
    kind, context = metadata.choice("rope.scaling.type", SCALINGS, "linear"), metadata.count("context_length")
    factor = metadata.number("rope.scaling.factor", metadata.number("rope.scale_linear", 1))
    factor = 1.0 if kind == "none" else factor
    base = {"rope_theta": metadata.number("rope.freq_base", DEFAULT_BASE)}
    original = metadata.count("rope.scaling.original_context_length", context)
    if kind == "yarn":
        return base | _yarn(metadata, factor, original)
    if kind == "longrope" or "rope_factors_long.weight" in tensors:
        short, long = (rope_factors(tensors, f"rope_factors_{end}.weight", size) for end in ("short", "long"))
    elif "rope_freqs.weight" in tensors:  # Llama 3's scaling, of which only the result is kept
        short = long = rope_factors(tensors, "rope_freqs.weight", size)
        original = context
    else:
        metadata.expect("rope.scaling.attn_factor", 1)
        return base | ({"rope_type": "default"} if factor == 1 else {"rope_type": "linear", "factor": factor})
    return base | {
        "rope_type": "longrope",
        "short_factor": [factor * value for value in short],
        "long_factor": [factor * value for value in long],
        "factor": max(context / original, 1.0),
        "original_max_position_embeddings": original,
        "attention_factor": metadata.number("rope.scaling.attn_factor", 1),
    }


def rope_factors(tensors: Tensors, name: str, size: int) -> list[float]:
    """What each pair's frequency is divided by."""
    factors: list[float] = tensors.take(name, size // 2).read().float().tolist()
    if not all(0 < factor < math.inf for factor in factors):
        raise Refusal(f"The GGUF file's tensor {name} has a factor that is not a positive number. {FIX}")
    return factors


def _yarn(metadata: Metadata, factor: float, original: int) -> dict[str, Any]:
    metadata.expect("rope.scaling.yarn_ext_factor", 1)
    metadata.expect("rope.scaling.attn_factor", 1)
    parameters = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": original}
    for name, key in [("attention_factor", "attn_factor"), ("beta_fast", "beta_fast"), ("beta_slow", "beta_slow")]:
        if value := metadata.number(f"rope.scaling.yarn_{key}", 0):
            parameters[name] = value
    # The key may also hold a config's `attn_factor`, which transformers and llama.cpp both pass over. That multiplies
    # YaRN's own scale, and where it is published, it is that scale's inverse.
    if math.isclose(metadata.number("rope.scaling.yarn_attn_factor", 0) * _yarn_scale(factor), 1, rel_tol=1e-5):
        del parameters["attention_factor"]
    if "rope.scaling.yarn_truncate" in metadata:
        parameters["truncate"] = metadata.flag("rope.scaling.yarn_truncate", True)
    return parameters


def _yarn_scale(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))
