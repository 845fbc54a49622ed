"""Reads RoPE (rotary position embedding) from a config, and reorders weights to the layout that our kernels rotate."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.backends.specs import Rope
from pipeline.errors import NotBuiltIn


def read_rope(config: Any, head_size: int, layer_type: str | None = None, partial: bool = False) -> Rope:
    """With `partial`, only the share of a head that the config's `partial_rotary_factor` gives is rotated."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    size = int(head_size * parameters.get("partial_rotary_factor", 1)) if partial else head_size
    if kind == "default":
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    elif kind in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    else:
        raise NotBuiltIn(f"The model's rotary scaling, {kind}, is not supported.")
    if 2 * len(frequencies) != size:
        raise NotBuiltIn("The model rotates only part of each head, which is not supported.")
    rope = Rope(tuple(frequencies.tolist()), float(scale))
    if kind != "longrope" or layer_type:
        return rope
    long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=parameters["original_max_position_embeddings"] + 1)
    return replace(rope, long_frequencies=tuple(long_frequencies.tolist()))


def long_rope_after(config: Any) -> int | None:
    """For `longrope`, the length past which a sequence takes the long frequencies, if the context is longer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    if parameters.get("rope_type") != "longrope":
        return None
    original = int(parameters["original_max_position_embeddings"])
    return original if original < config.max_position_embeddings else None


def no_rope(head_size: int) -> Rope:
    """A RoPE that rotates nothing."""
    return Rope((0.0,) * (head_size // 2))


def usable_context(config: Any, stated: int) -> int:
    """The longest context for which a config's RoPE frequencies hold, given the length that it states."""
    given = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [value for value in given.values() if isinstance(value, dict)]
    lengths = []
    for parameters in by_layer_type or [given]:
        kind, original = parameters.get("rope_type"), parameters.get("original_max_position_embeddings", stated)
        # Past these lengths `longrope` and `dynamic` change the frequencies of earlier tokens, which no cache survives.
        if kind in ("longrope", "dynamic"):
            return int(original if kind == "longrope" else stated)
        if kind == "yarn" and parameters.get("factor"):
            lengths.append(parameters["factor"] * original)
        elif kind == "linear" and not by_layer_type:  # a config by layer type states the scaled length
            lengths.append(parameters["factor"] * stated)
    return int(max([stated, *lengths]))


def deinterleave(weight: Tensor, head_size: int) -> Tensor:
    """Move RoPE's adjacent pairs of outputs into a head's two halves. Done to queries and keys, it changes no score."""
    return torch.unflatten(weight, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()
