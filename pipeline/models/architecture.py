"""Reads a transformers config into the few facts that our decoder needs."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from pipeline.backends.protocol import Activation, Attention, Rotary, Routing
from pipeline.errors import Refusal

PLAIN_TYPES = ("llama", "mistral", "qwen2", "qwen3")
MODEL_TYPES = (*PLAIN_TYPES, "qwen3_moe", "mixtral", "gemma3_text")
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class Mixture:
    layers: frozenset[int]  # the others have a plain MLP
    experts: int
    size: int
    routing: Routing
    module: str  # in a checkpoint
    projections: tuple[str, str, str]  # its names for gate, up and down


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
    activation: Activation = "silu"
    mixture: Mixture | None = None
    window_rotary: Rotary | None = None  # for the layers that have a window
    # Gemma scales its embeddings, stores each norm less one, and norms each branch's output too.
    is_gemma: bool = False
    query_scale: float = 1.0  # beyond the usual root of the head's size
    # Of a speech model: the positions that come before a request's tokens, and how many of those hold sound.
    sound_positions: int = 0
    heard_positions: int = 0


def read_architecture(whole: Any) -> Architecture:
    config = whole.get_text_config()
    quantised = bool(getattr(whole, "quantization", None)) and whole.model_type in PLAIN_TYPES
    if (getattr(whole, "quantization_config", None) or getattr(whole, "quantization", None)) and not quantised:
        raise Refusal(
            "This checkpoint is already quantised, and is not one of MLX's Llama, Mistral or Qwen models. "
            "Use the original, with model.precision=int8 or int4."
        )
    if whole.model_type == "whisper":
        return _speech_architecture(whole)
    if _kind(config) not in MODEL_TYPES:
        raise Refusal(f"The model's decoder is a {config.model_type}. The supported ones are {', '.join(MODEL_TYPES)}.")
    is_gemma, mixture = config.model_type == "gemma3_text", _mixture(config)
    activation = ACTIVATIONS.get(name := config.hidden_activation if is_gemma else config.hidden_act)
    if not activation or (mixture and activation != "silu"):
        raise Refusal(f"The model's activation is {name}, which is not supported.")
    for setting in ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention"):
        if getattr(config, setting, None):
            raise Refusal(f"The model sets {setting}, which is not supported.")
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    rotary, context_length = _rotary(config, head_size, "full_attention" if is_gemma else None)
    if config.model_type == "qwen2_5_vl_text":
        sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
        rotary = replace(rotary, axes=tuple(index % 3 for index, size in enumerate(sections) for _ in range(size)))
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
        tied_head=any(getattr(each, "tie_word_embeddings", False) for each in (whole, config)),
        head_norms=config.model_type in ("qwen3", "qwen3_moe", "gemma3_text"),
        biased=_biased(config),
        quantised=quantised,
        activation=activation,
        mixture=mixture,
        window_rotary=_rotary(config, head_size, "sliding_attention")[0] if is_gemma else None,
        is_gemma=is_gemma,
        query_scale=(head_size / config.query_pre_attn_scalar) ** 0.5 if is_gemma else 1.0,
    )


def sound_positions(config: Any) -> int:
    """Rounded up, so that the tokens after them start a page of any usual size."""
    return int(-(-config.max_source_positions // 64) * 64)


def _speech_architecture(config: Any) -> Architecture:
    if config.activation_function != "gelu":
        raise Refusal(f"The model's activation is {config.activation_function}, and only gelu is supported.")
    heads, head_size = config.decoder_attention_heads, config.d_model // config.decoder_attention_heads
    return Architecture(
        vocabulary_size=config.vocab_size,
        hidden_size=config.d_model,
        mlp_size=config.decoder_ffn_dim,
        layers=(Attention(heads, heads, head_size),) * config.decoder_layers,
        rotary=Rotary((0.0,) * (head_size // 2)),  # its positions are learnt, and added to the input
        context_length=sound_positions(config) + config.max_target_positions,
        norm_epsilon=1e-5,
        tied_head=config.tie_word_embeddings,
        head_norms=False,
        biased=frozenset(),
        quantised=False,
        sound_positions=sound_positions(config),
        heard_positions=config.max_source_positions,
    )


def _kind(config: Any) -> str:
    return "qwen2" if config.model_type == "qwen2_5_vl_text" else str(config.model_type)


def _windows(config: Any) -> list[int | None]:
    if _kind(config) in ("qwen2", "qwen3", "gemma3_text"):
        return [config.sliding_window if kind == "sliding_attention" else None for kind in config.layer_types]
    window: int | None = config.sliding_window if config.model_type in ("mistral", "mixtral", "qwen3_moe") else None
    return [window for _ in range(config.num_hidden_layers)]


def _mixture(config: Any) -> Mixture | None:
    layers = range(config.num_hidden_layers)
    if config.model_type == "mixtral":
        routing, names = Routing(config.num_experts_per_tok, normalised=True), ("w1", "w3", "w2")
        return Mixture(
            frozenset(layers), config.num_local_experts, config.intermediate_size, routing, "block_sparse_moe", names
        )
    if config.model_type == "qwen3_moe" and config.num_experts:
        sparse = {at for at in layers if (at + 1) % config.decoder_sparse_step == 0} - set(config.mlp_only_layers or ())
        routing, names = (
            Routing(config.num_experts_per_tok, config.norm_topk_prob),
            ("gate_proj", "up_proj", "down_proj"),
        )
        return Mixture(frozenset(sparse), config.num_experts, config.moe_intermediate_size, routing, "mlp", names)
    return None


def _biased(config: Any) -> frozenset[str]:
    names = {"q_proj", "k_proj", "v_proj"} if _kind(config) == "qwen2" else set()
    if config.model_type in ("llama", "qwen3", "qwen3_moe", "gemma3_text") and config.attention_bias:
        names |= {"q_proj", "k_proj", "v_proj", "o_proj"}
    if config.model_type == "llama" and config.mlp_bias:
        names |= {"gate_proj", "up_proj", "down_proj"}
    return frozenset(names)


def _rotary(config: Any, head_size: int, layer_type: str | None) -> tuple[Rotary, int]:
    """The frequencies, and the longest context for which they hold."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_size, 2).float() / head_size), 1.0
    elif kind in ROPE_INIT_FUNCTIONS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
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
    elif kind == "linear" and not layer_type:  # Gemma states the stretched length
        context_length = int(context_length * parameters["factor"])
    return Rotary(tuple(frequencies.tolist()), float(scale)), context_length
