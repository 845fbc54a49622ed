"""Reads RoPE (rotary position embedding) from a config, and reorders weights to the layout that our kernels rotate."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.backends.specs import Rope, Weight
from pipeline.errors import NotBuiltIn


def read_rope(config: Any, head_size: int, layer_type: str | None = None) -> Rope:
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    elif kind in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    else:
        raise NotBuiltIn(f"The model's rotary scaling, {kind}, is not supported.")
    if 2 * len(frequencies) != head_size:
        raise NotBuiltIn("The model rotates only part of each head, which is not supported.")
    return Rope(tuple(frequencies.tolist()), float(scale))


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


def deinterleave(weight: Weight, head_size: int) -> Tensor:
    """Move RoPE's adjacent pairs of outputs into a head's two halves. Done to queries and keys, it changes no score."""
    assert isinstance(weight, Tensor), "no family with interleaved RoPE loads quantised weights"
    return torch.unflatten(weight, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()
