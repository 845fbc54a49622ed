"""Reads a transformers config into the few facts that our decoder needs."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.backends.protocol import Attention, Rotary
from pipeline.errors import Refusal

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")


@dataclass(frozen=True)
class Architecture:
    vocabulary_size: int
    hidden_size: int
    mlp_size: int
    layers: tuple[Attention, ...]
    rotary: Rotary
    context_length: int
    norm_epsilon: float
    tied_head: bool
    head_norms: bool
    biased: frozenset[str]  # the projections that have a bias
    quantised: bool  # by MLX


def read_architecture(config: Any) -> Architecture:
    quantised = bool(getattr(config, "quantization", None))
    if getattr(config, "quantization_config", None) and not quantised:
        raise Refusal(
            "This checkpoint is already quantised, and not by MLX. Use the original, with model.precision=int8 or int4."
        )
    if config.hidden_act not in ("silu", "swish"):
        raise Refusal(f"The model's activation is {config.hidden_act}, and only silu is supported.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary, context_length = _rotary(config, head_size)
    return Architecture(
        vocabulary_size=config.vocab_size,
        hidden_size=config.hidden_size,
        mlp_size=config.intermediate_size,
        layers=tuple(
            Attention(config.num_attention_heads, config.num_key_value_heads, head_size, window)
            for window in _windows(config)
        ),
        rotary=rotary,
        context_length=context_length,
        norm_epsilon=config.rms_norm_eps,
        tied_head=config.tie_word_embeddings,
        head_norms=config.model_type == "qwen3",
        biased=_biased(config),
        quantised=quantised,
    )


def _windows(config: Any) -> list[int | None]:
    if config.model_type in ("qwen2", "qwen3"):
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
    window: int | None = config.sliding_window if config.model_type == "mistral" else None
    return [window for _ in range(config.num_hidden_layers)]


def _biased(config: Any) -> frozenset[str]:
    names = {"q_proj", "k_proj", "v_proj"} if config.model_type == "qwen2" else set()
    if config.model_type in ("llama", "qwen3") and config.attention_bias:
        names |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if config.model_type == "llama" and config.mlp_bias:
        names |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(names)


def _rotary(config: Any, head_size: int) -> tuple[Rotary, int]:
    """The frequencies, and the longest context for which they hold."""
    parameters = config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    elif kind in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config)
    else:
        raise Refusal(f"The model's rotary scaling, {kind}, is not supported.")
    if 2 * len(frequencies) != head_size:
        raise Refusal("The model rotates only part of each head, which is not supported.")

    # Past these lengths `longrope` and `dynamic` change the frequencies of earlier tokens, which no cache survives.
    context_length = config.max_position_embeddings
    if kind == "longrope":
        context_length = parameters["original_max_position_embeddings"]
    elif kind == "yarn" and parameters.get("factor"):
        stretched = parameters["factor"] * parameters.get("original_max_position_embeddings", context_length)
        context_length = max(context_length, int(stretched))
    elif kind == "linear":
        context_length = int(context_length * parameters["factor"])
    return Rotary(tuple(frequencies.tolist()), float(scale)), context_length
