"""A config's rotary positions, and the order of a head's dimensions that our kernels turn."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.backends.protocol import Rope
from pipeline.errors import NotBuiltIn


def read_rotary(config: Any, head_size: int, layer_type: str | None = None) -> Rope:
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


def no_rotary(head_size: int) -> Rope:
    return Rope((0.0,) * (head_size // 2))


def usable_context(config: Any, stated: int) -> int:
    """The longest context for which the frequencies hold."""
    given = getattr(config, "rope_parameters", None) or {}
    by_layer_type = [each for each in given.values() if isinstance(each, dict)]
    lengths = []
    for parameters in by_layer_type or [given]:
        kind, original = parameters.get("rope_type"), parameters.get("original_max_position_embeddings", stated)
        # Past these lengths `longrope` and `dynamic` change the frequencies of earlier tokens, which no cache survives.
        if kind in ("longrope", "dynamic"):
            return int(original if kind == "longrope" else stated)
        if kind == "yarn" and parameters.get("factor"):
            lengths.append(parameters["factor"] * original)
        elif kind == "linear" and not by_layer_type:  # Gemma states the stretched length
            lengths.append(parameters["factor"] * stated)
    return int(max([stated, *lengths]))


def in_halves(weight: Tensor, head_size: int) -> Tensor:
    """Some models turn neighbouring outputs together. Reordering queries and keys alike changes no score."""
    return torch.unflatten(weight, 0, (-1, head_size // 2, 2)).transpose(1, 2).flatten(0, 2).contiguous()
